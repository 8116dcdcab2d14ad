"""Overlapping windows, built from slices so that their gradients need no scatter."""

import jax.numpy as jnp
from jax import Array, lax


def resize(x: Array, axis: int, length: int) -> Array:
    """Cuts `axis` to `length`, or extends it with zeros."""
    widths = [(0, length - n if a == axis else 0, 0) for a, n in enumerate(x.shape)]
    return lax.pad(x, jnp.zeros((), x.dtype), widths)


def windows(x: Array, axis: int, size: int, step: int, count: int, to: int = 0) -> Array:
    """Replaces `axis` by `count` windows, whose `size` elements run along a new axis `to`.

    Window i starts at `i * step`, and reads zeros past the end of `x`.
    """
    blocks = -(-size // step)
    x = resize(x, axis, (count + blocks - 1) * step)
    x = x.reshape(*x.shape[:axis], -1, step, *x.shape[axis + 1 :])
    pieces = []
    for block in range(blocks):
        piece = lax.slice_in_dim(x, block, block + count, axis=axis)
        piece = lax.slice_in_dim(piece, 0, min(step, size - block * step), axis=axis + 1)
        pieces.append(jnp.moveaxis(piece, axis + 1, to))
    return jnp.concatenate(pieces, to)
