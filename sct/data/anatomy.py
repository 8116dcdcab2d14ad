"""Comparing the anatomy in two scans, whatever their grey scales."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from sct.imaging.body import segment_body
from sct.preprocessing.geometry import bounding_box, crop, onto_grid, respace
from sct.volume import Volume

# Features between these sizes tell patients apart, and ignore noise and shading.
FINE_MM, COARSE_MM = 3.0, 8.0
VOXEL_MM = 4.0
SAMPLES = 2000
# The search for the best alignment, which reaches about 10 mm along each axis.
SEARCH_STEPS_MM = (4.0, 3.0, 2.0, 1.0)
NEIGHBOURS = 7
OUTLIER_DEVIATIONS = 8.0


@dataclass(frozen=True)
class Sketch:
    """A scan's mid-sized features, small enough to keep for every patient."""

    features: Volume  # axial, int8
    points_mm: np.ndarray  # (3, n) places inside the body
    samples: np.ndarray  # the features there
    middle_mm: np.ndarray  # (3, 1), of the stored grid

    def agreement(self, other: "Sketch", points_mm: np.ndarray) -> float:
        """Fisher's z of the correlation between our samples and `other` at these points."""
        to_index = np.linalg.inv(other.features.affine)[:3]
        indices = to_index[:, :3] @ points_mm + to_index[:, 3:]
        theirs = ndimage.map_coordinates(other.features.data, indices, np.float32, order=1)
        return float(np.arctanh(0.99 * _correlation(self.samples, theirs)))

    def best_agreement(self, other: "Sketch", points_mm: np.ndarray) -> float:
        """The same after the best small shift, so that misregistration does not count."""
        best = self.agreement(other, points_mm)
        for step in SEARCH_STEPS_MM:
            for axis in np.eye(3)[:, :, None]:
                for moved in (points_mm + step * axis, points_mm - step * axis):
                    if (score := self.agreement(other, moved)) > best:
                        best, points_mm = score, moved
        return best

    def flipped(self, points_mm: np.ndarray, axis: int) -> np.ndarray:
        """Where the points would lie if this scan were stored the other way along `axis`."""
        step, measure = self.features.affine[:3, [axis]], np.linalg.inv(self.features.affine)
        return points_mm - 2 * step * (measure[[axis], :3] @ (points_mm - self.middle_mm))


def coarse(axial: Volume) -> Volume:
    """A scan in HU with its own slices, larger pixels, and no metal."""
    spacing = np.maximum(axial.spacing_mm, [0, VOXEL_MM, VOXEL_MM])
    return respace(axial.with_data(np.minimum(axial.data, 1000)), spacing)


def sketch(small: Volume) -> Sketch:
    """It takes no given mask, since that may be as misfiled as the scan."""
    middle_mm = (small.affine @ [*(np.array(small.data.shape) - 1) / 2, 1])[:3, None]
    small = respace(small, np.maximum(small.spacing_mm, VOXEL_MM))
    inside = segment_body(small)
    box = bounding_box(inside)
    values = np.clip(_features(small, inside) / 4, -127, 127).round().astype(np.int8)
    features = crop(small.with_data(values), box)
    features = features.with_data(features.data.copy())
    indices = np.random.default_rng(0).permutation(np.argwhere(inside))[:SAMPLES].T
    points_mm = small.affine[:3, :3] @ indices + small.affine[:3, 3:]
    return Sketch(features, points_mm, values[tuple(indices)].astype(np.float32), middle_mm)


def odd_slices(cbct: Volume, ct: Volume, inside: np.ndarray) -> list[int]:
    """The slices in which two `coarse` scans agree far worse than in the slices around them."""
    ct = onto_grid(ct, cbct)
    # A blank slice has no body of its own, so it borrows its neighbours'.
    inside = ndimage.binary_closing(inside, np.ones((5, 1, 1))) | inside
    area = inside.sum((1, 2))
    kept = np.flatnonzero(area > 0.2 * area.max())
    a, b = _features(cbct, inside), _features(ct, inside)
    unlike = [1 - _correlation(a[z][inside[z]], b[z][inside[z]]) for z in kept]
    offsets = [(cbct.data[z] - ct.data[z])[inside[z]].mean() for z in kept]

    def excess(values: list, least: float) -> np.ndarray:
        residual = values - ndimage.median_filter(values, NEIGHBOURS, mode="mirror")
        return residual / max(least, OUTLIER_DEVIATIONS * np.median(np.abs(np.diff(values))))

    if len(kept) < NEIGHBOURS:
        return []
    return kept[(excess(unlike, 0.45) > 1) | (np.abs(excess(offsets, 150)) > 1)].tolist()


def _features(small: Volume, inside: np.ndarray) -> np.ndarray:
    def blur(sigma_mm: float) -> np.ndarray:
        """Within the mask and the slice: the mask's own edge must not count as agreement."""
        sigma = sigma_mm / small.spacing_mm * [0, 1, 1]
        weight = ndimage.gaussian_filter(inside.astype(np.float32), sigma)
        return ndimage.gaussian_filter(small.data * inside, sigma) / np.maximum(weight, 1e-6)

    return np.where(inside, blur(FINE_MM) - blur(COARSE_MM), 0)


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    a, b = a - a.mean(), b - b.mean()
    return float(a @ b / max(np.linalg.norm(a) * np.linalg.norm(b), 1.0))
