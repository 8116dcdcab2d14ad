"""Analytic phantoms of four anatomies, and the ways in which scanners store one scan."""

import numpy as np
from scipy import ndimage

import sct

SIZE = 200
SPACING_MM = 2.0
# LPS mm of each column and row. Y increases towards the patient's back.
X, Y = (np.indices((SIZE, SIZE)) - (SIZE - 1) / 2) * SPACING_MM
RADIUS = np.hypot(X, Y)


def create_ellipse(x_radius, y_radius, x=0, y=0):
    return np.hypot((X - x) / x_radius, (Y - y) / y_radius) < 1


def create_slice(name, lung_hu=-780):
    """Return (column, row) HU. The thorax is over half lung."""
    layers = {
        "head": [
            (create_ellipse(12, 12, 10, -55), -1000),
            (create_ellipse(62, 82), 35),
            (create_ellipse(69, 89), 1100),
            (create_ellipse(75, 95), 20),
        ],
        "thorax": [
            (create_ellipse(14, 14, 0, 70), 450),
            (create_ellipse(35, 32, 15, -25), 40),
            (create_ellipse(68, 88, -72) | create_ellipse(68, 88, 72), lung_hu),
            (create_ellipse(160, 112), 10),
        ],
        "pelvis": [
            (create_ellipse(22, 22, -85, 10) | create_ellipse(22, 22, 88, 12), 420),
            (create_ellipse(12, 10, 4, 45), -1000),
            (create_ellipse(145, 85), 45),
            (create_ellipse(170, 105), -100),
        ],
        "catphan": [
            (create_ellipse(6, 6, 0, -58), -1000),
            (create_ellipse(6, 6, 50, 29), 950),
            (create_ellipse(75, 75), 95),
            (create_ellipse(100, 100), -30),
        ],
    }[name]
    return np.select(*zip(*layers, strict=True), -1000).astype(np.float32)


def create_scan(plane, slice_count=8, seed=0, noise_hu=12, is_clipped=True):
    """Blur and extrude a slice, and add noise. Most scanners clip air at -1000."""
    hu = ndimage.gaussian_filter(plane.astype(np.float32), (0.6, 0.6, 0)[: plane.ndim])
    hu = hu if hu.ndim == 3 else np.repeat(hu[..., None], slice_count, 2)
    hu = hu + np.random.default_rng(seed).normal(0, noise_hu, hu.shape)
    affine = np.diag([-SPACING_MM, -SPACING_MM, 3.0, 1.0])
    affine[:2, 3] = SPACING_MM * (SIZE - 1) / 2
    return sct.Volume(np.rint(np.maximum(hu, -1000) if is_clipped else hu), affine)


def store_scan(scan, fov_radius_mm, offset=0, padding=-1000):
    """Add `offset` inside a circular field of view, and store `padding` outside it."""
    return scan.with_data(np.where(RADIUS[..., None] < fov_radius_mm, scan.data + offset, padding))


def interpolate_scan(scan, order):
    """Resample in plane onto a grid that is shifted by a fraction of a pixel."""
    shift = np.array([0.4, 0.3, 0])
    planes = [ndimage.shift(p, -shift[:2], order=order, mode="nearest") for p in scan.data.T.mT]
    affine = scan.affine.copy()
    affine[:3, 3] += affine[:3, :3] @ shift
    return sct.Volume(np.stack(planes, -1), affine)


def get_codes(findings, severities=("info", "review", "fail")):
    records = [each if isinstance(each, dict) else each.to_json() for each in findings]
    return {record["code"] for record in records if record["severity"] in severities}
