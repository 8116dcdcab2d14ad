"""NIfTI files."""

import logging
import math
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from sct.errors import InputError
from sct.io.background import create_volume
from sct.io.limits import volume_shape
from sct.provenance import Provenance
from sct.volume import Volume

MM_PER_UNIT = {"meter": 1000.0, "micron": 0.001}
MAX_TRAILING_BYTES = 2**20
# A float32 quaternion resolves a rotation near 180 degrees only to about this many radians.
QFORM_TOLERANCE = 2.5e-3
READ_ERRORS = (
    OSError,
    EOFError,
    KeyError,
    ValueError,
    zlib.error,
    nib.filebasedimages.ImageFileError,
    nib.spatialimages.HeaderDataError,
)

# nibabel prints its own line for each fault that it also raises.
logging.getLogger("nibabel.global").setLevel(logging.CRITICAL)


def read(path: Path) -> Volume:
    try:
        lazy_image: Any = nib.load(path)
        if not issubclass(type(lazy_image), nib.Nifti1Image):
            raise InputError(f"is a {type(lazy_image).__name__}, not a NIfTI volume")
        shape = volume_shape(lazy_image.shape)
        if (dtype := lazy_image.get_data_dtype()).kind not in "iuf":
            raise InputError("holds colour or complex voxels, not HU")
        size = lazy_image.dataobj.offset + math.prod(shape) * dtype.itemsize
        image = type(lazy_image).from_bytes(_read_bytes(path, size))
        data = image.get_fdata(dtype=np.float32).reshape(shape)
        volume = create_volume(data, _affine(image.header))
        return replace(volume, provenance=_read_provenance(image.header))
    except InputError:
        raise
    except READ_ERRORS as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"damaged, cut short or not NIfTI ({cause})") from error


def write(volume: Volume, path: Path, description: str = "") -> None:
    image = nib.Nifti1Image(volume.data, volume.affine, dtype=volume.data.dtype)
    image.set_qform(volume.affine, "scanner")
    # A qform cannot hold shear.
    if not np.allclose(image.get_qform(), volume.affine, atol=1e-3):
        image.set_qform(None, "unknown")
    image.set_sform(volume.affine, "scanner")
    image.header.set_xyzt_units("mm")
    if volume.provenance:
        comment = nib.nifti1.Nifti1Extension("comment", volume.provenance.encode().encode())
        image.header.extensions.append(comment)
    image.header["descrip"] = description
    with nib.openers.Opener(str(path), "wb") as stream:
        image.to_stream(stream.fobj)


def read_description(path: Path) -> str:
    """Return the header's `descrip`, or an empty string if `path` is no readable NIfTI file."""
    try:
        image: Any = nib.load(path)
        return str(image.header["descrip"].item().decode())
    except READ_ERRORS:
        return ""


def _read_bytes(path: Path, size: int) -> bytes:
    """Read to the end, since only then does gzip verify its checksum, but never far past `size`."""
    blocks = []
    remaining = size + MAX_TRAILING_BYTES
    with nib.openers.Opener(str(path)) as stream:
        while remaining and (block := stream.read(min(remaining, 2**23))):
            blocks.append(block)
            remaining -= len(block)
    if not remaining:
        raise ValueError(f"over {MAX_TRAILING_BYTES} bytes follow the voxels")
    if remaining > MAX_TRAILING_BYTES:
        raise EOFError("the header claims more voxels than follow")
    return b"".join(blocks)


def _read_provenance(header: Any) -> Provenance | None:
    comments = (each.get_content() for each in header.extensions if each.get_code() == 6)
    records = (Provenance.decode(comment.decode("latin-1")) for comment in comments)
    return next(filter(None, records), None)


def _affine(header: Any) -> np.ndarray:
    forms = [f for f, code in (header.get_sform(True), header.get_qform(True)) if code]
    if not forms:
        raise InputError("sets neither qform nor sform, so the patient's orientation is unknown")
    spacing = np.linalg.norm(forms[0][:3, :3], axis=0)
    tolerance = np.append(QFORM_TOLERANCE * spacing, 0.5 * spacing.min())
    if (np.abs(forms[0] - forms[-1])[:3] > tolerance).any():
        raise InputError(
            "its qform and sform disagree about where the patient is; "
            "set the code of the wrong one to 0"
        )
    scale = MM_PER_UNIT.get(header.get_xyzt_units()[0], 1.0)
    return np.diag([scale, scale, scale, 1]) @ forms[0]
