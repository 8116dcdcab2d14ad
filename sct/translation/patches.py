"""The U-Net's training examples: augmented patches of a slice with its cues and its CT."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy import sparse

from sct.data.cache import cached
from sct.data.cases import Case
from sct.errors import InputError
from sct.imaging.intensity import estimate_soft_tissue_hu
from sct.models.unet import SLICES
from sct.preprocessing.geometry import covered
from sct.preprocessing.intensity import WINDOW_HU
from sct.translation.cues import PLANES, Stack, with_cues
from sct.volume import AIR_HU

MOST_DEGREES, MOST_ZOOM, MOST_GAIN = 20.0, 0.15, 0.12
# The deviation of each of a warp's smooth bends, in pixels.
BEND = 0.7
# How far a patch may reach beyond the body's box, so that the body meets every phase of a stride.
JITTER = 4


@dataclass(frozen=True)
class Pair:
    stack: Stack
    ct: np.ndarray

    @classmethod
    def read(cls, case: Case, spacing_mm: float, cache: Path) -> "Pair":
        def make() -> dict[str, np.ndarray]:
            body, ct = case.body("source"), case.read("ct")
            # Where the CT ends, the truth is unknown rather than air.
            known = body.mask & covered(ct, body.image)
            image, mask = body.at(spacing_mm), body.resampled(known, spacing_mm) >= 0.5
            if not mask.any():
                raise InputError(f"{case.ct}: covers none of {case.source}; are they registered?")
            hu = np.where(mask, image.data, AIR_HU)
            return arrays(hu, body.like(ct).at(spacing_mm).data, mask, image.spacing_mm)

        return cls.of(cached(cache, case, make))

    @classmethod
    def of(cls, stored: dict[str, np.ndarray]) -> "Pair":
        level_hu = stored["level_hu"].item()
        return cls(
            Stack(stored["hu"], stored["mask"], stored["spacing_mm"], level_hu), stored["ct"]
        )

    def across(self, plane: str) -> "Pair":
        return Pair(self.stack.across(plane), self.ct.transpose(PLANES[plane]))


def arrays(
    hu: np.ndarray, ct: np.ndarray, mask: np.ndarray, spacing_mm: np.ndarray
) -> dict[str, np.ndarray]:
    """A pair as it is cached."""
    hu, ct = (np.minimum(x, WINDOW_HU[1]).round().astype(np.int16) for x in (hu, ct))
    level_hu = np.array(estimate_soft_tissue_hu(hu))
    return {"hu": hu, "ct": ct, "mask": mask, "spacing_mm": spacing_mm, "level_hu": level_hu}


def draw_slice(pair: Pair, size: int, rng: np.random.Generator) -> tuple[Stack, np.ndarray]:
    """A slice among its neighbours, and its CT. One that fills more patches is likelier."""
    areas = np.zeros(1)
    while not areas.any():
        indices = rng.integers(len(pair.ct), size=4)
        areas = np.array([np.count_nonzero(pair.stack.mask[index]) for index in indices])
    weights = np.where(areas, np.maximum(areas, size**2 / 2), 0)
    index = int(rng.choice(indices, p=weights / weights.sum()))
    return pair.stack.around(index), pair.ct[index]


def with_other_contrast(around: Stack, rng: np.random.Generator) -> Stack:
    """As another MR sequence and coil might show it."""
    rows, columns = (np.linspace(-1, 1, n, dtype=np.float32) for n in around.hu.shape[1:])
    gamma, gain, down, across = rng.normal(0, MOST_GAIN / 2, 4).astype(np.float32)
    signal = (1 - around.hu / np.float32(AIR_HU)) ** np.exp(2 * gamma)
    signal *= np.exp(gain + down * rows[:, None] + across * columns)
    return replace(around, hu=(1 - signal) * AIR_HU)


def patch(
    around: Stack, ct: np.ndarray, size: int, warp: float, rng: np.random.Generator
) -> np.ndarray:
    """(size, size, CHANNELS + 1). `warp` is the chance that it is also turned, zoomed and bent."""
    image = np.concatenate([with_cues(around), [1 - ct / np.float32(AIR_HU)]])
    inside = np.argwhere(around.mask[SLICES // 2])
    # A patch keeps within the body's box, or holds all of it.
    ends = np.sort([inside.min(0), inside.max(0) + 1 - size], axis=0)
    corner = np.clip(rng.choice(inside) - size // 2, *ends) + rng.integers(-JITTER, JITTER + 1, 2)
    image = _warped(image, corner, size, rng) if rng.random() < warp else _cut(image, corner, size)
    image[:SLICES] = image[:SLICES][:: rng.choice([1, -1])]
    return image.transpose(1, 2, 0)[:, :: rng.choice([1, -1])]


def _cut(image: np.ndarray, corner: np.ndarray, size: int) -> np.ndarray:
    result = np.zeros((len(image), size, size), np.float32)
    (top, left), (bottom, right) = np.maximum(corner, 0), np.maximum(corner + size, 0)
    part, (down, across) = image[:, top:bottom, left:right], np.maximum(-corner, 0)
    result[:, down : down + part.shape[1], across : across + part.shape[2]] = part
    return result


def _warped(
    image: np.ndarray, corner: np.ndarray, size: int, rng: np.random.Generator
) -> np.ndarray:
    angle = np.radians(rng.uniform(-MOST_DEGREES, MOST_DEGREES))
    matrix = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    matrix *= np.exp(rng.uniform(-MOST_ZOOM, MOST_ZOOM, 2))
    centred = np.indices((size, size)) - (size - 1) / 2
    waves = np.cos(np.pi * np.arange(4)[:, None] * np.linspace(0, 1, size))
    places = np.tensordot(matrix, centred, 1) + (corner + (size - 1) / 2)[:, None, None]
    result = _cubic(image, places + waves.T @ rng.normal(0, BEND, (2, 4, 4)) @ waves)
    result[SLICES] = result[SLICES] > 0.5
    for channels in result[:SLICES], result[-1]:
        np.maximum(channels, 0, out=channels)
    return result


def _cubic(image: np.ndarray, places: np.ndarray) -> np.ndarray:
    """(C, H, W) at (2, rows, columns) places, with Keys's kernel and zeros beyond the edge.

    Linear interpolation would teach the network on softer edges than it will meet.
    """
    taps = np.floor(places).reshape(2, -1, 1) + np.arange(-1, 3)
    far = np.abs(taps - places.reshape(2, -1, 1)).astype(np.float32)
    weights = np.where(
        far < 1, (1.25 * far - 2.25) * far**2 + 1, -0.75 * (far - 1) * (far - 2) ** 2
    )
    inside = np.clip(taps, 0, np.reshape(image.shape[1:], (2, 1, 1)) - 1).astype(np.int32)
    (down, across), (rows, columns) = weights * (inside == taps), inside
    values = down[:, :, None] * across[:, None]
    pixels = rows[:, :, None] * image.shape[2] + columns[:, None]
    starts = np.arange(0, values.size + 1, 16)
    matrix = sparse.csr_array(
        (values.ravel(), pixels.ravel(), starts), (len(values), image[0].size)
    )
    return np.asarray((matrix @ image.reshape(len(image), -1).T).T.reshape(-1, *places.shape[1:]))
