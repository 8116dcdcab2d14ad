"""2D convolutions on (N, H, W, C) images with square (k, k, C, F) kernels.

Accelerators use `jax.lax`. On a CPU, where XLA's convolutions and their gradients are slow, each
becomes a stride-1 convolution and then matrix products. All paths take the same kernels.
A convolution works in the precision of its kernel.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from sct import backend
from sct.ops import direct, winograd

LAYOUT = ("NHWC", "HWIO", "NHWC")
# Layers with fewer channels or filters than this read or write the image itself.
THIN = 16

Padding = str | int


def conv(x: Array, kernel: Array, stride: int = 1, padding: Padding = "SAME") -> Array:
    """Equals `lax.conv_general_dilated`. `padding` is "SAME", "VALID" or a width of zeros."""
    if isinstance(padding, str):
        pads = lax.padtype_to_pads(x.shape[1:3], kernel.shape[:2], (stride, stride), padding)
    else:
        pads = [(padding, padding)] * 2
    x = x.astype(kernel.dtype)
    if not _on_cpu():
        return lax.conv_general_dilated(x, kernel, (stride, stride), pads, dimension_numbers=LAYOUT)
    return _cpu_conv(x, kernel, stride, tuple(pads))


def conv_transpose(x: Array, kernel: Array) -> Array:
    """Doubles height and width. Equals `lax.conv_transpose` with stride 2 and "SAME" padding."""
    x = x.astype(kernel.dtype)
    if not _on_cpu():
        return lax.conv_transpose(x, kernel, (2, 2), "SAME", dimension_numbers=LAYOUT)
    # Of the zeros that lax puts between pixels, each of the four output phases meets the same
    # ones every time. So a phase is a small convolution with every other tap.
    batch, height, width, channels = x.shape
    k, filters = len(kernel), kernel.shape[-1]
    taps, odd = -(-k // 2), k % 2
    kernel = jnp.pad(kernel, [(odd, 0), (odd, 0), (0, 0), (0, 0)])
    phases = kernel.reshape(taps, 2, taps, 2, channels, filters)[:, ::-1, :, ::-1]
    phases = phases.transpose(0, 2, 4, 1, 3, 5).reshape(taps, taps, channels, -1)
    lead = min(k - 1, -(-k // 2)) + odd  # zeros in front of the first pixel, as lax counts them
    before, skip = lead // 2, 1 - lead % 2
    pads = (before, taps - 1 - before + skip)
    y = _cpu_conv(x, phases, 1, (pads, pads))
    y = y.reshape(*y.shape[:3], 2, 2, filters).transpose(0, 1, 3, 2, 4, 5)
    y = y.reshape(batch, 2 * (height + skip), 2 * (width + skip), filters)
    return y[:, skip : skip + 2 * height, skip : skip + 2 * width]


def compose(first: Array, second: Array) -> Array:
    """The kernel of a stride-1 convolution with `first` followed by one with `second`."""
    k = len(second)
    products = jnp.einsum("ijcm,abmf->abijcf", first, second)
    shifted = [
        jnp.pad(products[a, b], [(a, k - 1 - a), (b, k - 1 - b), (0, 0), (0, 0)])
        for a in range(k)
        for b in range(k)
    ]
    return sum(shifted[1:], shifted[0])


def in_precision(params: Any, precision: str) -> Any:
    """With the kernels of all but thin layers as `float32` or `bfloat16`.

    An image itself never becomes bfloat16, whose steps are up to 8 HU.
    """
    return jax.tree.map(
        lambda x: x.astype(precision) if x.ndim == 4 and min(x.shape[2:]) >= THIN else x, params
    )


def _on_cpu() -> bool:
    return backend.on_cpu()


@functools.partial(jax.jit, static_argnums=(2, 3))  # traces a repeated layer only once
def _cpu_conv(x: Array, kernel: Array, stride: int, pads: tuple[tuple[int, int], ...]) -> Array:
    if x.dtype != jnp.float32:  # Winograd's transforms would magnify its rounding
        wide = x.astype(jnp.float32), kernel.astype(jnp.float32)
        return _cpu_conv(*wide, stride, pads).astype(x.dtype)
    height, width = (
        (n + sum(pad) - len(kernel)) // stride + 1
        for n, pad in zip(x.shape[1:3], pads, strict=True)
    )
    k, filters = -(-len(kernel) // stride), kernel.shape[-1]
    kernel = _fold(kernel.reshape(1, *kernel.shape[:2], -1), (0, 0), (k, k), stride)
    kernel = kernel.reshape(k, k, -1, filters)
    before = pads[0][0], pads[1][0]
    tile = _cheapest_tile(len(x), height, width, kernel.shape)
    if tile > 1 and stride == 1:
        return winograd.correlate(x, kernel, tile, pads)
    x = _fold(x, before, (height + k - 1, width + k - 1), stride)
    if tile > 1:
        return winograd.correlate(x, kernel, tile, ((0, 0), (0, 0)))
    return direct.correlate(x, kernel)


def _fold(x: Array, before: tuple[int, int], size: tuple[int, int], block: int) -> Array:
    """Pads or cuts to `size` blocks of pixels, and moves each block's pixels into the channels."""
    pads = [(b, s * block - b - n, 0) for b, s, n in zip(before, size, x.shape[1:3], strict=True)]
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *pads, (0, 0, 0)])
    x = x.reshape(len(x), size[0], block, size[1], block, -1)
    return x.swapaxes(2, 3).reshape(len(x), *size, -1)


def _cheapest_tile(batch: int, height: int, width: int, kernel: tuple[int, ...]) -> int:
    """The Winograd tile with the lowest estimated cost, or 1 for a direct product.

    The choice rests on shapes, never on timing, so that a run repeats bit for bit.
    """
    k, _, channels, filters = kernel
    # What moving one image value or one weight costs, in multiply-adds.
    value_cost, weight_cost = 40, 40

    def cost(tile: int) -> int:
        tiles = batch * -(-height // tile) * -(-width // tile)
        moved = channels + filters if tile > 1 else min(channels, filters)
        products = (tiles + weight_cost) * channels * filters
        return (tile + k - 1) ** 2 * (products + value_cost * tiles * moved)

    largest = winograd.MAX_WINDOW - k + 1 if k > 1 else 1
    return min(range(1, max(1, largest) + 1), key=cost)
