"""Layers that the networks share."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from sct import ops

WEIGHT_INIT = nn.initializers.normal(0.02)
# For networks with no norm layers: it keeps the signal's size from one ReLU to the next.
RELU_INIT = nn.initializers.variance_scaling(2.0, "fan_in", "normal")


def scaled(filters: int, width: float) -> int:
    return max(1, round(filters * width))


def leaky_relu(x: Array) -> Array:
    return nn.leaky_relu(x, 0.2)


def dropout(x: Array, rate: float, keys: Array | None, layer: int) -> Array:
    """`keys` has one for each image, so that it is the same in any batch. With none, no dropout."""
    if keys is None or not rate:
        return x

    def kept(key: Array) -> Array:
        return jax.random.bernoulli(jax.random.fold_in(key, layer), 1 - rate, x.shape[1:])

    return jnp.where(jax.vmap(kept)(keys), x / (1 - rate), 0)


def reflect(x: Array, width: int) -> Array:
    return jnp.pad(x, [(0, 0), (width, width), (width, width), (0, 0)], "reflect")


def max_pool(x: Array) -> Array:
    """2×2, as a reduction, whose gradient needs no scatter."""
    count, height, width, channels = x.shape
    return x.reshape(count, height // 2, 2, width // 2, 2, channels).max((2, 4))


def repeat(x: Array, times: int) -> Array:
    count, height, width, channels = x.shape
    x = lax.broadcast_in_dim(x, (count, height, times, width, times, channels), (0, 1, 3, 5))
    return x.reshape(count, times * height, times * width, channels)


class Conv(nn.Module):
    """A convolution. It has no bias by default, since a norm after it would remove that."""

    size: int
    filters: int
    stride: int = 1
    padding: str | int = "SAME"
    use_bias: bool = False
    start: nn.initializers.Initializer = WEIGHT_INIT

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (self.size, self.size, x.shape[-1], self.filters)
        y = ops.conv(x, self.param("kernel", self.start, shape), self.stride, self.padding)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.filters,))
        return y


class UpConv(nn.Module):
    """A transposed convolution that doubles height and width."""

    size: int
    filters: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (self.size, self.size, x.shape[-1], self.filters)
        return ops.conv_transpose(x, self.param("kernel", WEIGHT_INIT, shape))


class Norm(nn.Module):
    """Instance norm. At the papers' batch of 1 that is batch norm too."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        channels = x.shape[-1]
        scale = self.param("scale", nn.initializers.ones, (channels,))
        bias = self.param("bias", nn.initializers.zeros, (channels,))
        return ops.normalise(x, scale, bias)
