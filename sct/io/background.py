"""The voxels around the patient that a file marks as unmeasured."""

import numpy as np

from sct.errors import InputError
from sct.findings import Code, Finding, Severity
from sct.preprocessing.geometry import axial_axis
from sct.volume import AIR_HU, Volume


def find_border_regions(mask: np.ndarray) -> np.ndarray:
    """Return the parts of a (slice, row, column) mask that connect in plane to the border."""
    from scipy import ndimage

    result = np.zeros_like(mask)
    for plane, output in zip(mask, result, strict=True):
        labels, _ = ndimage.label(np.pad(plane, 1, constant_values=True))
        output[:] = labels[1:-1, 1:-1] == labels[0, 0]
    return result


def create_volume(data: np.ndarray, affine: np.ndarray) -> Volume:
    """Return a float32 volume in which NaN around the body, as from reslicing, is background."""
    data = data.astype(np.float32, copy=False)
    if not np.isnan(data.min()) or np.isnan(data).all():
        return Volume(data, affine)
    is_nan = np.isnan(data)
    axial = np.moveaxis(is_nan, axial_axis(Volume(is_nan, affine)), 0)
    measured_slices = np.flatnonzero(~axial.all((1, 2)))
    interior = axial & ~find_border_regions(axial)
    between = slice(measured_slices[0], measured_slices[-1])
    interior[between] |= axial[between].all((1, 2), keepdims=True)
    if interior.any():
        raise InputError(f"{np.count_nonzero(interior)} voxels inside the image are NaN")
    # Only an image in HU has many negative values. An MR or a mask has a background of 0.
    background = AIR_HU if np.mean(data[~is_nan] < -20) > 0.01 else 0.0
    message = f"{np.count_nonzero(is_nan)} NaN voxels around the image were read as background."
    finding = Finding(Code.NAN_BACKGROUND, Severity.INFO, message)
    return Volume(np.where(is_nan, np.float32(background), data), affine, findings=(finding,))
