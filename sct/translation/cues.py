"""What the U-Net reads of one slice: its neighbours, and cues to the whole slice and scan.

Scatter depends on the whole body. The cues carry that to each pixel, so that the network can
learn from patches and still stay small.
"""

import functools
from dataclasses import dataclass, replace

import numpy as np

from sct.models.unet import SLICES
from sct.volume import AIR_HU

# Neighbours are taken about this far apart, so that thin slices look like thick ones.
NEIGHBOUR_MM = 2.5
NEAR_MM, FAR_MM = 15.0, 50.0
# Of a scan's soft-tissue level: lung and gas lie below, and bone above.
TISSUE = (0.5, 1.25)
PLANES = {"axial": (0, 1, 2), "coronal": (1, 0, 2), "sagittal": (2, 0, 1)}


@dataclass(frozen=True)
class Stack:
    """(slices, rows, columns) arrays."""

    hu: np.ndarray  # air outside the mask
    mask: np.ndarray
    spacing_mm: np.ndarray
    level_hu: float  # of soft tissue

    def across(self, plane: str) -> "Stack":
        order = PLANES[plane]
        hu, mask = self.hu.transpose(order), self.mask.transpose(order)
        return Stack(hu, mask, self.spacing_mm[list(order)], self.level_hu)

    def around(self, index: int) -> "Stack":
        """A slice in the middle of its neighbours. At an end, the last one with a body repeats."""
        step, chosen = max(1, round(NEIGHBOUR_MM / self.spacing_mm[0])), [index]
        for _ in range(SLICES // 2):
            chosen = [self._next(chosen[0], -step), *chosen, self._next(chosen[-1], step)]
        return replace(self, hu=self.hu[chosen], mask=self.mask[chosen])

    def _next(self, index: int, step: int) -> int:
        there = 0 <= index + step < len(self.mask) and self.mask[index + step].any()
        return index + step * there


def with_cues(around: Stack) -> np.ndarray:
    """(CHANNELS, rows, columns) for the middle slice, as `UNet` takes them."""
    slices = (around.hu - np.float32(AIR_HU)) / np.float32(around.level_hu - AIR_HU)
    image, mask = slices[SLICES // 2], around.mask[SLICES // 2]
    tissue = mask & (image > TISSUE[0])
    fields = np.stack([mask, tissue, tissue * np.minimum(image, TISSUE[1])], dtype=np.float32)
    body, weight, total = np.stack(
        [smooth(fields, sigma_mm / around.spacing_mm[1:]) for sigma_mm in (NEAR_MM, FAR_MM)], 1
    )
    shading, level = (total + 0.01) / (weight + 0.01), around.level_hu / -AIR_HU
    return np.stack([*slices, mask, *body, *shading, np.full_like(image, level)], dtype=np.float32)


def smooth(images: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    """A wide Gaussian blur over the last two axes, with zeros beyond them. `sigma` is in pixels."""
    rows, columns = map(_half_blur, images.shape[-2:], map(float, sigma))
    return rows.T @ (rows @ images @ columns.T) @ columns


@functools.lru_cache(256)
def _half_blur(size: int, sigma: float) -> np.ndarray:
    """A, where A.T @ A is the blur. It samples sparsely, which makes both products cheap."""
    half = max(sigma, 1) / np.sqrt(2)
    reach = int(size / 2 / half) + 4
    distance = (np.arange(size) - (size - 1) / 2) / half - np.arange(-reach, reach + 1)[:, None]
    # Subnormal numbers would slow the products down.
    weights = np.exp(-np.minimum(distance**2, 40) / 2) / np.sqrt(2 * np.pi * half)
    return weights.astype(np.float32)
