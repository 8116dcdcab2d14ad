"""A residual 2.5D U-Net. No norm spans pixels, so a voxel's HU rests on its surroundings alone."""

import functools

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from sct.models import histogram
from sct.models.layers import RELU_INIT, Conv, repeat, scaled

FILTERS = (32, 48, 80, 112, 128, 128)
# The slice, and two on either side.
SLICES = 5
CUES = ("mask", "near body", "far body", "near shading", "far shading", "level")
CHANNELS = SLICES + len(CUES)

_conv = functools.partial(Conv, use_bias=True, start=RELU_INIT)
_quiet = functools.partial(Conv, use_bias=True, start=nn.initializers.normal(0.01))


class UNet(nn.Module):
    """From (N, H, W, CHANNELS) to (N, H, W). Images are 0 in air and 1 in water or soft tissue."""

    width: float
    levels: int
    blocks: int
    fold: int  # the side of the squares of pixels that the first level works on
    residual: bool  # whether the result is a correction of the input
    logarithm: bool = False  # whether it also reads the image's logarithm
    norm: bool = False  # whether each block first scales each pixel's features to unit size
    histogram: bool = False  # whether it predicts a histogram, and gives its median
    mirrored: bool = False  # whether to average with the patient's mirror image

    @nn.compact
    def __call__(self, x: Array, logits: bool = False) -> Array:
        """With `logits`, a histogram is given as those."""
        if self.mirrored:
            reverse = jnp.concatenate([x[..., SLICES - 1 :: -1], x[..., SLICES:]], -1)
            x = jnp.concatenate([x, reverse[:, :, ::-1]])
        image = x[..., SLICES // 2]
        stem = _conv(2 * self.fold, self._filters(0), self.fold) if self.fold > 1 else None
        x, skips = (stem or _conv(3, self._filters(0)))(_features(x, self.logarithm)), []
        for level in range(1, self.levels):
            skips.append(x := self._stage(x))
            x = _conv(2, self._filters(level), 2)(x) / 2
        x = self._stage(x)
        for skip in reversed(skips):
            # Repeating pixels, unlike a transposed convolution, cannot make a checkerboard.
            x = self._stage(skip + repeat(_conv(1, skip.shape[-1])(x), 2) / 2)
        if self.histogram:
            y = _unfold(_quiet(1, len(histogram.BINS_HU) * self.fold**2)(x), self.fold)
            y = y.astype(jnp.float32)
            return y if logits else histogram.median(self._unmirrored(nn.softmax(y)))
        gain, offset = jnp.unstack(_unfold(_quiet(1, 2 * self.fold**2)(x), self.fold), axis=-1)
        y = (image if self.residual else 1) + (gain * (image - 1) + offset) / 4
        return self._unmirrored(y)

    def _unmirrored(self, y: Array) -> Array:
        if not self.mirrored:
            return y
        own, mirror = jnp.split(y, 2)
        return (own + mirror[:, :, ::-1]) / 2

    def _filters(self, level: int) -> int:
        return scaled(FILTERS[level], self.width)

    def _stage(self, x: Array) -> Array:
        for _ in range(self.blocks):
            y = nn.RMSNorm()(x) if self.norm else x
            x += _quiet(3, x.shape[-1])(nn.silu(_conv(3, x.shape[-1])(y)))
        return x


def _features(x: Array, logarithm: bool) -> Array:
    """Each of about unit size, and 0 outside the body, as the convolutions' padding is."""
    slices, middle = x[..., :SLICES], x[..., SLICES // 2, None]
    mask, near, far, shading, far_shading, level = jnp.split(x[..., SLICES:], len(CUES), axis=-1)
    features = (
        3 * (middle - 1),
        4 * (slices[..., : SLICES // 2] - middle),
        4 * (slices[..., SLICES // 2 + 1 :] - middle),
        # Fat and muscle differ by a tenth of what air and bone do.
        jnp.tanh(8 * (slices[..., 1:-1] - shading)),
        jnp.tanh(8 * (middle - far_shading)),
        *(mask, 3 * near - 2, 4 * far - 2, 8 * (shading - 1), 8 * (far_shading - 1), 4 * level),
        nn.relu(3 * (middle - shading)),
    )
    # In an MR, bone and air differ only in how nearly black they are.
    dark = jnp.log(middle / jnp.maximum(shading, 0.3) + 0.03), 3 * jnp.exp(-8 * middle)
    return jnp.concatenate(features + dark * logarithm, -1) * mask


def _unfold(x: Array, fold: int) -> Array:
    count, height, width, _ = x.shape
    x = x.reshape(count, height, width, fold, fold, -1).swapaxes(2, 3)
    return x.reshape(count, fold * height, fold * width, -1)
