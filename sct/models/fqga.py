"""The FQGA generator and discriminator (section 6 of the FQGA paper)."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from sct import ops
from sct.models.layers import WEIGHT_INIT, Conv, Norm, UpConv, dropout, leaky_relu, scaled

GAUSSIAN = np.outer([1, 2, 1], [1, 2, 1]).reshape(3, 3, 1, 1) / 16
# Kernel of A, kernel of B, filters of both.
PAIRS = ((2, 3, 32), (3, 5, 64), (4, 7, 128), (5, 9, 256))


class FqgaLayer(nn.Module):
    """A residual block that sees its input beside its result before adding to it."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        filters = x.shape[-1]
        y = leaky_relu(Norm()(Conv(3, filters)(x)))
        y = Norm()(Conv(3, filters)(y))
        return x + Conv(1, filters, use_bias=True)(jnp.concatenate([x, y], axis=-1))


class Generator(nn.Module):
    """Height and width must be multiples of 4."""

    blocks: int = 1
    width: float = 1.0
    block: type[nn.Module] = FqgaLayer

    @nn.compact
    def __call__(self, x: Array) -> Array:
        stem = ((7, 64, 1), (5, 128, 1))
        down = ((4, 128, 2), (4, 128, 1), (3, 256, 2), (3, 256, 1))
        for size, filters, stride in stem + down:
            x = leaky_relu(Norm()(Conv(size, scaled(filters, self.width), stride)(x)))
        for _ in range(self.blocks):
            x = self.block()(x)
        for filters in (256, 128):
            x = leaky_relu(Norm()(UpConv(4, scaled(filters, self.width))(x)))
        # A 7×7 head on this many channels saturates the tanh within a few Adam steps.
        return jnp.tanh(Conv(1, 1, use_bias=True)(x))


class HighLevelConv(nn.Module):
    """The 2×2 stride-2 convolution of an image concatenated with a 25×25 convolution of it.

    No activation lies between the two, so they are applied as one kernel.
    """

    features: int
    filters: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        wide = self.param("wide", WEIGHT_INIT, (25, 25, 1, self.features))
        kernel = self.param("kernel", WEIGHT_INIT, (2, 2, 1 + self.features, self.filters))
        identity = jnp.zeros((25, 25, 1, 1)).at[12, 12].set(1)
        both = ops.compose(jnp.concatenate([identity, wide], axis=-1), kernel)
        return ops.conv(x, both, stride=2, padding=12)


class Branch(nn.Module):
    """Four pairs of layers: A halves the image, and B refines it."""

    width: float
    dropout: float
    high_level: bool

    @nn.compact
    def __call__(self, x: Array, keys: Array | None) -> Array:
        for pair, (size_a, size_b, full) in enumerate(PAIRS):
            filters = scaled(full, self.width)
            if self.high_level and pair == 0:
                a = HighLevelConv(scaled(512, self.width), filters)(x)
            else:
                a = Conv(size_a, filters, stride=2)(x)
            a = dropout(leaky_relu(Norm()(a)), self.dropout, keys, 2 * pair + self.high_level)
            x = a + leaky_relu(Norm()(Conv(size_b, filters)(a)))
        return x


class Discriminator(nn.Module):
    """One branch compares the image with its blur, the other with learned coarse features."""

    width: float = 1.0
    dropout: float = 0.2

    @nn.compact
    def __call__(self, x: Array, keys: Array | None = None) -> Array:
        blurred = ops.conv(x, jnp.asarray(GAUSSIAN, x.dtype))
        fine = Branch(self.width, self.dropout, False)(jnp.concatenate([x, blurred], -1), keys)
        coarse = Branch(self.width, self.dropout, True)(x, keys)
        return Conv(10, 1, use_bias=True)(fine + coarse)
