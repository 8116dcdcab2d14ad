"""A small U-Net that reads an sCT slice and predicts where it is wrong."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from sct.models.layers import RELU_INIT, Conv, repeat, scaled

FILTERS, PATCH = (24, 40, 64), 4
MULTIPLE = PATCH * 2 ** (len(FILTERS) - 1)


class ErrorMap(nn.Module):
    """Reads (N, H, W, 4): the HU of the slice below, the slice and the one above, and the mask.

    Returns each pixel's absolute error in HU, (N, H, W), and the logit of each kind of failure,
    (N, H / 4, W / 4, kinds). The U-Net works on patches, and weighs cues that keep the detail.
    It has no norm layer, since that would hide a shift in HU.
    """

    kinds: int
    width: float = 1.0

    @nn.compact
    def __call__(self, x: Array) -> tuple[Array, Array]:
        conv = functools.partial(Conv, use_bias=True, start=RELU_INIT)
        head = functools.partial(Conv, 1, use_bias=True, start=nn.initializers.normal(0.01))
        below, hu, above, mask = jnp.unstack(x, axis=-1)
        flicker = jnp.minimum(jnp.abs(below - hu), jnp.abs(above - hu))
        views = (
            jnp.tanh(hu / 100),
            jnp.tanh(nn.relu(hu - 100) / 500) * 2,
            jnp.tanh(nn.relu(-hu - 200) / 500) * 2,
            *(jnp.tanh((other - hu) / 300) * 2 for other in (below, above)),
            jnp.tanh(flicker / 200) * 2,
            jnp.ones_like(hu),
        )
        x, levels = jnp.stack([view * mask for view in views], axis=-1), []
        for filters, stride in zip(FILTERS, (PATCH, 2, 2), strict=True):
            x = nn.relu(conv(stride, scaled(filters, self.width), stride)(x))
            x = x + nn.relu(conv(3, x.shape[-1])(x)) / 2
            levels.append(x)
        share = pool(mask[..., None], MULTIPLE)
        whole = (x * share).sum((1, 2), keepdims=True) / (share.sum((1, 2), keepdims=True) + 1)
        x = nn.relu(x + head(x.shape[-1])(whole))
        for level in levels[-2::-1]:
            x = level + repeat(conv(1, level.shape[-1])(x), 2) / 2
            x = nn.relu(conv(3, x.shape[-1])(x / 2))
        # Each cue is scaled to about its share of a usual error.
        cues = (jnp.full_like(hu, 15), flicker / 3, _contrast(hu) / 10, 300 * _contrast(mask))
        failures = head(self.kinds)(x) - 3
        gains = jnp.exp(5 * jnp.tanh(head(len(cues) + 1)(x) / 5))
        error: Any = sum(
            cue * repeat(gains[..., n, None], PATCH)[..., 0] for n, cue in enumerate(cues)
        )
        # A failure adds error only where it is likelier than not, so a doubt inflates nothing.
        likely = nn.relu(jnp.tanh(jax.lax.stop_gradient(failures).max(-1, keepdims=True) / 2))
        error += 200 * repeat(likely * gains[..., -1:], PATCH)[..., 0]
        return error * mask, failures


def _contrast(x: Array) -> Array:
    """The largest difference from the four neighbouring pixels."""
    steps = (jnp.abs(jnp.roll(x, by, axis) - x) for axis in (1, 2) for by in (1, -1))
    return functools.reduce(jnp.maximum, steps)


def pool(x: Array, size: int) -> Array:
    count, height, width, channels = x.shape
    return x.reshape(count, height // size, size, width // size, size, channels).mean((2, 4))
