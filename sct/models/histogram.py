"""A voxel's value as a histogram, whose median is the guess with the least absolute error.

A dark voxel of an MR may be bone or air. A histogram can hold both, so each example teaches more
than the sign of one error.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sct.volume import AIR_HU

# The bins' middles, closest where most voxels lie. Stored models depend on them.
BINS_HU = np.r_[
    -1000, -970, -900:-150:100, -120:121:30, 180:1500:80, 1600:2100:150, 2300, 2650, 3071
]
_BINS = (1 - BINS_HU / AIR_HU).astype(np.float32)  # 0 in air and 1 in water


def cross_entropy(logits: Array, values: Array) -> Array:
    """Each value is shared between the two bins around it."""
    place = jnp.interp(values, _BINS, _indices())
    shares = jax.nn.relu(1 - abs(place[..., None] - _indices()))
    return -(shares * jax.nn.log_softmax(logits)).sum(-1)


def median(shares: Array) -> Array:
    before = shares @ np.triu(np.ones((len(_BINS),) * 2, np.float32), 1)
    place = jnp.clip((0.5 - before) / (shares + 1e-9), 0, 1).sum(-1) - 0.5
    return jnp.interp(place, _indices(), _BINS)


def _indices() -> np.ndarray:
    return np.arange(len(_BINS), dtype=np.float32)
