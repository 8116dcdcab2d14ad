"""Convolutions and normalisation that equal `jax.lax`'s and Flax's, and are fast on a CPU."""

from sct.ops.conv import compose, conv, conv_transpose, in_precision
from sct.ops.norm import normalise

__all__ = ["compose", "conv", "conv_transpose", "in_precision", "normalise"]
