"""Planted failures: faults that a generator could make and no training set shows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from sct.volume import AIR_HU

# From the smallest failure to the largest. Tests use the sizes between those of training.
TRAINING_SIZES, TEST_SIZES = (0.0, 0.25, 0.5, 0.75, 1.0), (0.125, 0.375, 0.625, 0.875)
LEAST_CHANGE_HU, LEAST_CHANGE_MM2 = 15.0, 80.0


@dataclass(frozen=True)
class Site:
    """A few neighbouring slices, of which the middle one decides where a failure goes."""

    hu: np.ndarray
    mask: np.ndarray
    pixel_mm: float
    rng: np.random.Generator

    @property
    def middle(self) -> np.ndarray:
        return np.asarray(self.hu[len(self.hu) // 2])

    def blob(self, among: np.ndarray, radius_mm: float) -> np.ndarray:
        """1 in a slanted ellipse round a random pixel of `among`, with a sharp or soft edge."""
        if not among.any():
            return np.zeros(among.shape, np.float32)
        row, column = np.unravel_index(self.rng.choice(np.flatnonzero(among)), among.shape)
        y, x = np.ogrid[-row : len(among) - row, -column : among.shape[1] - column]
        turned = (x + 1j * y) * np.exp(1j * self.rng.uniform(0, np.pi))
        stretch, edge = self.rng.uniform(1, 1.3), self.rng.choice([0.01, 2.0])
        distance = np.hypot(turned.real * stretch, turned.imag / stretch)
        return np.clip((radius_mm / self.pixel_mm - distance) / edge + 0.5, 0, 1).astype("f4")


def lost_bone(site: Site, size: float) -> np.ndarray:
    """Within 25 to 200 mm of a point."""
    bone = site.hu > site.rng.uniform(100, 300)
    soft = site.rng.uniform(10, 60) + site.rng.normal(
        0, site.rng.choice([0, 12]), site.middle.shape
    )
    return site.hu + bone * site.blob(site.middle > 300, 25 * 8**size) * (soft - site.hu)


def air_pocket(site: Site, size: float) -> np.ndarray:
    """With a radius of 6 to 30 mm."""
    deep = ndimage.minimum_filter(site.middle, 2 * round(8 / site.pixel_mm) + 1) > -300
    pocket = site.blob(deep & (site.middle < 150), 6 * 5**size)
    return site.hu + pocket * (site.rng.uniform(AIR_HU, -900) - site.hu)


def shift(site: Site, size: float) -> np.ndarray:
    """By about 100 HU either way, within 50 to 500 mm of a point."""
    amount = site.rng.choice([-1, 1]) * site.rng.uniform(80, 120)
    return site.hu + amount * site.blob(site.middle > -300, 50 * 10**size)


def odd_slice(site: Site, size: float) -> np.ndarray:
    """Turned by 15 to 180 degrees."""
    degrees = site.rng.choice([-1, 1]) * 15 * 12**size
    return np.asarray(ndimage.rotate(site.hu, degrees, (1, 2), False, order=0, cval=AIR_HU))


def checkerboard(site: Site, size: float) -> np.ndarray:
    """Of 30 to 150 HU, in squares of 1, 2 or 4 pixels."""
    rows, columns = np.indices(site.middle.shape) + site.rng.integers(8, size=(2, 1, 1))
    square = site.rng.choice([1, 1, 2, 4])
    signs = (rows // square + columns // square) % 2 * 2 - 1
    return site.hu + 30 * 5**size * signs * site.blob(site.middle > -300, site.rng.uniform(60, 400))


def shading(site: Site, size: float) -> np.ndarray:
    """A raw CBCT's cupping, of 80 to 400 HU, and its noise."""
    depth = ndimage.uniform_filter(np.float32(site.middle > -500), max(site.middle.shape) // 2 + 1)
    loss = 0.08 * 5**size * depth / max(depth.max(), 1e-6)
    noise = site.rng.normal(0, site.rng.uniform(5, 40), site.hu.shape)
    return (site.hu - AIR_HU) * (1 - loss) + AIR_HU + noise


FAILURES: dict[str, Callable[[Site, float], np.ndarray]] = {
    "bone turned to soft tissue": lost_bone,
    "an invented air pocket": air_pocket,
    "a shift in HU": shift,
    "a slice unlike its neighbours": odd_slice,
    "a checkerboard": checkerboard,
    "a raw CBCT's shading": shading,
}
KINDS = list(FAILURES)


def plant(kind: str, site: Site, size: float) -> np.ndarray:
    """The site's slices with the failure in each. A slice with no room for it stays as it was."""
    hu = np.where(site.mask, np.maximum(FAILURES[kind](site, size), AIR_HU), site.hu)
    area_mm2 = (np.abs(hu - site.hu) > LEAST_CHANGE_HU).sum((1, 2)) * site.pixel_mm**2
    return np.where(area_mm2[:, None, None] >= LEAST_CHANGE_MM2, hu, site.hu).astype(np.float32)
