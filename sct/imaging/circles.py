"""Fitting the circular edge of a scanner's field of view."""

from dataclasses import dataclass

import numpy as np

RANSAC_ITERATIONS = 300
TOLERANCE_PIXELS = 1.0
# By chance, a body's outline follows a circle of r pixels for about 8 √r of them.
MIN_ARC_FACTOR = 16.0
MAX_REQUIRED_FRACTION = 0.8
# Noise and interpolation put a few outline pixels beyond the edge.
OUTLIER_PERCENTILE = 99
MIN_SUPPORT = 0.5


@dataclass(frozen=True, eq=False)
class Circle:
    center_mm: np.ndarray  # row and column, from the first pixel
    radius_mm: float

    def compute_depth_mm(self, shape: tuple[int, ...], spacing_mm: np.ndarray) -> np.ndarray:
        """Return each pixel's distance from the circle, positive inside."""
        rows, columns = (np.arange(n) * mm for n, mm in zip(shape, spacing_mm, strict=True))
        radii = np.hypot(rows[:, None] - self.center_mm[0], columns - self.center_mm[1])
        return np.asarray(self.radius_mm - radii)


def fit_fov_circle(
    measured: np.ndarray, spacing_mm: np.ndarray, support: np.ndarray | None = None
) -> Circle | None:
    """Return the circle that encloses the `measured` pixels, if much of their outline follows it.

    Where air is clipped, the rest of that outline is skin, so the fit is by RANSAC. If `support`
    is given, half of the outline's pixels on the circle must lie in it.
    """
    pixels = find_outline(measured)
    if len(points := pixels * spacing_mm) < 20:
        return None
    pixel_mm = spacing_mm.max()
    triples = np.random.default_rng(0).integers(len(points), size=(RANSAC_ITERATIONS, 3))
    centers = _fit_centers(points[triples])
    radii = np.hypot(points[:, 0] - centers[:, :1], points[:, 1] - centers[:, 1:])
    outer = np.percentile(radii, OUTLIER_PERCENTILE, axis=1, keepdims=True, method="lower")
    on_edge = (radii > outer - 2 * TOLERANCE_PIXELS * pixel_mm) & (radii < outer + pixel_mm)
    inliers = on_edge[on_edge.sum(1).argmax()]
    center = _fit_centers(points[None, inliers])[0]
    radii = np.linalg.norm(points - center, axis=-1)
    radius = np.median(radii[inliers])
    # An outline has about 0.9 pixels for each pixel of its length.
    on_circle = abs(radii - radius) < 0.7 * TOLERANCE_PIXELS * pixel_mm
    if support is not None and support[*pixels[on_circle].T].sum() < MIN_SUPPORT * on_circle.sum():
        return None
    arc = np.count_nonzero(on_circle) / 0.9
    circumference = 2 * np.pi * radius / pixel_mm
    required = min(
        MIN_ARC_FACTOR * np.sqrt(radius / pixel_mm), MAX_REQUIRED_FRACTION * circumference
    )
    return Circle(center, float(radius + pixel_mm / 2)) if arc > required else None


def find_outline(measured: np.ndarray) -> np.ndarray:
    """Return the first and last pixel of each row and column, except on the image's border."""
    ends = np.zeros_like(measured)
    for image, output in ((measured, ends), (measured.T, ends.T)):
        lines = np.flatnonzero(image.any(1))
        output[lines, image[lines].argmax(1)] = True
        output[lines, -1 - image[lines, ::-1].argmax(1)] = True
    return np.argwhere(ends[1:-1, 1:-1]) + 1


def _fit_centers(points: np.ndarray) -> np.ndarray:
    """Return the centre of the least-squares circle through each set of (sets, n, 2) points."""
    design = np.concatenate([2 * points, np.ones_like(points[..., :1])], -1)
    # The ridge term keeps the system solvable for collinear points.
    normal = design.mT @ design + 1e-6 * np.eye(3)
    return np.linalg.solve(normal, design.mT @ np.square(points).sum(-1, keepdims=True))[:, :2, 0]
