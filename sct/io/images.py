"""`load`, `load_mask` and `save`, for every image format."""

import importlib
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from types import ModuleType

import numpy as np

from sct.errors import InputError, about
from sct.io.files import atomic, is_system_file, read_json
from sct.io.outputs import validate_output_path
from sct.volume import Volume

FORMATS = {".nii.gz": "nifti", ".nii": "nifti"} | dict.fromkeys(
    (".mha", ".mhd", ".nrrd", ".nhdr"), "itk"
)
WRITABLE_SUFFIXES = tuple(suffix for suffix in FORMATS if suffix != ".nhdr")
# Suffixes that name an unsupported file format, rather than a directory of DICOM files.
UNSUPPORTED_SUFFIXES = (".gz", ".hdr", ".img", ".jpg", ".npy", ".png", ".tif", ".xz", ".zip")
# Marks the images in its directory as simulated.
SIMULATION_MARKER = "simulated.json"


def image_suffix(path: Path) -> str | None:
    return next((suffix for suffix in FORMATS if path.name.lower().endswith(suffix)), None)


def load(path: str | PathLike[str], series: str | int | None = None) -> Volume:
    """Read an image as float32, in its own axis order.

    Args:
        path: An image file, a DICOM file, or a directory with DICOM files at any depth.
        series: The number or UID of a series, or the name of a stack, where there are several.

    Raises:
        InputError: If the image is damaged or ambiguous. The message lists any series or stacks.
    """
    path = Path(path)
    with about(path):
        if not path.exists():
            raise InputError("no such file or directory")
        if suffix := image_suffix(path):
            if series is not None:
                raise InputError(f"is not DICOM, so --series or --ct-series {series} has no effect")
            volume = _import_format(FORMATS[suffix]).read(path)
        elif path.is_file() and path.suffix.lower() in UNSUPPORTED_SUFFIXES:
            raise InputError(f"is a picture or archive, not DICOM or {', '.join(FORMATS)}")
        else:
            reader = _import_format("dicom.series_reader")
            volume = reader.read_series(path, None if series is None else str(series))
    if read_simulation_kind(path.absolute().parent):
        return replace(volume, is_simulated=True)
    return volume


def load_mask(path: str | PathLike[str], grid: Volume, structure: str | None = None) -> Volume:
    """Read a mask from an image, a .seg.nrrd file or an RTSTRUCT.

    Args:
        path: The file, or a directory that holds one RTSTRUCT.
        grid: The image that the mask belongs to. Contours are rasterised on its voxels.
        structure: The name of a structure or segment. The default is an RTSTRUCT's body, or
            the union of all segments.
    """
    path = Path(path)
    suffix = image_suffix(path)
    with about(path):
        if not suffix:
            if mask := _import_format("dicom.rtstruct").read_structure(path, grid, structure):
                return mask
        elif suffix in (".nrrd", ".nhdr") and _import_format("itk").is_segmentation(path):
            return _import_format("itk").read_segmentation(path, structure)
        if structure and path.exists():
            raise InputError(f"is no RTSTRUCT or .seg.nrrd, so it has no structure {structure}")
    return load(path)


def save(volume: Volume, path: str | PathLike[str], tags: Mapping[str, str] | None = None) -> None:
    """Write an image, and replace an earlier result at `path`.

    Args:
        volume: The image.
        path: An image file, or with no image suffix a directory for a synthetic CT's DICOM series.
        tags: DICOM attributes by keyword.
    """
    path = Path(path)
    validate_image_output(path, bool(tags))
    if volume.data.dtype == bool:
        volume = volume.with_data(volume.data.view(np.uint8))
    suffix = image_suffix(path)
    if not suffix:
        validate_output_path(path, force=True)
    with about(path), atomic(path) as staged:
        if suffix:
            _import_format(FORMATS[suffix]).write(volume, staged)
        else:
            _import_format("dicom.series_writer").write_series(volume, staged, tags)


def validate_image_output(path: Path, has_tags: bool = False) -> None:
    """Raise `InputError` if `save` cannot write this format, or would delete other files."""
    if image_suffix(path) in WRITABLE_SUFFIXES:
        if has_tags:
            raise InputError(f"{path}: only DICOM output takes tags")
        return
    if path.suffix.lower() in (".dcm", ".nhdr", *UNSUPPORTED_SUFFIXES) or path.is_file():
        suffixes = ", ".join(WRITABLE_SUFFIXES)
        raise InputError(f"{path}: give one of {suffixes}, or a directory for DICOM")
    writer = _import_format("dicom.series_writer")
    if not all(is_system_file(file) or writer.is_own_slice(file) for file in path.glob("*")):
        raise InputError(f"{path}: holds other files than a synthetic CT's; choose a new directory")


def read_simulation_kind(directory: Path) -> str | None:
    """Return "phantom" if the whole patient is generated, and "cbct" if only that scan is."""
    marker = directory / SIMULATION_MARKER
    return str(read_json(marker, "simulated")["simulated"]) if marker.exists() else None


def _import_format(name: str) -> ModuleType:
    """Import a format's module on first use, since each library is slow to import."""
    return importlib.import_module(f"sct.io.{name}")
