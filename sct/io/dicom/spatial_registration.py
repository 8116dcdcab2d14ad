"""The rigid transform that a DICOM spatial registration (REG) object gives between two series."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from pydicom import Dataset

from sct.errors import InputError, about
from sct.findings import Code, Finding, Severity
from sct.io.dicom.discovery import (
    find_datasets_by_modality,
    get_file_name,
    get_referenced_uids,
    read_dataset,
    wrap_parse_errors,
)
from sct.io.files import list_files
from sct.volume import LPS_TO_RAS, Source

# A larger directory beside a series is searched only if its first file is a REG object.
MAX_SIBLING_FILES = 8
MAX_SEARCHED_ENTRIES = 1000


def read_registration(path: Path, scan: Source, ct: Source) -> tuple[np.ndarray, list[Finding]]:
    """Return the matrix from the RAS mm of `scan` to those of `ct`, from a REG the user chose.

    Raises:
        InputError: If no rigid REG object at `path` relates the two frames of reference.
    """
    with about(path), wrap_parse_errors("the registration object"):
        datasets = find_datasets_by_modality(path, "REG")
        strict, by_frame = (
            [_compute_matrix(dataset, scan, ct, is_strict) for dataset in datasets]
            for is_strict in (True, False)
        )
        if (matrix := _merge_matrices(strict)) is not None:
            return matrix, []
        if (matrix := _merge_matrices(by_frame)) is None:
            raise InputError("holds no rigid registration between these two DICOM series")
    message = (
        "The registration object lists other images than this CBCT's, such as another fraction's."
    )
    return matrix, [Finding(Code.REGISTRATION_OTHER_IMAGES, Severity.REVIEW, message)]


def find_registration(scan: Source, ct: Source) -> tuple[np.ndarray | None, list[Finding]]:
    """Search in and beside both series' directories for a REG object that relates them.

    Returns:
        The matrix from the RAS mm of `scan` to those of `ct`. If there is none, None and a finding
        about any other REG objects.
    """
    files = {*list_files(scan.path), *list_files(ct.path)}
    for parent in {scan.path.parent, ct.path.parent}:
        files.update(_list_candidate_files(parent))
    datasets = list(_read_registrations(sorted(files)))
    with wrap_parse_errors("a registration object"):
        matrices = [_compute_matrix(dataset, scan, ct, is_strict=True) for dataset in datasets]
    if (matrix := _merge_matrices(matrices)) is not None or not datasets:
        return matrix, []
    message = (
        f"{len(datasets)} registration objects, such as {get_file_name(datasets[0])}, are not a "
        "rigid registration between these two series, and were ignored."
    )
    return None, [Finding(Code.REGISTRATION_IGNORED, Severity.INFO, message)]


def _list_candidate_files(directory: Path) -> Iterator[Path]:
    """Yield the files of `directory`, and of its subdirectories that are not other series."""
    for entry in itertools.islice(directory.glob("[!.]*"), MAX_SEARCHED_ENTRIES):
        with contextlib.suppress(OSError):  # another user's directory
            if entry.is_file():
                yield entry
                continue
            files = filter(
                Path.is_file, itertools.islice(entry.rglob("[!.]*"), MAX_SEARCHED_ENTRIES)
            )
            first = list(itertools.islice(files, MAX_SIBLING_FILES + 1))
            if len(first) <= MAX_SIBLING_FILES or any(_read_registrations(first[:2])):
                yield from (*first, *files)


def _read_registrations(files: Iterable[Path]) -> Iterator[Dataset]:
    for file in files:
        dataset = None
        # Reading a series has already reported any damage in its own directory.
        with contextlib.suppress(InputError, OSError), wrap_parse_errors(file):
            if (found := read_dataset(file)) is not None and found.get("Modality") == "REG":
                dataset = found
        if dataset is not None:
            yield dataset


def _merge_matrices(candidates: Iterable[np.ndarray | None]) -> np.ndarray | None:
    matrices = [matrix for matrix in candidates if matrix is not None]
    if not matrices:
        return None
    if not all(np.allclose(matrix, matrices[0], atol=0.01) for matrix in matrices):
        raise InputError(
            "have several registration objects, which disagree; "
            "select one with --registration FILE, or move the others away"
        )
    rotation = matrices[0][:3, :3]
    if not np.allclose(rotation.T @ rotation, np.eye(3), atol=1e-3) or np.linalg.det(rotation) < 0:
        raise InputError("have a registration that is not rigid")
    return LPS_TO_RAS @ matrices[0] @ LPS_TO_RAS


def _compute_matrix(
    registration: Dataset, scan: Source, ct: Source, is_strict: bool
) -> np.ndarray | None:
    """Return the LPS matrix from `scan` to `ct`, or None if `registration` does not relate them.

    With `is_strict`, an object that lists images must list those of `scan`, because the fractions
    of a course can share a frame of reference and still have a registration each.
    """
    items = list(registration.get("RegistrationSequence") or ())
    if not items:
        return None
    frames = [item.get("FrameOfReferenceUID") for item in items]
    if registration.get("FrameOfReferenceUID") not in frames:
        # The object's own frame needs no item: its matrix is the identity (PS3.3 C.20.2.1.1).
        items.append(Dataset())
        items[-1].FrameOfReferenceUID = registration.get("FrameOfReferenceUID")
    scan_items = _match_items(items, scan)
    ct_items = _match_items(items, ct)
    if len(scan_items) != 1 or len(ct_items) != 1 or scan_items[0] is ct_items[0]:
        return None
    listed_uids = get_referenced_uids(scan_items[0].get("ReferencedImageSequence"))
    listed_uids = listed_uids or _list_all_images(registration) - ct.image_uids
    if is_strict and listed_uids and listed_uids.isdisjoint(scan.image_uids):
        return None
    return np.linalg.solve(_compose_matrices(ct_items[0]), _compose_matrices(scan_items[0]))


def _match_items(items: list[Dataset], source: Source) -> list[Dataset]:
    """Return the items that list images of `source`, or else those in its frame of reference."""
    uids = source.image_uids
    by_image = [i for i in items if uids & get_referenced_uids(i.get("ReferencedImageSequence"))]
    by_frame = [item for item in items if item.get("FrameOfReferenceUID") == source.frame_uid]
    return by_image or by_frame


def _list_all_images(registration: Dataset) -> set[str]:
    """Return the images in the Common Instance Reference module."""
    studies = registration.get("StudiesContainingOtherReferencedInstancesSequence") or ()
    return {
        instance_uid
        for study in (registration, *studies)
        for series in study.get("ReferencedSeriesSequence") or ()
        for instance_uid in get_referenced_uids(series.get("ReferencedInstanceSequence"))
    }


def _compose_matrices(item: Dataset) -> np.ndarray:
    matrix = np.eye(4)
    for entry in item.get("MatrixRegistrationSequence") or ():
        for step in entry.MatrixSequence:
            values = np.array(step.FrameOfReferenceTransformationMatrix, float)
            matrix = values.reshape(4, 4) @ matrix
    return matrix
