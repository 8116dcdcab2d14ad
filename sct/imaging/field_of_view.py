"""The field of view (FOV) of each slice, and where it truncates the body."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from sct.imaging.circles import Circle, fit_fov_circle
from sct.imaging.morphology import (
    IN_PLANE,
    ONE_PIXEL,
    dilate_in_plane,
    dilate_mask,
    erode_mask,
    fill_holes,
)
from sct.imaging.straight_cuts import find_straight_cuts
from sct.volume import AIR_HU, Volume

# Values this close to air may be padding that resampling has perturbed.
MEASURED_HU = AIR_HU + 8
TISSUE_HU = -500.0
FADING_HU = -800.0
# A slice is truncated if tissue lies on this much of the FOV's edge.
MIN_CONTACT_MM = 30.0
# How far beyond the edge cubic interpolation can raise the padding.
RINGING_PIXELS = 5.0
MIN_RADIUS_MM = 45.0
# A pitch moves each slice's edge by up to this much.
MAX_EDGE_SHIFT_MM = 12.0
# The outer layer of a cylindrical phantom varies less than this around its circumference.
MAX_CASING_DEVIATION_HU = 25.0
# A region beside the body is lung if this fraction of it lies in this range.
LUNG_FRACTION = 0.7
LUNG_HU = (-900, -500)
# Or if it lies this far above air, and borders on this many times more body than FOV edge.
LUNG_ABOVE_AIR_HU = 50.0
MIN_ENCLOSURE_RATIO = 1.4
# Faded tissue lies this near to the edge and the body, above air, and below this tissue fraction.
FADED_MM = 40.0
FADED_ABOVE_AIR_HU = 100.0
FADED_FRACTION = 0.7
SKIN_MM = 4.0


@dataclass(frozen=True)
class FieldOfView:
    """All arrays are indexed (slice, row, column), or a prefix of that."""

    mask: np.ndarray  # the voxels that the scanner measured
    circles: Sequence[Circle | None]  # each slice's edge, where that is circular
    truncated_slices: np.ndarray

    @property
    def is_truncated(self) -> bool:
        return bool(self.truncated_slices.any())

    def compute_depth_mm(self, index: int, spacing_mm: np.ndarray) -> np.ndarray:
        """Return each pixel's distance from the circular edge of slice `index`, or infinity."""
        shape = self.mask.shape[1:]
        circle = self.circles[index]
        return circle.compute_depth_mm(shape, spacing_mm) if circle else np.full(shape, np.inf)


def find_field_of_view(
    axial: Volume, body: np.ndarray, near_body: np.ndarray | None = None
) -> FieldOfView:
    """Find the FOV of a volume in HU whose padding is air.

    Args:
        axial: Indexed (slice, row, column).
        body: Excludes the couch, which may reach the edge without any anatomy being lost.
        near_body: Replaces `body` at a circular edge, of which a given mask may stop short.
    """
    spacing_mm = axial.spacing_mm[1:]
    pixel_mm = spacing_mm.mean()
    measured = axial.data > MEASURED_HU
    tissue = body & (axial.data > TISSUE_HU)
    projection = axial.data.max(0)
    normals = find_straight_cuts(projection, projection > MEASURED_HU, tissue.any(0), spacing_mm)
    heights_mm = [np.tensordot(n * spacing_mm, np.indices(projection.shape), 1) for n in normals]
    extremes_mm = [height_mm[projection > MEASURED_HU].max() for height_mm in heights_mm]
    circles = _fit_slice_circles(axial, projection, tissue)
    mask = np.zeros_like(measured)
    contacts_mm = np.zeros(len(mask))
    compute_depth = functools.lru_cache(1)(lambda c: c.compute_depth_mm(mask.shape[1:], spacing_mm))
    for index in np.flatnonzero(measured.any((1, 2))):
        depth_mm = (
            compute_depth(circles[index]) if circles[index] else np.full(projection.shape, np.inf)
        )
        for height_mm, extreme_mm in zip(heights_mm, extremes_mm, strict=True):
            cut_mm = height_mm[measured[index]].max()
            if cut_mm > extreme_mm - MAX_EDGE_SHIFT_MM:
                depth_mm = np.minimum(depth_mm, cut_mm - height_mm)
        # Tissue was measured, even where the fitted edge is slightly too narrow.
        mask[index] = (depth_mm >= 0) | tissue[index]
        # The edge's own pixels are blurred, so contact is tested two pixels inside it.
        ring = abs(depth_mm - 2 * pixel_mm) <= pixel_mm / 2
        region = (body if near_body is None else near_body)[index]
        at_border = tissue[index].sum() - tissue[index, 1:-1, 1:-1].sum()
        contacts_mm[index] = (
            np.sum(axial.data[index, ring & region] > TISSUE_HU) + at_border
        ) * pixel_mm
    return FieldOfView(mask, circles, contacts_mm > MIN_CONTACT_MM)


def extend_body_to_edge(body: np.ndarray, axial: Volume, fov: FieldOfView) -> np.ndarray:
    """Add to `body` the lung that the FOV opens, and the tissue that fades towards its edge."""
    if not fov.is_truncated:
        return body
    spacing_mm = axial.spacing_mm
    body = body | _find_faded_tissue(body, axial, fov)
    outside = fov.mask & ~body
    labels, count = ndimage.label(outside, IN_PLANE)
    regions = labels[outside]
    values = axial.data[outside]

    def is_mostly_above(low_hu: float) -> np.ndarray:
        is_lung = (values > low_hu) & (values < LUNG_HU[1])
        return np.bincount(regions, is_lung - LUNG_FRACTION, minlength=count + 1) > 0

    def count_contact(mask: np.ndarray) -> np.ndarray:
        return np.bincount(labels[mask & outside], minlength=count + 1)

    # Air beside a convex body borders on more of the FOV's edge than of the body.
    edge_contact = count_contact(~erode_mask(fov.mask, ONE_PIXEL))
    body_contact = count_contact(dilate_in_plane(body, spacing_mm, 0.1))
    is_enclosed = body_contact > MIN_ENCLOSURE_RATIO * edge_contact
    air_hu = np.percentile(values, 10) if values.size else AIR_HU
    lung = is_mostly_above(LUNG_HU[0]) | is_enclosed & is_mostly_above(air_hu + LUNG_ABOVE_AIR_HU)
    lung &= body_contact > edge_contact
    lung[labels[:, [0, 0, -1, -1], [0, -1, 0, -1]]] = False
    return fill_holes(body | lung[labels]) & fov.mask


def _fit_slice_circles(
    axial: Volume, projection: np.ndarray, tissue: np.ndarray
) -> list[Circle | None]:
    """Return each slice's edge: the scan's own, or a concentric one where the cone narrows it."""
    spacing_mm = axial.spacing_mm[1:]
    pixel_mm = spacing_mm.max()
    largest_slice = axial.data[tissue.sum((1, 2)).argmax()]
    widest = _fit_edge(projection, spacing_mm)
    # A pitch smears the edge in the projection. One slice's edge then still encloses all others.
    if not widest and (circle := _fit_edge(largest_slice, spacing_mm)):
        depth_mm = circle.compute_depth_mm(projection.shape, spacing_mm)
        widest = circle if depth_mm[projection > MEASURED_HU].min() > -MAX_EDGE_SHIFT_MM else None
    if widest and _is_cylindrical_phantom(largest_slice, spacing_mm, widest):
        widest = None
    center_mm = (np.array(projection.shape) - 1) / 2 * spacing_mm
    depth_mm = np.full(projection.shape, np.inf)
    if widest:
        center_mm = widest.center_mm
        depth_mm = widest.compute_depth_mm(projection.shape, spacing_mm)
    edge, margin = depth_mm < 2 * pixel_mm, depth_mm < MAX_EDGE_SHIFT_MM
    circles = [widest] * len(tissue)
    for index in np.flatnonzero(tissue.any((1, 2))):
        hu = axial.data[index]
        reaches_edge = np.count_nonzero(hu[edge] > MEASURED_HU) * pixel_mm > 2 * MIN_CONTACT_MM
        if reaches_edge and not tissue[index, margin].any():
            continue
        circle = _fit_edge(hu, spacing_mm)
        if not circle or circle.radius_mm < MIN_RADIUS_MM:
            continue
        shift_mm = np.linalg.norm(circle.center_mm - center_mm)
        is_concentric = shift_mm < (MAX_EDGE_SHIFT_MM if widest else max(5, pixel_mm))
        if is_concentric and not _is_cylindrical_phantom(hu, spacing_mm, circle):
            circles[index] = circle
    # One round slice alone is a body's outline.
    return circles if widest or sum(map(bool, circles)) > 1 else [None] * len(circles)


def _fit_edge(hu: np.ndarray, spacing_mm: np.ndarray) -> Circle | None:
    """Fit the outline of the measured pixels, or of the tissue if only ringing lies beyond it."""
    pixel_mm = spacing_mm.max()
    if inner := fit_fov_circle(hu > TISSUE_HU, spacing_mm):
        depth_mm = inner.compute_depth_mm(hu.shape, spacing_mm)
        beyond = hu[depth_mm < -RINGING_PIXELS * pixel_mm]
        # Cubic interpolation undershoots beside the edge, which leaves a ring of exact air.
        gap = hu[(depth_mm < 0) & (depth_mm > -1.5 * pixel_mm)]
        if not (beyond > MEASURED_HU).any() and np.sum(gap <= MEASURED_HU) > gap.size / 2:
            return inner
    # An FOV ends abruptly in tissue, or in air. Round skin fades out beside the tissue.
    support = (hu > FADING_HU) | ~dilate_mask(hu[None] > TISSUE_HU, 3 * ONE_PIXEL)[0]
    return fit_fov_circle(hu > MEASURED_HU, spacing_mm, support)


def _is_cylindrical_phantom(hu: np.ndarray, spacing_mm: np.ndarray, circle: Circle) -> bool:
    """Whether `circle` is the surface of a phantom in clipped air, and not the edge of the FOV.

    A phantom has a uniform casing and a blurred surface, and does not fill the image.
    """
    pixel_mm = spacing_mm.mean()
    if not 10 * pixel_mm < circle.radius_mm < 0.45 * min(hu.shape * spacing_mm):
        return False
    depth_mm = circle.compute_depth_mm(hu.shape, spacing_mm)
    casing = ndimage.uniform_filter(hu, 3)[abs(depth_mm - 4.5 * pixel_mm) < pixel_mm]
    surface = (hu[abs(depth_mm) < 4 * pixel_mm] - AIR_HU) / max(1, np.median(casing) - AIR_HU)
    partial_count = np.count_nonzero((surface > 0.15) & (surface < 0.85))
    is_blurred = partial_count * pixel_mm > 0.8 * 2 * np.pi * circle.radius_mm
    is_uniform = casing.min() > TISSUE_HU and casing.std() < MAX_CASING_DEVIATION_HU
    return bool(is_blurred and is_uniform)


def _find_faded_tissue(body: np.ndarray, axial: Volume, fov: FieldOfView) -> np.ndarray:
    """Beside a circular truncation, tissue can fade until it reads little more than air."""
    hu, spacing_mm = axial.data, axial.spacing_mm
    outside = fov.mask & ~body
    outside[[circle is None for circle in fov.circles]] = False
    if not outside.any():
        return outside
    air_hu = np.percentile(hu[outside], 10)
    tissue_hu = np.median(hu[body])
    faded = outside & (hu > air_hu + FADED_ABOVE_AIR_HU)
    for index in np.flatnonzero(faded.any((1, 2))).tolist():
        faded[index] &= fov.compute_depth_mm(index, spacing_mm[1:]) < FADED_MM
    # Skin is a sharp edge, so a cushion lies next to bright tissue, and faded tissue does not.
    bright = hu > AIR_HU + FADED_FRACTION * (tissue_hu - AIR_HU)
    faded &= ~dilate_in_plane(bright, spacing_mm, SKIN_MM)
    labels, count = ndimage.label(faded & dilate_in_plane(body, spacing_mm, FADED_MM), IN_PLANE)
    contact = np.bincount(labels[dilate_in_plane(body, spacing_mm, 0.1)], minlength=count + 1)
    return (contact * spacing_mm[1] > 2 * SKIN_MM)[labels] & (labels > 0)
