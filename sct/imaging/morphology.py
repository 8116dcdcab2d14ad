"""Binary morphology within the axial slices of (slice, row, column) masks."""

import numpy as np
from scipy import ndimage

from sct.io.background import find_border_regions

IN_PLANE = np.pad(np.ones((1, 3, 3), bool), [(1, 1), (0, 0), (0, 0)])
ONE_PIXEL = np.array([0, 1, 1])


def to_radius(radius_mm: float, spacing_mm: np.ndarray, minimum: int = 1) -> np.ndarray:
    """Return the half-widths in voxels of a square structuring element: 0, rows, columns."""
    return np.array([0, *np.maximum(minimum, np.round(radius_mm / spacing_mm[1:]))], int)


def dilate_mask(mask: np.ndarray, radius: np.ndarray) -> np.ndarray:
    return _filter_mask(mask, radius, np.logical_or, border_value=False)


def erode_mask(mask: np.ndarray, radius: np.ndarray, border_value: bool = False) -> np.ndarray:
    return _filter_mask(mask, radius, np.logical_and, border_value)


def open_mask(mask: np.ndarray, radius: np.ndarray) -> np.ndarray:
    return dilate_mask(erode_mask(mask, radius), radius)


def close_mask(mask: np.ndarray, radius: np.ndarray) -> np.ndarray:
    padded = np.pad(mask, [(n, n) for n in radius])
    closed = erode_mask(dilate_mask(padded, radius), radius)
    return closed[tuple(slice(n, n + size) for n, size in zip(radius, mask.shape, strict=True))]


def dilate_in_plane(mask: np.ndarray, spacing_mm: np.ndarray, radius_mm: float) -> np.ndarray:
    """Dilate by at least `radius_mm`."""
    return dilate_mask(mask, np.array([0, *np.ceil(radius_mm / spacing_mm[1:])], int))


def fill_holes(mask: np.ndarray) -> np.ndarray:
    """Fill each slice separately, since the airways are open at the top."""
    return ~find_border_regions(~mask)


def select_connected(mask: np.ndarray, seed: np.ndarray) -> np.ndarray:
    """Return the in-plane components of `mask` that overlap `seed`."""
    result = np.zeros_like(mask)
    for plane, seeds, output in zip(mask, seed, result, strict=True):
        labels, count = ndimage.label(plane, IN_PLANE[1])
        output[:] = (np.bincount(labels[seeds & plane], minlength=count + 1) > 0)[labels]
    return result


def fill_spans(mask: np.ndarray, axis: int) -> np.ndarray:
    """Set every voxel between the first and the last True along `axis`."""
    forward = np.logical_or.accumulate(mask, axis)
    return np.asarray(forward & np.flip(np.logical_or.accumulate(np.flip(mask, axis), axis), axis))


def compute_volume_cm3(mask: np.ndarray, spacing_mm: np.ndarray) -> float:
    return float(np.count_nonzero(mask) * spacing_mm.prod() / 1000)


def _filter_mask(
    mask: np.ndarray, radius: np.ndarray, combine: np.ufunc, border_value: bool
) -> np.ndarray:
    """Combine over a box, doubling the window in each pass: several times faster than SciPy."""
    result = np.pad(mask, [(n, n) for n in radius], constant_values=border_value)
    for axis in np.flatnonzero(radius):
        result = np.moveaxis(result, axis, 0)
        width = 1
        while width <= 2 * radius[axis]:
            shift = min(width, 2 * radius[axis] + 1 - width)
            result = combine(result[:-shift], result[shift:])
            width += shift
        result = np.moveaxis(result, 0, axis)
    return result
