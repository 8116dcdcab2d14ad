"""Where training levels off, which checkpoint is best, and which patient made it jump."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import ndimage

from sct.config import HIGHER_IS_BETTER
from sct.errors import InputError
from sct.metrics import Scores, flatten

PLATEAU_TOLERANCE = 0.1
JUMP_FACTOR, JUMP_FLOOR_HU, JUMP_HISTORY = 4.0, 25.0, 10


def plateau(losses: Sequence[float]) -> int:
    """The first checkpoint, from 1, whose smoothed loss has come down to the final level.

    That level is the median of the last third, with 10% or the noise there added (section 14.3).
    """
    smooth = ndimage.median_filter(losses, 5, mode="nearest")
    tail = np.asarray(losses[-max(1, len(losses) // 3) :])
    level = np.median(tail) + max(PLATEAU_TOLERANCE * np.median(tail), tail.std())
    return int(np.argmax(smooth <= max(level, smooth.min()))) + 1


def best(scores: Mapping[int, Scores], metric: str) -> int:
    values = {n: value for n, s in scores.items() if (value := flatten(s)[metric]) is not None}
    if not values:
        raise InputError(f"no validation patient has a value for {metric}; choose another metric")
    return (max if metric in HIGHER_IS_BETTER else min)(values, key=values.__getitem__)


def jumped(distances_hu: Sequence[float]) -> bool:
    """Whether the last distance rose far more than those before it moved (section 11)."""
    if len(distances_hu) < 4:
        return False
    *earlier, rise = np.diff(distances_hu[-JUMP_HISTORY:])
    return bool(rise > max(JUMP_FLOOR_HU, JUMP_FACTOR * np.median(np.abs(earlier))))
