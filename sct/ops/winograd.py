"""Winograd's minimal filtering, F(m×m, k×k), in strips that fit the cache.

A tile of m×m outputs takes (m + k - 1)² products per channel pair instead of m²k²
(Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016).
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sct.ops.windows import windows

# Rounding error grows quickly with more interpolation points. Infinity is the eighth.
POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
MAX_WINDOW = len(POINTS) + 1
# Small strips stay in the cache, but each must read all the weights, and their gradient writes
# them too. So a strip has a tile for every so many pairs of channel and filter, within limits.
PAIRS_PER_TILE = {"value": 512, "image gradient": 256, "kernel gradient": 64}
FEWEST_TILES, MOST_TILES = 48, 256

Pads = tuple[tuple[int, int], ...]


@functools.cache
def transforms(tile: int, kernel: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Toom-Cook matrices for input, kernel and output: y = out @ ((ker @ w) * (inp @ x))."""
    window = tile + kernel - 1

    def evaluate(terms: int) -> np.ndarray:
        finite = np.vander(POINTS[: window - 1], terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    inp, ker, out = np.linalg.inv(evaluate(window)).T, evaluate(kernel), evaluate(tile).T
    return inp.astype(np.float32), ker.astype(np.float32), out.astype(np.float32)


def correlate(x: Array, kernel: Array, tile: int, pads: Pads) -> Array:
    """Stride-1 convolution of (N, H, W, C) with (k, k, C, F), after padding with zeros."""
    k = len(kernel)
    height, width = (n + sum(pad) - k + 1 for n, pad in zip(x.shape[1:3], pads, strict=True))
    ker = transforms(tile, k)[1]
    # Transformed values are ordered by column, then by row.
    both_axes = np.einsum("ri,cj->crij", ker, ker).reshape(-1, k * k)
    spectrum = _mix(both_axes, kernel.reshape(k * k, *kernel.shape[2:]))
    return _filter(Tiling(len(x), height, width, k, tile, (pads[0][0], pads[1][0])), x, spectrum)


@dataclass(frozen=True)
class Tiling:
    """How an output is cut into tiles, and those into strips: part of an image, or whole ones."""

    batch: int
    height: int
    width: int
    k: int
    tile: int
    before: tuple[int, int]  # the zeros above and to the left of the input
    most: int = FEWEST_TILES  # in a strip

    def sized_for(self, job: str, spectrum: Array) -> "Tiling":
        tiles = spectrum.shape[1] * spectrum.shape[2] // PAIRS_PER_TILE[job]
        return replace(self, most=min(max(tiles, FEWEST_TILES), MOST_TILES))

    @property
    def columns(self) -> int:
        return -(-self.width // self.tile)

    @property
    def strip(self) -> tuple[int, int]:
        """The images and the rows of tiles in one."""
        rows, columns = -(-self.height // self.tile), self.columns
        if fit := self.most // (rows * columns):
            return max(n for n in range(1, fit + 1) if self.batch % n == 0), rows
        # A strip's fixed cost is about that of 16 tiles, and the last one is filled up with zeros.
        choices = range(1, max(1, self.most // columns) + 1)
        return 1, min(choices, key=lambda n: -(-rows // n) * (n * columns + 16))

    @property
    def starts(self) -> np.ndarray:
        """Of each strip, in the padded input and in the output."""
        images, rows = self.strip
        tops = range(0, self.height, rows * self.tile)
        return np.array([(n, top, 0, 0) for n in range(0, self.batch, images) for top in tops])

    def padded(self, x: Array, overlap: int) -> Array:
        """With zeros for all windows that reach `overlap` beyond their tile."""
        height = self.starts[-1, 1] + self.strip[1] * self.tile + overlap
        width = (self.columns + -(-overlap // self.tile)) * self.tile
        sides = zip(self.before, (height, width), x.shape[1:3], strict=True)
        pads = [(before, int(size - before - n), 0) for before, size, n in sides]
        return lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *pads, (0, 0, 0)])

    def transform(self, matrix: np.ndarray, padded: Array, at: Array) -> Array:
        """`matrix` along both axes of each window of a strip, as (values, tiles, channels)."""
        (images, rows), window = self.strip, matrix.shape[1]
        x = lax.dynamic_slice(
            padded, at, (images, (rows - 1) * self.tile + window, *padded.shape[2:])
        )
        x = _mix(_banded(matrix, self.tile, rows), x.swapaxes(0, 1))
        x = _mix(matrix, windows(x, 2, window, self.tile, self.columns))
        return x.reshape(len(matrix) ** 2, -1, x.shape[-1])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _filter(tiling: Tiling, x: Array, spectrum: Array) -> Array:
    inp, _, out = transforms(tiling.tile, tiling.k)
    return _by_strips(tiling.sized_for("value", spectrum), inp, out, x, spectrum, "vtc,vcf->vtf")


def _by_strips(
    tiling: Tiling, inp: np.ndarray, out: np.ndarray, x: Array, spectrum: Array, product: str
) -> Array:
    (images, rows), tile, padded = tiling.strip, tiling.tile, tiling.padded(x, tiling.k - 1)

    def strip(at: Array) -> Array:
        y = jnp.einsum(product, tiling.transform(inp, padded, at), spectrum)
        y = _mix(out, y.reshape(len(inp), -1)).reshape(tile, len(inp), -1)
        y = np.broadcast_to(out, (tile, *out.shape)) @ y
        y = y.reshape(tile, tile, rows, images, tiling.columns, -1).transpose(3, 2, 1, 4, 0, 5)
        return y.reshape(images, rows * tile, tiling.columns * tile, -1)

    starts: Any = tiling.starts
    y = lax.map(strip, starts) if len(starts) > 1 else strip(starts[0])
    return y.reshape(len(x), -1, *y.shape[-2:])[:, : tiling.height, : tiling.width]


def _forward(tiling: Tiling, x: Array, spectrum: Array) -> tuple[Array, tuple[Array, Array]]:
    return _filter(tiling, x, spectrum), (x, spectrum)


def _backward(tiling: Tiling, saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    """Autodiff would add overlapping windows back together, which takes several times as long."""
    (x, spectrum), (inp, _, out) = saved, transforms(tiling.tile, tiling.k)
    # The image's gradient is a convolution with the flipped kernel. Flipping each window instead
    # lets it use the same spectrum.
    top, left = (tiling.k - 1 - n for n in tiling.before)
    back = replace(tiling, height=x.shape[1], width=x.shape[2], before=(top, left))
    back, tiling = (
        back.sized_for("image gradient", spectrum),
        tiling.sized_for("kernel gradient", spectrum),
    )
    dx = _by_strips(back, inp[:, ::-1], out[::-1], dy, spectrum, "vtf,vcf->vtc")
    x, dy = tiling.padded(x, tiling.k - 1), replace(tiling, before=(0, 0)).padded(dy, 0)

    def strip(at: Array) -> Array:
        a, b = tiling.transform(inp, x, at), tiling.transform(out.T, dy, at)
        return jnp.einsum("vtc,vtf->vcf", a, b)

    starts: Any = tiling.starts
    if len(starts) == 1:
        return dx, strip(starts[0])
    return dx, lax.scan(
        lambda total, at: (total + strip(at), None), jnp.zeros_like(spectrum), starts
    )[0]


_filter.defvjp(_forward, _backward)


def _banded(matrix: np.ndarray, step: int, count: int) -> np.ndarray:
    """`matrix` applied to `count` windows at once, which spares a copy of the windows."""
    window = matrix.shape[1]
    length = (count - 1) * step + window
    bands = [matrix @ np.eye(window, length, i * step, np.float32) for i in range(count)]
    return np.stack(bands, axis=1).reshape(-1, length)


def _mix(matrix: np.ndarray, x: Array) -> Array:
    """Applies `matrix` along the first axis, as one flat matrix product."""
    return jnp.matmul(matrix, x.reshape(len(x), -1)).reshape(len(matrix), *x.shape[1:])
