"""The HU window of the networks."""

import numpy as np

from sct.volume import AIR_HU

# Fixed, because a window taken per image would lose the HU scale.
WINDOW_HU = (-1024.0, 3071.0)


def to_unit(hu: np.ndarray) -> np.ndarray:
    """Maps the window to [-1, 1]."""
    low, high = WINDOW_HU
    return (np.clip(hu, low, high, dtype=np.float32) - low) * (2 / (high - low)) - 1


def to_hu(unit: np.ndarray) -> np.ndarray:
    low, high = WINDOW_HU
    return (unit + 1) * ((high - low) / 2) + low


def floor_at_air(hu: np.ndarray) -> np.ndarray:
    """Scanners fill the space outside their field of view with values such as -3024."""
    return np.maximum(hu, AIR_HU, dtype=np.float32)
