"""Kernel density estimates of HU."""

import numpy as np
from scipy import ndimage

BIN_HU = 10.0
GRID_HU = np.arange(-1100, 3080, BIN_HU)
BANDWIDTH_HU = 15.0


def density(hu: np.ndarray) -> np.ndarray:
    """A Gaussian KDE on `GRID_HU`, per HU. Binning first makes it linear in the voxels."""
    bins = np.round((np.clip(hu.ravel(), GRID_HU[0], GRID_HU[-1]) - GRID_HU[0]) / BIN_HU)
    counts = np.bincount(bins.astype(np.intp), minlength=len(GRID_HU)).astype(np.float64)
    return ndimage.gaussian_filter1d(counts, BANDWIDTH_HU / BIN_HU) / (hu.size * BIN_HU)


def distance_hu(a: np.ndarray, b: np.ndarray) -> float:
    """The earth mover's distance: how far voxels must move on average to turn `a` into `b`."""
    return float(np.abs(np.cumsum(a - b)).sum() * BIN_HU**2)


def overlap(a: np.ndarray, b: np.ndarray) -> float:
    """The area that two densities share, from 0 to 1."""
    return float(np.minimum(a, b).sum() * BIN_HU)
