"""Fresh training pairs from CTs alone."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import ndimage

from sct.data.cache import cached
from sct.data.cases import Case
from sct.data.simulation import SLAB, draw_acquisition, reconstruct, with_grey_scale
from sct.imaging.intensity import estimate_soft_tissue_hu
from sct.models.unet import SLICES
from sct.preprocessing.geometry import bounding_box
from sct.translation.cues import NEIGHBOUR_MM, Stack
from sct.translation.patches import Pair, arrays
from sct.volume import AIR_HU

# Users' masks may hold this much air around the body, where a CBCT has haze.
WIDEST_MARGIN_MM = 16.0
GAS_MM = (5.0, 30.0)
# How far a few slices' soft tissue lies from the whole scan's, as a share of its attenuation.
LEVEL_DEVIATION = 0.04


def simulated_slab(case: Case, spacing_mm: float, cache: Path, seed: tuple[int, ...]) -> Pair:
    """A few slices of a varied copy of the CT, through a scanner that `seed` draws."""

    def make() -> dict[str, np.ndarray]:
        whole, rng = Pair.read(case, spacing_mm, cache.parent).stack, np.random.default_rng(seed)
        step, pixel_mm = max(1, round(NEIGHBOUR_MM / whole.spacing_mm[0])), whole.spacing_mm[1]
        filled = np.flatnonzero(whole.mask.any((1, 2)))[::step]
        first = np.clip(rng.integers(len(filled)) - SLAB // 2, 0, max(0, len(filled) - SLAB))
        chosen = filled[first : first + SLAB]
        margin = int(rng.uniform(0, WIDEST_MARGIN_MM) / pixel_mm * (rng.random() < 0.5))
        box, pads = bounding_box(whole.mask[chosen]), [(0, 0), (margin, margin), (margin, margin)]
        mask = np.pad(whole.mask[chosen][box], pads)
        ct = np.pad(whole.hu[chosen][box], pads, constant_values=AIR_HU).astype(np.float32)
        spacing = whole.spacing_mm * [step, 1, 1]
        ct, gas = _varied(ct, spacing, rng)
        acquisition = draw_acquisition(mask, pixel_mm, rng)
        mask = ndimage.maximum_filter(mask, [1, 2 * margin + 1, 2 * margin + 1])
        if (seen := mask & acquisition.field(mask.shape[1:])).any():
            mask = seen
        return arrays(np.where(mask, reconstruct(ct, acquisition, gas), AIR_HU), ct, mask, spacing)

    return Pair.of(cached(cache, seed, make))


def with_other_grey_scale(around: Stack, rng: np.random.Generator) -> Stack:
    hu = np.where(around.mask, with_grey_scale(around.hu, around.level_hu, rng), AIR_HU)
    level = (estimate_soft_tissue_hu(hu[SLICES // 2]) - AIR_HU) * np.exp(
        rng.normal(0, LEVEL_DEVIATION)
    )
    return replace(around, hu=hu, level_hu=level + AIR_HU)


def _varied(
    ct: np.ndarray, spacing_mm: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Other bone densities and added gas, so that a few CTs teach more than their own anatomy."""
    ct = ct + np.maximum(ct - 100, 0) * np.float32(rng.uniform(-0.2, 0.25))
    soft = np.abs(ct) < 130
    deep = np.argwhere(ndimage.minimum_filter(ct > -300, [1, 9, 9], mode="constant") & soft)
    gas = np.zeros_like(ct)
    for _ in range(rng.integers(6) * bool(len(deep))):
        radii = np.exp(rng.uniform(*np.log(GAS_MM)) + rng.normal(0, 0.25, 3)) / spacing_mm
        axes = zip(np.indices(ct.shape, sparse=True), rng.choice(deep), radii, strict=True)
        distance = np.sqrt(sum(((x - middle) / radius) ** 2 for x, middle, radius in axes))
        gas = np.maximum(gas, np.clip((1 - distance) * radii[1] / 1.5 + 0.5, 0, 1) * soft)
    return (ct + gas * (AIR_HU - ct)).astype(np.float32), gas.astype(np.float32)
