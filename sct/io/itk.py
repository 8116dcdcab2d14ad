"""MetaImage and NRRD files, including 3D Slicer's segmentations."""

import contextlib
import math
import os
import re
import shutil
import tempfile
import threading
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from sct.errors import InputError
from sct.io.background import create_volume
from sct.io.headers import find_data_file, is_metaimage, read_field, read_header
from sct.io.limits import volume_shape
from sct.preprocessing.itk_images import get_affine, to_image
from sct.provenance import Provenance
from sct.volume import Volume

MAX_GZIP_RATIO = 1032
# Each required field, with its other names.
META_GEOMETRY = ("ElementSpacing|ElementSize", "TransformMatrix|Rotation|Orientation")
NRRD_GEOMETRY = ("space", "space directions")
MM_PER_UNIT = {"": 1.0, "?": 1.0, "mm": 1.0, "cm": 10.0, "m": 1000.0, "um": 0.001}
UNIT_NAMES = {"millimeter": "mm", "centimeter": "cm", "meter": "m", "micron": "um"}
PROVENANCE_KEY = "sct_provenance_"
# Older versions of MetaIO read no longer values than about this.
MAX_FIELD_LENGTH = 480
_STDERR_LOCK = threading.Lock()


def read(path: Path) -> Volume:
    image = _read_image(path)
    if image.GetNumberOfComponentsPerPixel() != 1:
        raise InputError("holds several values per voxel, not HU")
    data = sitk.GetArrayFromImage(image).T.reshape(volume_shape(image.GetSize()))
    keys = sorted(key for key in image.GetMetaDataKeys() if key.startswith(PROVENANCE_KEY))
    provenance = Provenance.decode("".join(map(image.GetMetaData, keys)))
    return replace(create_volume(data, _get_affine_mm(image, path)), provenance=provenance)


def is_segmentation(path: Path) -> bool:
    return path.is_file() and read_field(read_header(path), r"Segment\d+_Name") is not None


def read_segmentation(path: Path, name: str | None) -> Volume:
    """Return the segment `name` of a .seg.nrrd file, or the union of all its segments."""
    image = _read_image(path)
    fields = {key: image.GetMetaData(key) for key in image.GetMetaDataKeys()}
    layers = sitk.GetArrayFromImage(image).T.reshape(-1, *volume_shape(image.GetSize()))
    affine = _get_affine_mm(image, path)
    if name is None:
        return Volume((layers > 0).any(0), affine)
    names = {key: text for key, text in fields.items() if re.fullmatch(r"Segment\d+_Name", key)}
    matches = [key for key, text in names.items() if text.lower() == name.lower()]
    if len(matches) != 1:
        raise InputError(
            f"has {'more than one' if matches else 'no'} {name}; name one of its segments: "
            f"{', '.join(map(repr, names.values()))}"
        )
    prefix = matches[0].removesuffix("Name")
    try:
        # Files from before Slicer 4.11 have one layer per segment, and neither field.
        layer = layers[int(fields.get(f"{prefix}Layer", re.sub(r"\D", "", prefix)))]
        return Volume(layer == int(fields.get(f"{prefix}LabelValue", 1)), affine)
    except (IndexError, ValueError) as error:
        raise InputError(f"has a damaged {prefix}Layer or {prefix}LabelValue") from error


def write(volume: Volume, path: Path) -> None:
    image = to_image(volume)
    text = volume.provenance.encode() if volume.provenance else ""
    for number, start in enumerate(range(0, len(text), MAX_FIELD_LENGTH)):
        image.SetMetaData(f"{PROVENANCE_KEY}{number:05}", text[start : start + MAX_FIELD_LENGTH])
    # ITK changes a suffix that is not lower case, and aborts on a path that is not UTF-8.
    suffix = path.suffix.lower()
    with tempfile.TemporaryDirectory(dir=path.parent if _is_utf8(path.parent) else None) as name:
        temporary = Path(name, f"image{suffix}")
        try:
            with _raise_on_stderr_output():
                sitk.WriteImage(image, str(temporary), useCompression=suffix != ".mhd")
        except RuntimeError as error:
            raise OSError(str(error).splitlines()[-1]) from error
        if suffix == ".mhd":
            data_file = path.with_suffix(".raw")
            shutil.copyfile(temporary.with_suffix(".raw"), data_file)
            header = temporary.read_bytes().replace(b"image.raw", os.fsencode(data_file.name))
            temporary.write_bytes(header)
        shutil.copyfile(temporary, path)


def _read_image(path: Path) -> sitk.Image:
    reader = sitk.ImageFileReader()
    reader.SetImageIO("MetaImageIO" if is_metaimage(path) else "NrrdImageIO")
    try:
        with _provide_utf8_path(path) as readable, _raise_on_stderr_output():
            reader.SetFileName(str(readable))
            reader.ReadImageInformation()
            volume_shape(reader.GetSize())
            voxel = sitk.Image([1, 1], reader.GetPixelID()).GetSizeOfPixelComponent()
            size = math.prod(reader.GetSize()) * reader.GetNumberOfComponents() * voxel
            validate_size = _validate_metaimage_size if is_metaimage(path) else _validate_nrrd_size
            validate_size(size, path)
            return reader.Execute()
    except (RuntimeError, zlib.error) as error:
        cause = str(error).strip().splitlines()[-1]
        raise InputError(f"damaged, cut short or not {path.suffix} ({cause})") from error


def _get_affine_mm(image: sitk.Image, path: Path) -> np.ndarray:
    """ITK ignores the header's unit, and takes missing geometry to be 1 mm along DICOM's axes."""
    header = read_header(path)
    for field in META_GEOMETRY if is_metaimage(path) else NRRD_GEOMETRY:
        if read_field(header, field) is None:
            name = field.partition("|")[0]
            raise InputError(f"has no {name}, so the patient's size or orientation is unknown")
    text = read_field(header, "DistanceUnits" if is_metaimage(path) else "space units") or ""
    words = text.lower().replace('"', " ").replace("metre", "meter").split()
    units = {UNIT_NAMES.get(word.removesuffix("s"), word) for word in words} or {""}
    if len(units) > 1 or not units <= MM_PER_UNIT.keys():
        raise InputError(f"has the spatial unit {text}; expected one of mm, cm, m and um")
    scale = MM_PER_UNIT[units.pop()]
    return np.diag([scale, scale, scale, 1]) @ get_affine(image)


def _is_utf8(path: Path) -> bool:
    return str(path).encode(errors="ignore").decode() == str(path)


@contextlib.contextmanager
def _provide_utf8_path(path: Path) -> Iterator[Path]:
    """Yield `path`, or a link to it if it is not valid UTF-8, on which SimpleITK aborts."""
    if _is_utf8(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as name:
        if (data_file := find_data_file(path)) and data_file.parent == path.parent:
            Path(name, data_file.name).symlink_to(data_file.absolute())
        link = Path(name, f"header{path.suffix}")
        link.symlink_to(path.absolute())
        yield link


def _validate_nrrd_size(size: int, path: Path) -> None:
    """NrrdIO clears all the memory that a header claims before it finds the file too short."""
    data_file = find_data_file(path) or path
    if data_file.is_file() and size > MAX_GZIP_RATIO * data_file.stat().st_size:
        raise RuntimeError("the header claims more voxels than follow")


def _validate_metaimage_size(size: int, path: Path) -> None:
    """MetaIO pads or truncates a compressed stream of another size, and reports nothing."""
    header = read_header(path)
    if not (read_field(header, "CompressedData") or "").startswith(("T", "t", "1")):
        return
    data_file = find_data_file(path)
    if data_file and not data_file.is_file():
        return  # a list of files, or a missing one, which MetaIO reports
    stream = data_file.read_bytes() if data_file else path.read_bytes()[len(header) :]
    if len(zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(stream, size + 1)) != size:
        raise RuntimeError("the header claims another number of voxels than follow")


@contextlib.contextmanager
def _raise_on_stderr_output() -> Iterator[None]:
    """MetaIO reports a corrupt stream only on standard error, and then returns garbage."""
    with _STDERR_LOCK, tempfile.TemporaryFile() as capture:
        stderr = os.dup(2)
        os.dup2(capture.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        capture.seek(0)
        for line in capture.read().decode(errors="replace").splitlines():
            if line.startswith(("Meta", "Uncompress")):
                raise RuntimeError(line)
