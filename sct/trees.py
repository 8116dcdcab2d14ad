"""The nested arrays that training and inference share."""

from typing import Any

import jax
import numpy as np

Params = Any
Losses = dict[str, jax.Array]


def member(stacked: Params, index: int) -> Params:
    return jax.tree.map(lambda x: np.asarray(x)[index], stacked)
