"""Simulated CBCTs of a CT: a random scanner, and then a random grey scale."""

from dataclasses import dataclass

import jax
import numpy as np

from sct import backend
from sct.data.scanner import Scanner, scan
from sct.volume import AIR_HU

WATER_PER_MM, SOURCE_MM = 0.02, 1000.0
# Eight slices fill a vector register, and are twice as fast per slice as twelve.
SLAB, SIDE_STEP = 8, 32
CUT_SHARE, CALIBRATED_SHARE = 0.45, 0.2


@dataclass(frozen=True)
class Acquisition:
    scanner: Scanner
    bone: float  # a factor on what bone attenuates beyond water, since the voltage differs
    gas_motion: float
    seed: int

    def field(self, shape: tuple[int, ...]) -> np.ndarray:
        """The pixels of a slice that every view sees."""
        rows, columns = (
            np.arange(n) - (n - 1) / 2 - at for n, at in zip(shape, self.scanner.axis, strict=True)
        )
        return np.asarray(np.hypot(rows[:, None], columns) < 0.98 * self.scanner.field)


def draw_acquisition(body: np.ndarray, pixel_mm: float, rng: np.random.Generator) -> Acquisition:
    """For a (slice, row, column) mask that is cut to the body."""

    def between(low: float, high: float) -> float:
        return float(np.exp(rng.uniform(np.log(low), np.log(high))))

    size, water = max(body.shape[1:]), WATER_PER_MM * pixel_mm
    views = 2 * int(np.clip(size * between(0.4, 1.2), 20, 200) / 2) + 1
    # The dose follows the patient's size, as protocols do.
    path = water * np.sqrt(body.sum((1, 2)).max())
    deviation = between(0.004, 0.04) * water * np.sqrt(views) * 2
    cut = rng.random() < CUT_SHARE
    scanner = Scanner(
        water=water,
        distance=max(SOURCE_MM / pixel_mm, 2.0 * size),
        views=views,
        axis=tuple((rng.uniform(-0.1, 0.1, 2) * size).tolist()),
        field=size * rng.uniform(0.3, 0.5) if cut else 1e6,
        taper=size * between(0.02, 0.5),
        hardening=rng.uniform(0, 0.25),
        scatter=between(0.01, 0.4),
        scatter_reach=between(30, 120) / pixel_mm,
        photons=float(np.exp(path) / deviation**2),
        rings=between(0.002, 0.03) * water,
        blur=rng.uniform(0, 1) ** 2,
    )
    return Acquisition(scanner, between(0.8, 1.25), rng.uniform(0, 0.3), int(rng.integers(2**31)))


def reconstruct(
    ct: np.ndarray, acquisition: Acquisition, gas: np.ndarray | None = None
) -> np.ndarray:
    """From HU to HU, (slice, row, column). `gas` marks pockets that move during the scan."""
    backend.configure()
    water = 1 - np.maximum(ct, AIR_HU, dtype=np.float32) / AIR_HU
    water += np.maximum(water - 1.1, 0) * np.float32(acquisition.bone - 1)
    moving = np.zeros_like(water) if gas is None else gas * np.float32(acquisition.gas_motion)
    # A few sizes of square slabs spare compiling.
    side = -(-(max(ct.shape[1:]) + 2) // SIDE_STEP) * SIDE_STEP
    spare = side - np.array(ct.shape[1:])
    pads = [(0, -len(ct) % SLAB), *((n // 2, n - n // 2) for n in spare)]
    scanner = acquisition.scanner._replace(
        axis=tuple((acquisition.scanner.axis - spare % 2 / 2).tolist())
    )
    slabs = []
    for start in range(0, len(ct), SLAB):
        slab = (np.pad(x[start:][:SLAB], pads)[:SLAB].transpose(1, 2, 0) for x in (water, moving))
        with backend.products("highest"):
            result = scan(*slab, scanner, jax.random.PRNGKey(acquisition.seed + start))
        slabs.append(np.asarray(result)[pads[1][0] :, pads[2][0] :][: ct.shape[1], : ct.shape[2]])
    water = np.concatenate(slabs, -1).transpose(2, 0, 1)[: len(ct)]
    return np.where(acquisition.field(ct.shape[1:]), (1 - water) * AIR_HU, AIR_HU)


def with_grey_scale(hu: np.ndarray, level_hu: float, rng: np.random.Generator) -> np.ndarray:
    """Moves soft tissue from `level_hu` to anywhere that scanners put it, and adds shading."""
    calibrated = rng.random() < CALIBRATED_SHARE
    tissue_hu = rng.normal(-20, 40) if calibrated else rng.uniform(-500, 150)
    air_hu = AIR_HU + (tissue_hu - AIR_HU) * rng.uniform(-0.1, 0.1 if calibrated else 0.3)
    shading = _shading(hu.max(0) > AIR_HU, rng) * rng.uniform(0, 0.2 if calibrated else 1)
    relative = (hu - AIR_HU) / (level_hu - AIR_HU) * np.exp(shading)
    relative += np.maximum(relative - 1.15, 0) * rng.uniform(-0.25, 0.1)
    return np.maximum(air_hu + (tissue_hu - air_hu) * relative, AIR_HU).astype(np.float32)


def _shading(body: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The logarithm of a gain on each pixel."""
    spans = (np.flatnonzero(body.any(axis)) if body.any() else [0] for axis in (1, 0))
    y, x = np.meshgrid(
        *(
            (2 * np.arange(size) - span[0] - span[-1]) / (span[-1] - span[0] + 1)
            for size, span in zip(body.shape, spans, strict=True)
        ),
        indexing="ij",
        sparse=True,
    )
    # A bow-tie filter leaves bands about the axis, and lag and scatter leave slopes and patches.
    radius = np.hypot(y - rng.normal(0, 0.1), x * rng.uniform(0.9, 1.2) - rng.normal(0, 0.1))
    waves = [radius * rng.uniform(1, 9), *(a * y + b * x for a, b in rng.normal(0, 2, (3, 2)))]
    inner = sum(rng.normal(0, 0.13) * np.cos(w + rng.uniform(0, 7)) for w in waves)
    # A poor guess at what lies beyond the detector darkens the rim here and brightens it there.
    angle, rim = np.arctan2(y, x), np.minimum(radius, 1.05) ** np.exp(rng.uniform(0.7, 2.7))
    around = sum(rng.normal(0, 0.7) * np.cos(n * angle + rng.uniform(0, 7)) for n in (0, 1, 2))
    return np.asarray(inner + rim * np.clip(around, -1.5, 1.2) * (rng.random() < 0.7), np.float32)
