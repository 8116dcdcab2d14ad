"""CycleGAN's generator and 70×70 PatchGAN (Zhu et al. 2017)."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from sct.models.layers import Conv, Norm, UpConv, leaky_relu, reflect, scaled


class ResidualBlock(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        filters = x.shape[-1]
        y = nn.relu(Norm()(Conv(3, filters, padding="VALID")(reflect(x, 1))))
        return x + Norm()(Conv(3, filters, padding="VALID")(reflect(y, 1)))


class Generator(nn.Module):
    """Height and width must be multiples of 4."""

    blocks: int = 9
    width: float = 1.0

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.relu(Norm()(Conv(7, scaled(64, self.width), padding="VALID")(reflect(x, 3))))
        for filters in (128, 256):
            x = nn.relu(Norm()(Conv(3, scaled(filters, self.width), stride=2, padding=1)(x)))
        for _ in range(self.blocks):
            x = ResidualBlock()(x)
        for filters in (128, 64):
            x = nn.relu(Norm()(UpConv(3, scaled(filters, self.width))(x)))
        return jnp.tanh(Conv(7, 1, padding="VALID", use_bias=True)(reflect(x, 3)))


class PatchGan(nn.Module):
    """Height and width must be at least 24."""

    width: float = 1.0

    @nn.compact
    def __call__(self, x: Array, keys: Array | None = None) -> Array:
        x = leaky_relu(Conv(4, scaled(64, self.width), stride=2, padding=1, use_bias=True)(x))
        for filters, stride in ((128, 2), (256, 2), (512, 1)):
            x = leaky_relu(Norm()(Conv(4, scaled(filters, self.width), stride, padding=1)(x)))
        return Conv(4, 1, padding=1, use_bias=True)(x)
