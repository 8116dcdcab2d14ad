"""Instance normalisation, with a gradient that reads the image only twice."""

import jax
import jax.numpy as jnp
from jax import Array, lax

EPSILON = 1e-5


@jax.custom_vjp
def normalise(x: Array, scale: Array, bias: Array) -> Array:
    """Gives each image and channel of (N, H, W, C) mean `bias` and deviation `scale`."""
    return _forward(x, scale, bias)[0]


def _mean(x: Array) -> Array:
    return x.mean((1, 2), jnp.float32, keepdims=True)


def _forward(x: Array, scale: Array, bias: Array) -> tuple[Array, tuple[Array, ...]]:
    # Two passes: E[x²] - E[x]² would turn the rounding error of an all-air slice into noise.
    mean = _mean(x)
    gain = lax.rsqrt(_mean(jnp.square(x - mean)) + EPSILON)
    return ((x - mean) * (gain * scale) + bias).astype(x.dtype), (x, mean, gain, scale)


def _backward(saved: tuple[Array, ...], dy: Array) -> tuple[Array, Array, Array]:
    x, mean, gain, scale = saved
    unit = (x - mean) * gain
    along_bias, along_scale = _mean(dy), _mean(dy * unit)
    dx = ((dy - along_bias - unit * along_scale) * (gain * scale)).astype(x.dtype)
    pixels = x.shape[1] * x.shape[2]
    return dx, pixels * along_scale.sum((0, 1, 2)), pixels * along_bias.sum((0, 1, 2))


normalise.defvjp(_forward, _backward)
