"""Reading one structure of an RTSTRUCT as a mask."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydicom import Dataset

from sct.errors import InputError, about
from sct.io.dicom.discovery import (
    find_datasets_by_modality,
    get_referenced_uids,
    wrap_parse_errors,
)
from sct.io.dicom.identity import validate_same_patient
from sct.preprocessing.contours import rasterize_contours
from sct.volume import LPS_TO_RAS, Source, Volume, transform_points

BODY_NAMES = ("body", "external", "skin", "patient", "outline", "outer contour")
# Some planning systems export interpolated contours under the last, non-standard type.
CLOSED_TYPES = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR", "INTERPOLATED_PLANAR")


def read_structure(path: Path, grid: Volume, name: str | None = None) -> Volume | None:
    """Return the voxels of `grid` inside the structure `name`, by default the body.

    Returns None if `path` holds no RTSTRUCT.
    """
    with wrap_parse_errors("the structure set"):
        structure_sets = find_datasets_by_modality(path, "RTSTRUCT")
        if len(structure_sets) > 1:
            raise InputError(f"holds {len(structure_sets)} structure sets; give the file of one")
        if not structure_sets:
            return None
        roi = _select_roi(structure_sets[0], name)
        items = [
            contour
            for entry in structure_sets[0].ROIContourSequence
            if entry.ReferencedROINumber == roi.ROINumber
            for contour in entry.get("ContourSequence") or ()
            if contour.ContourGeometricType in CLOSED_TYPES
        ]
        if grid.source:
            _validate_frame(structure_sets[0], roi, items, grid.source)
        contours = [points for points in map(_read_points, items) if len(points) >= 3]
    if not contours:
        raise InputError(f"{roi.ROIName} has no closed contours")
    with about(roi.ROIName):
        return Volume(rasterize_contours(contours, grid), grid.affine)


def _select_roi(structure_set: Dataset, name: str | None) -> Dataset:
    rois = list(structure_set.StructureSetROISequence)
    external_numbers = {
        observation.ReferencedROINumber
        for observation in structure_set.get("RTROIObservationsSequence") or ()
        if observation.get("RTROIInterpretedType") == "EXTERNAL" and not name
    }
    names = (name.lower(),) if name else BODY_NAMES
    matches = [roi for roi in rois if roi.ROINumber in external_numbers]
    matches = matches or [roi for roi in rois if roi.ROIName.strip().lower() in names]
    if len(matches) != 1:
        raise InputError(
            f"has {'more than one' if matches else 'no'} {name or 'body contour'}; name one of "
            f"its structures: {', '.join(repr(roi.ROIName) for roi in rois)}"
        )
    return matches[0]


def _validate_frame(
    structure_set: Dataset, roi: Dataset, contours: Sequence[Dataset], image: Source
) -> None:
    """Accept contours in the image's frame, or on its slices: some writers invent a frame UID."""
    image_uids = image.image_uids
    references = (get_referenced_uids(item.get("ContourImageSequence")) for item in contours)
    if any(image_uids & uids for uids in references):
        return
    if image.frame_uid and roi.ReferencedFrameOfReferenceUID != image.frame_uid:
        raise InputError(f"{roi.ROIName} was drawn in another frame of reference than the image's")
    with about("the structure set and the image"):
        validate_same_patient(structure_set, image.header)


def _read_points(contour: Dataset) -> np.ndarray:
    """Return (n, 3) points in RAS mm."""
    values = contour.ContourData
    if isinstance(values, bytes):  # an explicit-VR value over 64 KB is stored with the VR UN
        values = values.strip(b" \0").split(b"\\")
    return transform_points(LPS_TO_RAS, np.array(values, float).reshape(-1, 3))
