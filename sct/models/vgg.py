"""VGG-16 (Simonyan and Zisserman 2015) on one grey channel."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax import Array

from sct.models.layers import RELU_INIT, Conv, dropout, max_pool, scaled

STAGES = ((64, 64), (128, 128), (256, 256, 256), (512, 512, 512), (512, 512, 512))
MULTIPLE, IMAGENET_GRID = 32, 7


class Vgg16(nn.Module):
    """(N, H, W, 1), with sides that are multiples of 32, to (N, outputs)."""

    outputs: int
    grid: tuple[int, int]  # what the last feature map is resized to, so that any size fits
    width: float = 1.0

    @nn.compact
    def __call__(self, x: Array, keys: Array | None = None) -> Array:
        for stage in STAGES:
            for filters in stage:
                x = nn.relu(Conv(3, scaled(filters, self.width), use_bias=True, start=RELU_INIT)(x))
            x = max_pool(x)
        x = jax.image.resize(x, (len(x), *self.grid, x.shape[-1]), "linear").reshape(len(x), -1)
        for layer in range(2):
            x = nn.relu(nn.Dense(scaled(4096, self.width), kernel_init=RELU_INIT)(x))
            x = dropout(x, 0.5, keys, layer)
        return nn.Dense(self.outputs, kernel_init=nn.initializers.normal(1e-3))(x)


def from_imagenet(tensors: Mapping[str, np.ndarray], grid: tuple[int, int]) -> dict[str, Any]:
    """The parameters of all layers but the last, from the tensors of timm's VGG-16."""
    layers = sorted({int(k.split(".")[1]) for k in tensors if k.startswith("features.")})
    names = [f"features.{n}" for n in layers] + ["pre_logits.fc1", "pre_logits.fc2"]
    first, *middle, wide, last = (tensors[f"{name}.weight"].transpose(2, 3, 1, 0) for name in names)
    # A grey image has three equal colours, and a smaller grid must give sums of the same size.
    first, gain = first.sum(2, keepdims=True), IMAGENET_GRID**2 / np.prod(grid)
    wide = np.asarray(jax.image.resize(wide, (*grid, *wide.shape[2:]), "linear")) * np.float32(gain)
    kernels = {f"Conv_{index}": kernel for index, kernel in enumerate([first, *middle])}
    kernels |= {"Dense_0": wide.reshape(-1, wide.shape[-1]), "Dense_1": last[0, 0]}
    return {
        layer: {"kernel": kernel, "bias": tensors[f"{name}.bias"]}
        for (layer, kernel), name in zip(kernels.items(), names, strict=True)
    }
