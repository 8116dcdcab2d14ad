"""Estimating the stored value of air in a CT or CBCT, from a sample of its slices."""

import functools
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from sct.errors import InputError
from sct.imaging.circles import fit_fov_circle
from sct.imaging.morphology import (
    ONE_PIXEL,
    dilate_mask,
    erode_mask,
    fill_holes,
    fill_spans,
    open_mask,
    select_connected,
    to_radius,
)
from sct.volume import AIR_HU

# Scatter can reduce the contrast between air and soft tissue to the first, or raise it.
MIN_CONTRAST = 480.0
MAX_CONTRAST = 1400.0
MAX_SOFT_TISSUE_HU = 200.0
# Without certain air, an unusual offset must put soft tissue this near to 0 HU.
MAX_UNCONFIRMED_TISSUE_HU = 100.0
# The offsets of the common storage conventions, and how far padding may lie from their air.
STANDARD_OFFSETS = np.array([0.0, 1000.0, 1024.0])
PADDING_TOLERANCE = 30.0
# An image that should be in HU has an offset if its air lies further than this from -1000.
MAX_AIR_ERROR_HU = 200.0
# A 12-bit CT is clipped at -1024, this far below its air.
CT_FLOOR_BELOW_AIR = 24.0
# Bone is thinner than this in most slices, and fills less than this fraction of the scan.
MAX_BONE_WIDTH_MM = 50.0
MAX_BONE_FRACTION = 0.45
MIN_LUNG_CONTRAST = 170.0
SKIN_BLUR_MM = 4.0
AIR_WINDOW_HU = 50.0
MIN_AIR_VOXELS = 60
MIN_CLIPPED_VOXELS = 10
MAX_AIR_DEVIATION_HU = 10.0
MIN_SPIKE_FRACTION = 0.005
MAX_UNDERSHOOT = 0.1  # the fraction of clipped air that interpolation can put below the spike
MIN_AIR_FRACTION = 0.08
MIN_EDGE_CONTACT = 0.03


class Air(NamedTuple):
    level: float
    is_certain: bool  # whether it cannot be lung, foam or haze
    is_clipped: bool = False  # whether it cannot be soft tissue either


def estimate_offset(
    sample: np.ndarray, is_padding: np.ndarray, padding: float | None, spacing_mm: np.ndarray
) -> float:
    """Return the stored value of air plus 1000.

    Air is measured around the body. Where there is none, it is the padding value; and where that
    cannot be air, the offset is 0 or 1000, whichever puts soft tissue near 0 HU.

    Args:
        sample: (slice, row, column) stored values.
        is_padding: The voxels that connect to the border and have the value `padding`.
        padding: The value in the corners, if they share one.
        spacing_mm: Of `sample`.
    """
    # Scanners often clip air to the padding value, so that value counts inside the convex hull.
    hull = fill_spans(~is_padding, 1) & fill_spans(~is_padding, 2)
    is_circular = fit_fov_circle(hull.any(0), spacing_mm[1:]) is not None
    values = np.where(is_padding, -np.inf, sample)
    # Air, lung or fat is negative in HU. Resampling leaves only a few such values in an MR.
    has_negative_values = np.mean(sample[~is_padding] < -20) >= 0.01

    @functools.cache
    def measure_tissue_hu(offset: float) -> float:
        """Return the level of soft tissue under `offset`, or infinity if that leaves no body."""
        if not _has_body(values - offset, hull, spacing_mm):
            return np.inf
        return float(np.percentile(values[values > offset + AIR_HU + MIN_CONTRAST], 60) - offset)

    standards = (-AIR_HU, 0.0) if has_negative_values else (-AIR_HU,)
    standard = next((x for x in standards if measure_tissue_hu(x) <= MAX_SOFT_TISSUE_HU), None)

    air = _measure_air(sample, is_padding, padding, hull, is_circular, spacing_mm)
    candidates = []
    if air and (air.is_certain or _snap_offset(air.level) in STANDARD_OFFSETS):
        candidates.append(air.level - AIR_HU)
    is_clipped = air is not None and air.is_clipped
    if not is_clipped and padding is not None and padding >= AIR_HU - MAX_AIR_ERROR_HU:
        offset = _snap_offset(padding)
        # Outside a circular field of view, or with an offset inside it, any value may be stored.
        is_arbitrary = is_circular or not has_negative_values
        if is_arbitrary and standard is not None and abs(offset - standard) > PADDING_TOLERANCE:
            gain_hu = abs(measure_tissue_hu(standard)) - abs(measure_tissue_hu(offset))
            offset = offset if gain_hu > 0 else standard
        candidates.append(offset)
    for offset in candidates:
        is_hu = abs(offset) <= MAX_AIR_ERROR_HU and standard != -AIR_HU
        is_hu &= bool(np.percentile(sample[~is_padding], 25) - offset <= MAX_SOFT_TISSUE_HU)
        if is_hu or np.isfinite(measure_tissue_hu(offset)):
            return offset
    if standard is not None:
        return standard
    # In a narrow field of view, what looks like air may be lung, which would lower soft tissue.
    if air and abs(measure_tissue_hu(air.level - AIR_HU)) <= MAX_UNCONFIRMED_TISSUE_HU:
        return air.level - AIR_HU
    raise InputError(
        "holds no air and soft tissue about 1000 apart: an MR, or not HU. If it is a CBCT with "
        "no air in view, subtract its offset"
    )


def _snap_offset(air: float) -> float:
    """Return the offset that `air` implies, or a standard one if that is near."""
    nearest = float(STANDARD_OFFSETS[np.abs(STANDARD_OFFSETS + AIR_HU - air).argmin()])
    return nearest if abs(nearest + AIR_HU - air) <= PADDING_TOLERANCE else air - AIR_HU


def _measure_air(
    sample: np.ndarray,
    is_padding: np.ndarray,
    padding: float | None,
    hull: np.ndarray,
    is_circular: bool,
    spacing_mm: np.ndarray,
) -> Air | None:
    """Return the level of the air between the body and the padding, if enough is in view."""
    # The erosion excludes values that resampling has mixed with the padding.
    interior = erode_mask(hull, 2 * ONE_PIXEL, border_value=True)
    if not (interior & ~is_padding).any():
        return None
    is_bright = ~is_padding & (sample > _compute_otsu_threshold(sample[interior & ~is_padding]))
    solid = open_mask(is_bright, ONE_PIXEL)
    if not solid.any():
        return None
    contrast = np.inf if padding is None else np.median(sample[solid]) - padding
    is_air_padded = MIN_CONTRAST <= contrast <= MAX_CONTRAST
    if not is_air_padded:
        interior &= ~is_padding & (sample != padding)
    is_truncated = solid[hull & ~erode_mask(hull, 3 * ONE_PIXEL)].mean() > MIN_EDGE_CONTACT
    if is_circular and is_truncated:
        # Little air surrounds a truncated body, but gas inside it is clipped at the same level.
        measured = sample[interior & ~is_padding]
        count, within_8, within_window = (
            np.count_nonzero(measured <= measured.min() + width) for width in (0, 8, AIR_WINDOW_HU)
        )
        # Noise-free lung has one value too, but no noise above it.
        if count >= max(MIN_CLIPPED_VOXELS, within_8 / 2) and within_window > 1.05 * count:
            return Air(float(measured.min()), is_certain=True, is_clipped=True)

    # Lung and gas lie between tissue along a row or a column, and the air around the body does not.
    enclosed = fill_spans(solid, 1) | fill_spans(solid, 2)
    near_skin = dilate_mask(solid, to_radius(SKIN_BLUR_MM, spacing_mm, minimum=2))
    exterior = interior & ~is_bright & ~enclosed & ~near_skin
    if exterior.sum() < max(MIN_AIR_VOXELS, 0.002 * interior.sum()):
        return None
    level = _estimate_air_level(sample[exterior])
    is_air = exterior & (abs(sample - level) <= AIR_WINDOW_HU)
    # The blur beside any much denser voxel is not air.
    is_dense = ~is_padding & (sample > level + MIN_CONTRAST / 2)
    if np.sum(is_air & ~dilate_mask(is_dense, ONE_PIXEL)) < MIN_AIR_VOXELS / 2:
        return None
    # In an image that was blanked outside a mask, the exterior is only a rim of foam and blur.
    is_ample = is_air.sum() >= MIN_AIR_FRACTION * interior.sum()
    is_uniform = is_air[exterior & (sample <= level + MIN_LUNG_CONTRAST)].mean() >= 0.5
    if is_air_padded and not (is_ample or (is_uniform and is_circular)):
        return None
    is_clipped = 0.1 <= np.mean(sample[is_air] == level) <= 0.95
    if is_clipped or not is_truncated:
        return Air(level, is_certain=True, is_clipped=bool(is_clipped))
    # Unlike lung, foam and haze, air is flat, nothing is darker, and little of it is enclosed.
    weight = ndimage.uniform_filter(interior & ~near_skin, (1, 5, 5), np.float32, "constant")
    smooth = ndimage.uniform_filter(sample, (1, 5, 5))[weight > 0.99]
    flat = smooth[abs(smooth - level) <= 2 * AIR_WINDOW_HU]
    is_flat = flat.size > 0 and flat.std() <= MAX_AIR_DEVIATION_HU
    is_darkest = not (smooth < level - AIR_WINDOW_HU).any()
    region = select_connected(interior & (abs(sample - level) <= AIR_WINDOW_HU), is_air)
    return Air(level, is_certain=bool(is_flat and is_darkest and enclosed[region].mean() < 0.15))


def _has_body(hu: np.ndarray, hull: np.ndarray, spacing_mm: np.ndarray) -> bool:
    """Whether the voxels well above air are a body of soft tissue, and not the bones in one."""
    tissue = hu > AIR_HU + MIN_CONTRAST
    if not tissue.any() or np.percentile(hu[tissue], 25) > AIR_HU + MAX_CONTRAST:
        return False
    if tissue.sum() > MAX_BONE_FRACTION * hull.sum():
        return True
    sides = 1, *np.ceil(MAX_BONE_WIDTH_MM / spacing_mm[1:]).astype(int)
    fractions = ndimage.uniform_filter(tissue[tissue.any((1, 2))], sides, np.float32, "constant")
    if np.median(fractions.max((1, 2))) > 0.9:
        return True
    # A thin chest wall is no skull: what it encloses is denser than the level taken for air.
    enclosed = hu[fill_holes(tissue) & ~tissue]
    return bool(enclosed.size > tissue.sum() and np.median(enclosed) > AIR_HU + MIN_LUNG_CONTRAST)


def _compute_otsu_threshold(values: np.ndarray) -> float:
    """Split air and lung from tissue. Bone is clipped first, so that it forms no class."""
    low, median = np.percentile(values, [0.1, 50])
    counts, edges = np.histogram(np.clip(values, low, max(median + 200, low + 1100)), 128)
    weight = counts.cumsum()
    moment = (counts * edges[1:]).cumsum()
    deviation = moment[-1] * weight / weight[-1] - moment
    variance = deviation**2 / np.maximum(weight * (weight[-1] - weight), 1)
    # Between two distinct classes the variance is constant, so take the middle of its maximum.
    return float(edges[1:][variance >= 0.999 * variance.max()].mean())


def _estimate_air_level(values: np.ndarray) -> float:
    """Return the value at which air is clipped, or else the mode of `values`."""
    values = np.sort(np.rint(values))
    # Anything well above the lowest values is lung, foam or faded tissue.
    values = values[values <= values[len(values) // 50] + 2 * AIR_WINDOW_HU]
    ends = values.searchsorted(values + CT_FLOOR_BELOW_AIR - 1, "right")
    first = int((ends - np.arange(len(values))).argmax())
    mode = float(values[(first + ends[first] - 1) // 2])
    for _ in range(4):  # mean shift, which removes the noise in the window's position
        mode = float(values[np.abs(values - mode) <= CT_FLOOR_BELOW_AIR].mean())
    if (floor := _find_clipping_level(values)) is None:
        return round(mode)
    # A CT's floor cuts off one tail of the noise about its air, and the other tail mirrors it.
    air = floor + CT_FLOOR_BELOW_AIR
    upper_tail = np.mean(values >= air + CT_FLOOR_BELOW_AIR)
    lower_tail = np.mean(values <= floor)
    is_symmetric = lower_tail < 0.12 and 0.5 <= upper_tail / lower_tail <= 3
    return air if is_symmetric and abs(np.median(values) - air) <= 2 else floor


def _find_clipping_level(sorted_values: np.ndarray) -> float | None:
    """Return the lowest narrow spike. Interpolation spreads it over a few HU, and undershoots."""
    counts = np.bincount((sorted_values - sorted_values[0]).astype(int))
    last_level = counts.cumsum().searchsorted(MAX_UNDERSHOOT * len(sorted_values))
    for level in np.flatnonzero(counts[: last_level + 1]):
        spike, above = (counts[start : start + 5].sum() for start in (level, level + 7))
        # The square root is the sampling noise of a count.
        if spike >= max(MIN_SPIKE_FRACTION * len(sorted_values), 1.5 * above + 5 * np.sqrt(spike)):
            return float(sorted_values[0] + level + counts[level : level + 9].argmax())
    return None
