"""The constant value that a scanner stores outside its field of view."""

import numpy as np

from sct.imaging.morphology import ONE_PIXEL, dilate_mask, erode_mask
from sct.io.background import find_border_regions

MIN_CORNER_FRACTION = 0.45
# Ringing starts this small, lasts this many pixels, and stays below this fraction of the step.
MAX_RINGING_ONSET = 5.0
RINGING_PIXELS = 7
RINGING_FRACTION = 0.15


def find_padding_value(stored: np.ndarray) -> float | None:
    """Return the value that most corner voxels of (slice, row, column) share, if there is one."""
    ends = [0, 1, -2, -1] if min(stored.shape[1:]) > 1 else [0]
    corners = stored[:, ends][:, :, ends]
    values, counts = np.unique(np.rint(corners), return_counts=True)
    is_constant = counts.max() >= MIN_CORNER_FRACTION * corners.size
    return float(values[counts.argmax()]) if is_constant else None


def find_padding(stored: np.ndarray, value: float | None) -> np.ndarray:
    """Return the voxels with `value` that connect to the border of their slice."""
    if value is None:
        return np.zeros(stored.shape, bool)
    return find_border_regions(np.abs(stored - np.float32(value)) <= 0.5)


def find_ringing(stored: np.ndarray, is_padding: np.ndarray, value: float | None) -> np.ndarray:
    """Return the padding beside `is_padding` that cubic interpolation has made oscillate."""
    boundary = dilate_mask(is_padding, ONE_PIXEL) & ~is_padding
    if value is None or not boundary.any():
        return boundary
    deviation = np.abs(stored - np.float32(value))
    # Without interpolation, the values step away from the padding's at once.
    if np.percentile(deviation[boundary], 75) > MAX_RINGING_ONSET:
        return np.zeros_like(boundary)
    interior = stored[erode_mask(~is_padding, RINGING_PIXELS * ONE_PIXEL)]
    if not interior.size:
        return np.zeros_like(boundary)
    is_small = deviation < RINGING_FRACTION * abs(np.percentile(interior, 0.5) - value)
    region = is_padding
    for _ in range(RINGING_PIXELS):
        region = region | (dilate_mask(region, ONE_PIXEL) & is_small)
    if not region.all():
        # Where the edge runs close to the image's border, the ringing lies further from the rest.
        region = region | find_border_regions(deviation < np.percentile(deviation[~region], 3) / 2)
    return region & ~is_padding
