"""A frozen estimator as a loss, which the quality-control paper proposes for unpaired data."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from sct.errors import InputError
from sct.models.error_map import MULTIPLE
from sct.qc.estimator import Estimator
from sct.qc.voxel_map import VoxelMap
from sct.volume import AIR_HU


def critic(estimator: Estimator) -> Callable[[Array, Array], Array]:
    """From one slice's HU and mask, each (H, W), to its predicted MAE in HU."""
    if not isinstance(method := estimator.method, VoxelMap):
        raise InputError("is a cascade, whose choice of class has no gradient; train qc_map")

    def predicted_mae(hu: Array, mask: Array) -> Array:
        pads = [(0, -size % MULTIPLE) for size in hu.shape]
        mask = jnp.pad(mask, pads)
        hu = jnp.where(mask, jnp.pad(hu, pads), AIR_HU)
        # A GAN sees one slice, which therefore stands in for its neighbours.
        image = jnp.stack([hu, hu, hu, mask], -1)[None]
        errors = jax.vmap(lambda own: method.network.apply({"params": own}, image)[0])
        return jnp.mean(errors(estimator.params), 0).sum() / jnp.maximum(mask.sum(), 1)

    return predicted_mae
