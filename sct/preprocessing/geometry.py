"""Reordering and resampling volumes in patient space."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np
from nibabel import orientations

from sct.errors import InputError
from sct.volume import AIR_HU, Volume, transform_points

# Axial slices from the feet up, with rows from front to back and columns from right to left.
AXIAL = orientations.axcodes2ornt("SPL")


def to_axial(volume: Volume) -> Volume:
    """The same voxels indexed (slice, row, column), whatever their stored order."""
    return _reorder(volume, AXIAL)


def axial_axis(volume: Volume) -> int:
    """The stored axis that runs from feet to head, or back."""
    return orientations.io_orientation(volume.affine)[:, 0].tolist().index(2)


def stored_slice_indices(volume: Volume) -> np.ndarray:
    """For each slice of `to_axial`, its index along the stored axial axis."""
    axis = axial_axis(volume)
    return np.arange(volume.data.shape[axis])[:: 1 if volume.affine[2, axis] > 0 else -1]


def same_voxels(a: Volume, b: Volume) -> bool:
    """Whether two grids differ at most in the order of their axes."""
    return to_axial(a).shares_grid(to_axial(b))


def onto_grid(volume: Volume, grid: Volume, fill: float = AIR_HU) -> Volume:
    """`volume` at the voxels of `grid`: exact where voxels coincide, and otherwise linear."""
    order: Any = "F" if grid.data.flags.f_contiguous else "C"
    # The result lies in the frame of `grid`, but has neither its findings nor its provenance.
    grid = Volume(np.broadcast_to(False, grid.data.shape), grid.affine, grid.source)
    volume = _reorder(volume, orientations.io_orientation(grid.affine))
    if volume.shares_grid(grid):
        return grid.with_data(volume.data)
    corner = np.linalg.solve(grid.affine, volume.affine[:, 3])[:3].round().astype(int)
    box = tuple(map(slice, corner, corner + volume.data.shape))
    if corner.min() >= 0 and grid.data[box].size and crop(grid, box).shares_grid(volume):
        whole = np.full(grid.data.shape, fill, np.float32, order)
        whole[box] = volume.data
        return grid.with_data(whole)
    import SimpleITK as sitk

    from sct.preprocessing.itk_images import from_image, to_image

    image = to_image(volume.with_data(volume.data.astype(np.float32, copy=False)))
    reference = to_image(grid.with_data(np.zeros(grid.data.shape, np.uint8)))
    result = sitk.Resample(image, reference, sitk.Transform(), sitk.sitkLinear, fill)
    return grid.with_data(from_image(result).data)


def mask_on_grid(mask: Volume, grid: Volume) -> np.ndarray:
    inside = onto_grid(mask.with_data(mask.data > 0), grid, fill=0).data > 0.5
    if not inside.any():
        raise InputError("the mask is empty, or lies outside the image")
    return inside


def covered(volume: Volume, grid: Volume) -> np.ndarray:
    """The voxels of `grid` that lie inside `volume`."""
    return onto_grid(volume.with_data(np.ones(volume.data.shape, bool)), grid, fill=0).data > 0.5


def bounding_box(mask: np.ndarray) -> tuple[slice, ...]:
    spans = (np.flatnonzero(mask.any(tuple({0, 1, 2} - {axis}))) for axis in range(3))
    return tuple(slice(int(span[0]), int(span[-1]) + 1) for span in spans)


def crop(volume: Volume, box: tuple[slice, ...]) -> Volume:
    affine = volume.affine.copy()
    affine[:, 3] = affine @ [*(span.start for span in box), 1]
    return Volume(volume.data[box], affine)


def respace(volume: Volume, spacing_mm: np.ndarray) -> Volume:
    """The same extent at about `spacing_mm`, smoothed first along axes that get coarser."""
    from scipy import ndimage

    old = np.array(volume.data.shape)
    new = np.maximum(1, np.round(old * volume.spacing_mm / spacing_mm)).astype(int)
    ratio = old / new
    to_old = np.diag([*ratio, 1.0])
    to_old[:3, 3] = (ratio - 1) / 2
    # The variance of a box as wide as a new voxel, less that of an old one.
    sigma = np.sqrt(np.maximum(ratio**2 - 1, 0) / 12)
    smooth = ndimage.gaussian_filter(volume.data, sigma, output=np.float32, mode="nearest")
    return onto_grid(volume.with_data(smooth), Volume(np.zeros(new, bool), volume.affine @ to_old))


def is_oblique(volume: Volume) -> bool:
    """Whether any voxel axis deviates from a patient axis by more than rounding explains."""
    cosines = np.abs(volume.affine[:3, :3] / volume.spacing_mm)
    return bool(np.sort(cosines, axis=0)[:2].max() > 1e-4)


def create_enclosing_grid(volume: Volume) -> Volume:
    """Return an empty (slice, row, column) grid along the patient's axes that holds `volume`."""
    axial = to_axial(volume)
    corners = np.array(list(itertools.product(*[(0, n - 1) for n in axial.data.shape])))
    affine = np.eye(4)
    affine[:3, :3] = np.array([[0, 0, -1], [0, -1, 0], [1, 0, 0]]) * axial.spacing_mm
    affine[:3, 3] = transform_points(axial.affine, corners).mean(0)
    half_extent = np.abs(transform_points(np.linalg.solve(affine, axial.affine), corners)).max(0)
    # The same parity as the source keeps the voxel centres aligned when the rotation is small.
    margin = np.round(half_extent - (np.array(axial.data.shape) - 1) / 2).astype(int)
    shape = np.maximum(axial.data.shape + 2 * margin, 1)
    affine[:3, 3] = transform_points(affine, -(shape - 1) / 2)
    return Volume(np.zeros(shape, bool), affine)


def move_volume(volume: Volume, matrix: np.ndarray) -> Volume:
    """Return `volume` in a frame whose RAS mm `matrix` maps to those of its own frame."""
    return replace(volume, affine=np.linalg.solve(matrix, volume.affine), source=None)


def _reorder(volume: Volume, target: np.ndarray) -> Volume:
    change = orientations.ornt_transform(orientations.io_orientation(volume.affine), target)
    affine = volume.affine @ orientations.inv_ornt_aff(change, volume.data.shape)
    return Volume(orientations.apply_orientation(volume.data, change), affine)
