"""Metal, and the artefacts at the edges of a CBCT's field of view (FOV)."""

import numpy as np
from scipy import ndimage

from sct.imaging.circles import Circle
from sct.imaging.field_of_view import FieldOfView
from sct.imaging.intensity import estimate_soft_tissue_hu
from sct.volume import AIR_HU, Volume

# 12-bit exports saturate at 2976 to 3095 HU, depending on their intercept. No bone reaches this.
METAL_HU = 2950.0
# With an offset stored in 12 bits, saturation lies this low once the offset is removed.
MIN_SATURATION_HU = 1900.0
MIN_SATURATED_VOXELS = 4
# The truncation rim lies within this depth. It is reduced to this far above soft tissue.
RIM_DEPTH_MM = 25.0
RIM_THRESHOLD_HU = 200.0
# A rim is brighter than bone along the first arc, or decays inwards smoothly along the second.
MAX_BONE_HU = 2000.0
MIN_BRIGHT_ARC_MM = 30.0
MIN_DECAYING_ARC_MM = 60.0
RIM_PEAK_MM = 4.0
# An end slice that was interpolated with padding has this fraction of its neighbour's attenuation.
PARTIAL_SLICE_FRACTIONS = (0.3, 0.85)


def find_metal(hu: np.ndarray) -> np.ndarray:
    """Return the voxels that are denser than any bone, or saturated."""
    maximum = hu.max()
    if MIN_SATURATION_HU <= maximum < METAL_HU:
        is_saturated = hu == maximum
        # A plateau in a noise-free image is a material, and has no values just below it.
        has_tail = np.any((hu > maximum - 500) & ~is_saturated)
        if has_tail and np.count_nonzero(is_saturated) >= MIN_SATURATED_VOXELS:
            return np.asarray(is_saturated)
    return hu >= METAL_HU


def find_partial_slices(hu: np.ndarray) -> dict[int, float]:
    """Return the end slices that resampling mixed with padding, each with its attenuation ratio."""
    is_empty = hu.max((1, 2)) < AIR_HU + 100
    indices = np.flatnonzero(~is_empty)
    ratios = {}
    for index, step in ((indices[0], 1), (indices[-1], -1)) if len(indices) > 2 else ():
        if not 0 <= index - step < len(hu):
            continue
        attenuation, neighbour = hu[index] - AIR_HU, hu[index + step] - AIR_HU
        tissue = neighbour > 500
        overlap = tissue & (attenuation > 20)
        if overlap.sum() > tissue.sum() / 2:
            ratio = float(np.median(attenuation[overlap] / neighbour[overlap]))
            if ratio < PARTIAL_SLICE_FRACTIONS[1]:
                ratios[int(index)] = ratio
    return ratios


def restore_partial_slices(hu: np.ndarray) -> None:
    """Rescale in place the end slices that resampling mixed with padding, or blank faint ones."""
    for index, ratio in find_partial_slices(hu).items():
        gain = 1 / ratio if ratio >= PARTIAL_SLICE_FRACTIONS[0] else 0
        hu[index] = (hu[index] - AIR_HU) * gain + AIR_HU


def remove_truncation_rim(axial: Volume, fov: FieldOfView) -> None:
    """Reduce in place the bright rim at a truncated FOV's edge to the level of soft tissue.

    Filtered back-projection puts the attenuation of the anatomy outside the FOV into this rim.
    """
    indices = [
        index for index in np.flatnonzero(fov.truncated_slices).tolist() if fov.circles[index]
    ]
    if not indices:
        return
    spacing_mm = axial.spacing_mm[1:]
    tissue_hu = estimate_soft_tissue_hu(axial.data)
    ceiling_hu = tissue_hu + RIM_THRESHOLD_HU
    for index in indices:
        plane, circle = axial.data[index], fov.circles[index]
        assert circle
        depth_mm = fov.compute_depth_mm(index, spacing_mm)
        rows, columns = np.nonzero((depth_mm < RIM_DEPTH_MM) & (plane > ceiling_hu))
        if not len(rows):
            continue
        extents_mm = _measure_rim_mm(plane, spacing_mm, circle, tissue_hu)
        offsets_mm = np.stack([rows, columns]) * spacing_mm[:, None] - circle.center_mm[:, None]
        rays = np.rint(np.arctan2(*offsets_mm) / (2 * np.pi) * len(extents_mm)).astype(int)
        is_rim = depth_mm[rows, columns] < extents_mm[rays]
        is_rim &= (plane[rows, columns] < METAL_HU) | (depth_mm[rows, columns] < 2 * RIM_PEAK_MM)
        plane[rows[is_rim], columns[is_rim]] = ceiling_hu


def _measure_rim_mm(
    plane: np.ndarray, spacing_mm: np.ndarray, circle: Circle, tissue_hu: float
) -> np.ndarray:
    """Return the rim's depth along rays at equal angles, or minus infinity where there is none."""
    step_mm = spacing_mm.min()
    angles = np.linspace(0, 2 * np.pi, round(2 * np.pi * circle.radius_mm / step_mm), False)
    depths_mm = np.arange(0, RIM_DEPTH_MM + step_mm, step_mm)
    directions = np.stack([np.sin(angles), np.cos(angles)]) / spacing_mm[:, None]
    offsets = directions[:, None] * (circle.radius_mm - depths_mm[:, None])
    coordinates = (circle.center_mm / spacing_mm)[:, None, None] + offsets
    excess = ndimage.map_coordinates(plane, coordinates, order=0, mode="nearest") - tissue_hu
    peak_count = max(2, round(RIM_PEAK_MM / step_mm))
    excess[:peak_count] = peak = excess[:peak_count].max(0)
    is_bright = np.logical_and.accumulate(excess > RIM_THRESHOLD_HU, 0)

    # Bone at the edge is a plateau that ends in a step.
    near, far = (
        ndimage.uniform_filter1d(
            excess[min(depths_mm.searchsorted(mm), len(excess) - 1)], 5, mode="wrap"
        )
        for mm in (1.5 * RIM_PEAK_MM, 3 * RIM_PEAK_MM)
    )
    is_decaying = is_bright[0] & (near < 0.8 * peak) & (near > 0.15 * peak) & (far < 0.8 * near)
    is_decaying &= far > 0.02 * peak
    seeds = np.zeros(len(angles), bool)
    for rays, arc_mm in (
        (peak + tissue_hu > MAX_BONE_HU, MIN_BRIGHT_ARC_MM),
        (is_decaying, MIN_DECAYING_ARC_MM),
    ):
        seeds |= ndimage.uniform_filter1d(rays, round(arc_mm / step_mm), 0, float, "wrap") > 0.85
    # Three turns let a rim continue across the angle of 0.
    is_lit = ndimage.maximum_filter1d(is_bright[0], 3, mode="wrap")
    is_rim = ndimage.binary_propagation(np.tile(seeds, 3), mask=np.tile(is_lit, 3))
    extents_mm = ndimage.maximum_filter1d(is_bright.sum(0) + 1, 5, mode="wrap") * step_mm
    return np.where(np.split(is_rim, 3)[1], extents_mm, -np.inf)
