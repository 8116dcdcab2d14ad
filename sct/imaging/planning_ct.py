"""The planning CT on a CBCT's grid, and extending the CBCT's field of view (FOV) from it."""

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from sct.imaging.artifacts import find_partial_slices
from sct.imaging.field_of_view import FADED_MM, FieldOfView
from sct.imaging.morphology import (
    close_mask,
    dilate_in_plane,
    dilate_mask,
    erode_mask,
    fill_holes,
    to_radius,
)
from sct.imaging.scan import MASK_SHORTFALL_MM, Body
from sct.preprocessing.geometry import bounding_box, move_volume, onto_grid, to_axial
from sct.volume import AIR_HU, Volume

# The FOV's outermost voxels are its least accurate, so they are replaced too.
RIM_MM = 4.0
SEAM_MM = 10.0
SKIN_HU = -500
# Tissue that fades towards the FOV's edge still reads above this.
FADED_HU = -850


@dataclass(frozen=True)
class ResampledCt:
    """(slice, row, column) arrays on the CBCT's grid."""

    hu: np.ndarray  # air outside the CT's body, so without its couch
    measured: np.ndarray  # inside the CT's own FOV and length
    is_truncated: bool


def resample_planning_ct(ct: Volume, body: Body, matrix: np.ndarray, grid: Volume) -> ResampledCt:
    """Segment on the CT's own grid, where the couch is level, then resample by `matrix`."""
    axial = to_axial(ct)
    measured = body.fov.mask.copy()
    measured[list(find_partial_slices(axial.data))] = False
    # Interpolating between a measured voxel and an unmeasured one gives neither.
    fraction = onto_grid(move_volume(axial.with_data(measured), matrix), grid, fill=0).data
    measured = fraction > 0.9
    hu = onto_grid(move_volume(body.image, matrix), grid).data
    return ResampledCt(np.where(measured, hu, np.float32(AIR_HU)), measured, body.fov.is_truncated)


def find_missing_region(
    cbct: Volume, body: np.ndarray, fov: FieldOfView, ct: ResampledCt
) -> np.ndarray:
    """Return the CT's body beyond the `fov`, and any gap between that and the CBCT's `body`."""
    in_ct_body = ct.hu > AIR_HU
    # Where the FOV does not cut today's body, planned tissue beyond it has moved or gone.
    is_incomplete = fov.is_truncated | ~fov.mask.any((1, 2))
    missing = ~fov.mask & in_ct_body & is_incomplete[:, None, None]
    slices = missing.any((1, 2)) & fov.mask.any((1, 2))
    if not slices.any():
        return missing
    beyond, inside = missing[slices], body[slices]
    gap = dilate_in_plane(beyond, cbct.spacing_mm, FADED_MM) & ~inside & in_ct_body[slices]
    beyond |= gap & (cbct.data[slices] > FADED_HU) & (ct.hu[slices] > SKIN_HU)
    # Air that the extended skin would enclose is tissue that the FOV's rim has lost.
    closed = close_mask(inside | beyond, to_radius(MASK_SHORTFALL_MM, cbct.spacing_mm))
    missing[slices] = beyond | gap & fill_holes(closed)
    return missing


def extend_field_of_view(
    sct: Volume, ct: ResampledCt, missing: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sCT with the CT in its `missing` voxels, and the voxels that hold any of the CT.

    The CT fades out across a seam, so that neither HU nor skin has a step.
    """
    if not missing.any():
        return sct.data, missing
    radius = np.ceil((RIM_MM + SEAM_MM) / sct.spacing_mm).astype(int)
    box = bounding_box(dilate_mask(missing, radius))
    distance_mm = _compute_distance_mm(missing[box], sct.spacing_mm)
    weight = np.clip(1 - (distance_mm - RIM_MM) / SEAM_MM, 0, 1) * ct.measured[box]
    hu = sct.data.copy()
    hu[box] += weight * (ct.hu[box] - hu[box])
    extended = np.zeros_like(missing)
    extended[box] = (weight > 0) & ((ct.hu[box] > AIR_HU) | (sct.data[box] > AIR_HU))
    return hu, extended


def find_cut_surface(tissue: np.ndarray, measured: np.ndarray) -> np.ndarray:
    """Return the `tissue` within two pixels of an unmeasured voxel, or of the image's border."""
    return tissue & ~erode_mask(measured, np.array([0, 2, 2]))


def _compute_distance_mm(mask: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    image = sitk.GetImageFromArray(mask.astype(np.uint8))
    image.SetSpacing(spacing_mm[::-1].tolist())
    distance = sitk.SignedMaurerDistanceMap(image, squaredDistance=False, useImageSpacing=True)
    return np.where(mask, 0, sitk.GetArrayFromImage(distance))
