"""Finding the DICOM objects among the files of an export."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pydicom
from pydicom import Dataset, uid

from sct.errors import InputError
from sct.io.files import list_files

PREAMBLE_BYTES = 128
# A file with no preamble starts with a tag of group 2 or 8, and soon after holds a standard UID.
FIRST_GROUPS = (b"\x02\x00", b"\x08\x00")
STANDARD_UID_ROOT = b"1.2.840.10008."
SIGNATURE_BYTES = 2048


@contextlib.contextmanager
def wrap_parse_errors(name: object) -> Iterator[None]:
    """Raise `InputError` for any exception: pydicom parses lazily, and raises many types."""
    with warnings.catch_warnings():
        # pydicom warns of every invalid UID, and anonymised exports have many.
        warnings.simplefilter("ignore")
        try:
            yield
        except (InputError, MemoryError):
            raise
        except Exception as error:
            cause = (str(error).splitlines() or [type(error).__name__])[0]
            raise InputError(f"{name} is damaged, cut short or incomplete ({cause})") from error


def read_dataset(file: Path) -> Dataset | None:
    """Return None if `file` is not DICOM. Pixel data is read only on access."""
    with file.open("rb") as stream:
        start = stream.read(SIGNATURE_BYTES)
    has_prefix = start.startswith(b"DICM", PREAMBLE_BYTES)
    if not has_prefix and not (start.startswith(FIRST_GROUPS) and STANDARD_UID_ROOT in start):
        if file.suffix.lower() == ".dcm":
            raise InputError(f"{file.name} is damaged or not DICOM")
        return None
    with wrap_parse_errors(file.name):
        dataset = pydicom.dcmread(file, force=True, defer_size="64 KB")
        if "TransferSyntaxUID" not in dataset.file_meta:
            is_implicit = dataset.original_encoding[0]
            syntax = uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
            dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def read_datasets(path: Path) -> Iterator[Dataset]:
    """Yield every DICOM object at or under `path`."""
    return (dataset for dataset in map(read_dataset, list_files(path)) if dataset is not None)


def find_datasets_by_modality(path: Path, modality: str) -> list[Dataset]:
    if not path.exists():
        raise InputError("no such file or directory")
    return [dataset for dataset in read_datasets(path) if dataset.get("Modality") == modality]


def get_file_name(dataset: Any) -> str:
    return Path(dataset.filename).name


def get_referenced_uids(items: Iterable[Dataset] | None) -> set[str]:
    """Return the ReferencedSOPInstanceUID of each item of a sequence."""
    return {str(item.get("ReferencedSOPInstanceUID") or "") for item in items or ()} - {""}
