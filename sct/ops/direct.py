"""A convolution as one matrix product, for thin layers and small images."""

import jax
import jax.numpy as jnp
from jax import Array

from sct.ops.windows import windows


def correlate(x: Array, kernel: Array) -> Array:
    """Unpadded stride-1 convolution of (N, H, W, C) with a square (k, k, C, F) kernel."""
    k, _, channels, filters = kernel.shape
    if k == 1:
        return x @ kernel[0, 0]
    height, width = x.shape[1] - k + 1, x.shape[2] - k + 1
    if 4 * filters * x.shape[1] * x.shape[2] < channels * height * width:
        return _multiply_then_shift(x, kernel)
    patches = windows(windows(x, 2, k, 1, width, to=3), 1, k, 1, height, to=3)
    y = patches.reshape(-1, k * k * channels) @ kernel.reshape(-1, filters)
    return y.reshape(len(x), height, width, filters)


def _planar_patches(x: Array, k: int) -> Array:
    """(C, N, H, W) to (k, k, C, N, H - k + 1, W - k + 1)."""
    x = windows(x, 3, k, 1, x.shape[3] - k + 1)
    return windows(x, 3, k, 1, x.shape[3] - k + 1)


def _multiply_then_shift(x: Array, kernel: Array) -> Array:
    """With few filters, copying outputs k² times is cheaper than copying inputs."""
    k, filters = len(kernel), kernel.shape[-1]
    taps = jnp.einsum("ijcf,nhwc->ijfnhw", kernel[::-1, ::-1], x)
    full = jnp.zeros_like(x, shape=(filters, len(x), x.shape[1] + k - 1, x.shape[2] + k - 1))
    (y,) = jax.linear_transpose(lambda y: _planar_patches(y, k), full)(taps)
    return y[..., k - 1 : 1 - k, k - 1 : 1 - k].transpose(1, 2, 3, 0)
