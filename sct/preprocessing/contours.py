"""Rasterising planar contours, in mm, on a grid of any spacing, origin and orientation."""

import itertools
from collections.abc import Sequence

import numpy as np

from sct.errors import InputError
from sct.volume import Volume, transform_points

# Contours this close along their normal lie in one plane. Exports round coordinates to 0.1 mm.
SAME_PLANE_MM = 0.15
MAX_PLANE_DEVIATION_MM = 0.5
# No scan has slices further apart than this, although a structure may skip slices.
MAX_PLANE_SPACING_MM = 10.0
MAX_GAP_RATIO = 1.5
# Ties between two planes, or at a structure's end, are broken by this offset.
EPSILON_MM = 1e-4


def rasterize_contours(contours: Sequence[np.ndarray], grid: Volume) -> np.ndarray:
    """Return a boolean array with the shape of `grid`.

    Each plane of contours fills a slab that reaches halfway to the adjacent planes. Within a plane
    the even-odd rule applies, so a contour inside another is a hole.

    Args:
        contours: Closed polygons in parallel planes, each (n, 3) in RAS mm.
        grid: The voxel centres to test.
    """
    # A contour that is stored twice would cancel itself.
    contours = list({contour.tobytes(): contour for contour in contours}.values())
    normal = _compute_normal(contours)
    if max(np.ptp(contour @ normal) for contour in contours) > MAX_PLANE_DEVIATION_MM:
        raise InputError("the contours do not lie in parallel planes")
    positions, planes = _group_by_plane(contours, normal)
    # The change in position along the normal for one voxel along each axis.
    gradient = normal @ grid.affine[:3, :3]
    axis = int(np.argmax(np.abs(gradient) / grid.spacing_mm))
    below, above = _compute_slab_extents(positions, grid_spacing_mm=abs(gradient[axis]))
    mask = np.zeros(grid.data.shape, bool)
    for position, polygons, *extents in zip(positions, planes, below, above, strict=True):
        _fill_slab(mask, grid, polygons, normal, (position - extents[0], position + extents[1]))
    return mask


def _compute_normal(contours: Sequence[np.ndarray]) -> np.ndarray:
    """Return the direction in which the points vary least about their own contour's mean."""
    centered = np.concatenate([contour - contour.mean(0) for contour in contours])
    normal = np.linalg.eigh(centered.T @ centered).eigenvectors[:, 0]
    return normal * np.sign(normal[np.abs(normal).argmax()])


def _group_by_plane(
    contours: Sequence[np.ndarray], normal: np.ndarray
) -> tuple[np.ndarray, list[list[np.ndarray]]]:
    heights = np.array([np.mean(contour @ normal) for contour in contours])
    order = np.argsort(heights)
    groups = np.split(order, np.flatnonzero(np.diff(heights[order]) > SAME_PLANE_MM) + 1)
    positions = np.array([heights[group].mean() for group in groups])
    return positions, [[contours[index] for index in group] for group in groups]


def _compute_slab_extents(
    positions: np.ndarray, grid_spacing_mm: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return how far each plane's slab reaches below and above it, in mm."""
    gaps = np.diff(positions)
    is_contiguous = _find_contiguous_gaps(gaps, grid_spacing_mm)
    spacings = np.pad(np.where(is_contiguous, gaps, np.nan), 1, constant_values=np.nan)
    default_mm = np.median(gaps[is_contiguous]) if is_contiguous.any() else grid_spacing_mm
    # At the end of a part, the slab is as thick as on its other side.
    end_spacings = np.nan_to_num(np.fmin(spacings[:-1], spacings[1:]), nan=default_mm)
    below, above = (np.where(np.isnan(x), end_spacings, x) for x in (spacings[:-1], spacings[1:]))
    return below / 2, above / 2


def _find_contiguous_gaps(gaps: np.ndarray, grid_spacing_mm: float) -> np.ndarray:
    """Return which gaps are a slice spacing. The others separate the parts of a structure.

    The wider a gap is beside the smallest, the more often it must repeat to be a spacing.
    """
    if not len(gaps):
        return np.zeros(0, bool)
    is_new_run = np.abs(np.log(gaps[1:] / gaps[:-1])) > np.log(MAX_GAP_RATIO)
    runs = np.concatenate([[0], is_new_run.cumsum()])
    run_lengths = np.bincount(runs)[runs]
    ratios = gaps / gaps.min()
    required_lengths = 1 + (ratios > MAX_GAP_RATIO) + (ratios > 2 * MAX_GAP_RATIO)
    is_wide = gaps > max(MAX_PLANE_SPACING_MM, MAX_GAP_RATIO * grid_spacing_mm)
    return np.asarray(run_lengths >= np.where(is_wide, 3, required_lengths))


def _fill_slab(
    mask: np.ndarray,
    grid: Volume,
    polygons: Sequence[np.ndarray],
    normal: np.ndarray,
    bounds_mm: tuple[float, float],
) -> None:
    """Set the voxels of `mask` that lie between `bounds_mm` and project into `polygons`."""
    gradient = normal @ grid.affine[:3, :3]
    axis = int(np.argmax(np.abs(gradient) / grid.spacing_mm))
    in_plane_axes = [other for other in range(3) if other != axis]
    corners = [
        polygon + np.outer(bound - polygon @ normal, normal)
        for polygon, bound in itertools.product(polygons, bounds_mm)
    ]
    extent = grid.to_indices(np.concatenate(corners))
    start = np.clip(np.floor(extent.min(0)), 0, mask.shape).astype(int)
    stop = np.clip(np.ceil(extent.max(0)) + 1, 0, mask.shape).astype(int)
    box = tuple(map(slice, start, stop))
    rows, columns = np.ix_(*(np.arange(start[each], stop[each]) for each in in_plane_axes))
    in_plane_mm = rows * gradient[in_plane_axes[0]] + columns * gradient[in_plane_axes[1]]
    direction = np.linalg.solve(grid.affine[:3, :3], normal)
    vertices = [transform_points(np.linalg.inv(grid.affine), polygon) for polygon in polygons]
    for index, plane in enumerate(np.moveaxis(mask[box], axis, 0), start[axis]):
        heights = in_plane_mm + index * gradient[axis] + normal @ grid.affine[:3, 3] + EPSILON_MM
        in_slab = (heights >= bounds_mm[0]) & (heights < bounds_mm[1])
        if in_slab.any():
            # Project the polygons along their normal onto this slice of the grid.
            projected = [
                (each + np.outer(index - each[:, axis], direction / direction[axis]) - start)
                for each in vertices
            ]
            plane |= in_slab & _fill_polygons([p[:, in_plane_axes] for p in projected], plane.shape)


def _fill_polygons(polygons: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Scan-convert (n, 2) polygons in pixel indices by the even-odd rule."""
    start = np.concatenate(polygons)
    end = np.concatenate([np.roll(polygon, -1, axis=0) for polygon in polygons])
    rows = np.arange(shape[0])[:, None]
    row, edge = np.nonzero((start[:, 0] <= rows) != (end[:, 0] <= rows))
    (r0, c0), (r1, c1) = start[edge].T, end[edge].T
    column = np.clip(np.ceil(c0 + (row - r0) * (c1 - c0) / (r1 - r0)), 0, shape[1]).astype(int)
    crossings = np.zeros((shape[0], shape[1] + 1), int)
    np.add.at(crossings, (row, column), 1)
    return crossings.cumsum(1)[:, :-1] % 2 == 1
