"""Running a network on every slice of a volume."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax import Array, lax

from sct import backend

# A call has a fixed cost, for its work space and for transforming the kernels.
SLICES_PER_CALL, VALUES_PER_CALL = 64, 2**24
# A CPU is fastest within its cache, and an accelerator when it is full.
CPU_PIXELS, ACCELERATOR_PIXELS = 2**14, 2**20
# For so many weights, one more slice shares the time that it takes to read them.
WEIGHTS = 2**25


def apply(
    network: nn.Module,
    params: Any,
    slices: np.ndarray,
    prepare: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> Any:
    """The network's outputs, stacked. `prepare` makes (N, H, W, C) of a few `slices` at a time."""
    backend.configure()
    lanes, first = backend.lanes(), prepare(slices[:1])[0]
    copies = {device: jax.device_put(params, device) for device in set(lanes)}
    per_call = int(np.clip(VALUES_PER_CALL // first.size, 1, SLICES_PER_CALL))
    pixels = CPU_PIXELS if backend.on_cpu() else ACCELERATOR_PIXELS
    weights = sum(x.size for x in jax.tree.leaves(params))
    at_once = int(np.clip(max(pixels // first[..., 0].size, weights // WEIGHTS), 1, per_call))
    per_call -= per_call % at_once

    def run(number: int, chunk: np.ndarray) -> Any:
        images = np.zeros((per_call // at_once, at_once, *first.shape), np.float32)
        images.reshape(-1, *first.shape)[: len(chunk)] = prepare(chunk)
        own = copies[lanes[number % len(lanes)]]
        outputs = jax.device_get(_apply(network, own, images, -(-len(chunk) // at_once)))
        return jax.tree.map(lambda y: y.reshape(-1, *y.shape[2:])[: len(chunk)], outputs)

    calls = min(-(-len(slices) // (per_call * len(lanes))) * len(lanes), len(slices))
    pool = ThreadPoolExecutor(len(lanes))
    try:
        with backend.one_blas_thread():
            return _joined(pool.map(run, range(calls), np.array_split(slices, calls)), len(slices))
    finally:
        pool.shutdown(wait=False)  # Ctrl-C should not wait for the calls under way


def _joined(parts: Iterator[Any], count: int) -> Any:
    """Concatenates them as they come, so that they are never held twice."""
    whole, start = None, 0
    for part in parts:
        if not start:
            whole = jax.tree.map(lambda y: np.empty((count, *y.shape[1:]), y.dtype), part)
        for ys, y in zip(jax.tree.leaves(whole), jax.tree.leaves(part), strict=True):
            ys[start : start + len(y)] = y
        start += len(y)
    return whole


@functools.partial(jax.jit, static_argnums=0)
def _apply(network: nn.Module, params: Any, images: Array, count: Array) -> Any:
    """A few slices at a time, which bounds memory, and for any `count` with one compilation."""
    forward = jax.jit(lambda image: network.apply({"params": params}, image))  # traced once

    def one(index: Array, outputs: Any) -> Any:
        return jax.tree.map(lambda ys, y: ys.at[index].set(y), outputs, forward(images[index]))

    with backend.products("highest"):
        shapes = forward.eval_shape(images[0])
        empty = jax.tree.map(lambda y: lax.full((len(images), *y.shape), 0, y.dtype), shapes)
        return lax.fori_loop(0, count, one, empty)
