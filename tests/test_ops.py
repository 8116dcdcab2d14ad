"""The fast operations against `jax.lax` and Flax, in value and gradient."""

import importlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax import lax

from sct import ops
from sct.ops import winograd
from sct.ops.conv import LAYOUT

sides = st.integers(1, 40)
channels = st.sampled_from([1, 2, 7, 16, 48])
seeded = settings(max_examples=25, derandomize=True, deadline=None, database=None)


def lax_conv(x, kernel, stride=1, padding="SAME"):
    if isinstance(padding, int):
        padding = [(padding, padding)] * 2
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=LAYOUT)


def lax_transpose(x, kernel):
    return lax.conv_transpose(x, kernel, (2, 2), "SAME", dimension_numbers=LAYOUT)


def assert_same_function(ours, reference, *shapes):
    rng = np.random.default_rng(0)
    args = [rng.standard_normal(shape, np.float32) for shape in shapes]
    cotangent = rng.standard_normal(jax.eval_shape(reference, *args).shape, np.float32)

    def value_and_gradients(function, args, cotangent):
        value, pullback = jax.vjp(function, *args)
        return value, *pullback(cotangent)

    run = jax.jit(value_and_gradients, static_argnums=0)
    for got, want in zip(run(ours, args, cotangent), run(reference, args, cotangent), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * np.abs(want).max())


@seeded
@given(
    st.integers(1, 3), sides, sides, channels, channels, st.integers(1, 10), st.integers(1, 3),
    st.sampled_from(["SAME", "VALID", 1]),
)  # fmt: skip
@example(1, 36, 40, 48, 1, 7, 1, "VALID")
@example(1, 70, 90, 32, 48, 5, 1, "SAME")
def test_conv_equals_lax(batch, height, width, inputs, filters, size, stride, padding):
    if padding != "SAME":
        height, width = height + size, width + size
    assert_same_function(
        lambda x, k: ops.conv(x, k, stride, padding),
        lambda x, k: lax_conv(x, k, stride, padding),
        (batch, height, width, inputs),
        (size, size, inputs, filters),
    )


@settings(seeded, max_examples=12)
@given(st.integers(1, 2), sides, sides, channels, channels, st.integers(2, 5))
@example(1, 16, 18, 48, 16, 3)
@example(1, 16, 18, 48, 16, 4)
def test_conv_transpose_equals_lax(batch, height, width, inputs, filters, size):
    shapes = (batch, height, width, inputs), (size, size, inputs, filters)
    assert_same_function(ops.conv_transpose, lax_transpose, *shapes)


@settings(seeded, max_examples=15)
@given(st.integers(1, 6), st.integers(1, 110), st.integers(1, 110), st.integers(2, 7), st.data())
def test_every_winograd_tile_and_strip_plan_equals_lax(batch, height, width, size, data):
    tile = data.draw(st.integers(2, winograd.MAX_WINDOW - size + 1))
    assert_same_function(
        lambda x, k: winograd.correlate(x, k, tile, ((0, 0), (0, 0))),
        lambda x, k: lax_conv(x, k, padding="VALID"),
        (batch, height + size - 1, width + size - 1, 3),
        (size, size, 3, 2),
    )


def test_composed_kernel_equals_two_convolutions():
    assert_same_function(
        lambda x, a, b: ops.conv(x, ops.compose(a, b), 2, 3),
        lambda x, a, b: lax_conv(lax_conv(x, a), b, 2, "VALID"),
        (1, 12, 16, 1),
        (7, 7, 1, 6),
        (2, 2, 6, 3),
    )


@pytest.mark.parametrize("function", [lambda x, k: ops.conv(x, k, 2), ops.conv_transpose])
def test_accelerator_path_takes_the_same_kernels(function, monkeypatch):
    def as_on_an_accelerator(x, kernel):
        with monkeypatch.context() as patch:
            patch.setattr(importlib.import_module("sct.ops.conv"), "_on_cpu", lambda: False)
            return function(x, kernel)

    shapes = (1, 9, 12, 8), (4, 4, 8, 5)
    assert "conv_general" in str(jax.make_jaxpr(as_on_an_accelerator)(*map(jnp.ones, shapes)))
    assert_same_function(function, as_on_an_accelerator, *shapes)


def test_normalise_equals_flax():
    def flax_norm(x, scale, bias):
        layer = nn.InstanceNorm(epsilon=1e-5, use_fast_variance=False)
        return layer.apply({"params": {"scale": scale, "bias": bias}}, x)

    assert_same_function(ops.normalise, flax_norm, (3, 5, 10, 7), (7,), (7,))


def test_normalising_a_flat_image_gives_no_noise():
    flat = ops.normalise(jnp.full((1, 64, 64, 2), -3.7), jnp.ones(2), jnp.zeros(2))
    assert np.abs(flat).max() < 0.01
    assert np.ptp(flat) == 0
