"""Signs of failure that need no network. Each is a score per slice, which rises with the fault."""

import numpy as np
from scipy import ndimage

from sct.qc.stacks import Stack

SOFT_HU, BONE_HU, TISSUE_HU = (-300.0, 300.0), 300.0, -500.0
PERCENTILES = (10, 30, 50, 70, 90)
# In a description: the percentiles of soft tissue, then the anatomy.
LEVELS = slice(0, len(PERCENTILES))
LONGEST_PERIOD_PIXELS = 12
MIN_BONE_MM2 = 100.0


def jumps(stack: Stack) -> np.ndarray:
    """How far a slice lies from its nearer neighbour, over how far those two lie apart.

    The neighbours two slices away count too, since two odd slices would vouch for each other.
    """

    def apart(stride: int) -> np.ndarray:
        pairs = zip(stack.kept, stack.kept[stride:], strict=False)
        gaps = (np.abs(stack.hu[i] - stack.hu[j])[stack.mask[i] | stack.mask[j]] for i, j in pairs)
        # The offset keeps noise from counting where slices are all but equal.
        return np.array([gap.mean() + 10 for gap in gaps])

    scores = np.zeros(len(stack.kept))
    if len(scores) >= 4:
        one, two, four = map(apart, (1, 2, 4))
        # An end has one neighbour, and anatomy changes fast there.
        scores[[0, -1]] = one[[0, -1]] / one[[1, -2]] / 3
        scores[1:-1] = np.minimum(one[:-1], one[1:]) / two
        scores[2:-2] = np.maximum(scores[2:-2], np.minimum(two[:-2], two[2:]) / four)
    return scores


def patterns(stack: Stack) -> np.ndarray:
    """The amplitude in HU of the strongest fine wave in soft tissue, above its surroundings."""
    from scipy import fft

    # Even sizes, so that the finest checkerboard falls on one frequency.
    size = [2 * fft.next_fast_len(-(-n // 2), real=True) for n in stack.hu.shape[1:]]
    fine = np.hypot(fft.fftfreq(size[0])[:, None], fft.rfftfreq(size[1]))
    fine = fine > 1 / LONGEST_PERIOD_PIXELS

    def strongest(hu: np.ndarray) -> float:
        soft = _soft(hu)
        spectrum = np.abs(fft.rfft2(np.where(soft, hu, 0).astype(np.float32), size))
        around = ndimage.uniform_filter(spectrum, 11, mode=("wrap", "mirror"))
        # The offset keeps a sliver's few pixels from looking like a wave.
        return float((spectrum - 3 * around)[fine].max(initial=0) / (soft.sum() + 200))

    return np.array([strongest(stack.hu[index]) for index in stack.kept])


def score_bone_hu(stack: Stack) -> np.ndarray:
    """Return each slice's 90th percentile of bone in HU, or 0 where it has too little bone."""
    min_count = MIN_BONE_MM2 / stack.spacing_mm[1:].prod()
    bones = (hu[hu > BONE_HU] for hu in (stack.hu[index] for index in stack.kept))
    return np.array([np.percentile(x, 90) if len(x) > max(min_count, 4) else 0.0 for x in bones])


def describe(stack: Stack) -> np.ndarray:
    """A row of numbers per slice, scaled so that a difference of 1 is small in each."""

    def row(hu: np.ndarray) -> list[float]:
        soft, tissue = _soft(hu), hu > TISSUE_HU
        levels = np.percentile(hu[soft], PERCENTILES) if soft.any() else np.full(5, SOFT_HU[0])
        count = max(1, int(tissue.sum()))
        shares = np.sqrt([(hu > level).sum() / count for level in (BONE_HU, 2.5 * BONE_HU)])
        sides = np.log([1 + tissue.any(1).sum(), 1 + tissue.any(0).sum()] * stack.spacing_mm[1:])
        inner = ndimage.minimum_filter(soft, 3)
        grain = np.minimum(np.abs(ndimage.laplace(hu.astype(np.float32))), 200)[inner]
        return [
            *levels / 20,
            *shares / 0.07,
            *sides / 0.15,
            np.log(grain.sum() / max(1, grain.size) + 5) / 0.15,
        ]

    return np.array([row(stack.hu[n]) for n in stack.kept], np.float32)


def novelty(rows: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The distance from each description to the nearest of the `known` ones."""
    from scipy import spatial

    return np.asarray(spatial.KDTree(known).query(rows)[0])


def _soft(hu: np.ndarray) -> np.ndarray:
    return (hu > SOFT_HU[0]) & (hu < SOFT_HU[1])
