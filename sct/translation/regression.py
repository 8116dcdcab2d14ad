"""The U-Net as a translator: its loss, and its result for a volume."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from sct import slicewise
from sct.errors import InputError
from sct.imaging.scan import SPACING_TOLERANCE
from sct.models import histogram
from sct.models.unet import CHANNELS, SLICES, UNet
from sct.preprocessing.padding import canvas_for, extent_for
from sct.translation.cues import PLANES, Stack, with_cues
from sct.trees import Losses, Params
from sct.volume import AIR_HU

# Predictions this close to each other agree.
AGREEMENT_HU = 100.0


@dataclass(frozen=True)
class Regressor:
    source: str  # cbct or mr
    width: float
    levels: int
    blocks: int
    fold: int
    voting: bool
    flips: bool
    logarithm: bool = False
    norm: bool = False
    histogram: bool = False
    # The slices that a voting model learned from, or 0 where that is not known.
    thinnest_mm: float = 0.0
    thickest_mm: float = 0.0

    loss_names: ClassVar = ("loss",)

    @property
    def planes(self) -> list[str]:
        """Each has its own weights."""
        return list(PLANES) if self.voting else ["axial"]

    @property
    def multiple(self) -> int:
        return self.fold * 2 ** (self.levels - 1)

    def network(self, mirrored: bool = False) -> UNet:
        shape = self.width, self.levels, self.blocks, self.fold
        parts = self.logarithm, self.norm, self.histogram
        return UNet(*shape, self.source != "mr", *parts, mirrored)

    def init(self, key: Array) -> Params:
        image = jnp.zeros((1, self.multiple, self.multiple, CHANNELS))
        return self.network().init(key, image)["params"]

    def losses(self, params: Params, batch: Array, keys: Array) -> Losses:
        """`batch` holds the CT as one more channel."""
        predicted: Any = self.network().apply({"params": params}, batch[..., :-1], logits=True)
        if self.histogram:
            surprise = histogram.cross_entropy(predicted, batch[..., -1])
            return {"loss": (surprise * batch[..., SLICES]).mean()}
        return {"loss": error_hu(predicted, batch)}

    def predict(self, params: Params, stack: Stack) -> np.ndarray:
        """In HU."""
        low, high = self.thinnest_mm / SPACING_TOLERANCE, self.thickest_mm * SPACING_TOLERANCE
        if high and not low <= stack.spacing_mm[0] <= high:
            raise InputError(
                f"has slices of {stack.spacing_mm[0]:.1f} mm, and this model votes across slices "
                f"of {low:.1f} to {high:.1f} mm; resample the scan, or train without model.voting"
            )
        results = [
            np.moveaxis(self._slices(params[plane], stack.across(plane)), range(3), PLANES[plane])
            for plane in self.planes
        ]
        return vote(*results) if self.voting else results[0]

    def _slices(self, params: Params, stack: Stack) -> np.ndarray:
        _, height, width = stack.hu.shape
        canvas = canvas_for(extent_for((height, width), (0, 0)), self.multiple)
        top, left = np.subtract(canvas, (height, width)) // 2
        own = np.s_[:, top : top + height, left : left + width]

        def prepare(indices: np.ndarray) -> np.ndarray:
            images = np.zeros((len(indices), *canvas, CHANNELS), np.float32)
            for image, index in zip(images[own], indices, strict=True):
                image[:] = with_cues(stack.around(index)).transpose(1, 2, 0)
            return images

        filled = np.flatnonzero(stack.mask.any((1, 2)))
        result = slicewise.apply(self.network(self.flips), params, filled, prepare)
        hu = np.full(stack.hu.shape, AIR_HU, np.float32)
        for index, image in zip(filled, result[own], strict=True):
            hu[index] = (1 - image) * AIR_HU
        return hu


def error_hu(predicted: Any, batch: Any) -> Any:
    """The masked L1 loss, as a mean over all pixels, so that each voxel of a body counts alike."""
    return -AIR_HU * (abs(predicted - batch[..., -1]) * batch[..., SLICES]).mean()


def vote(*planes: np.ndarray) -> np.ndarray:
    """The mean of three predictions, or of the closer two if the third disagrees."""
    low, middle, high = np.sort(planes, axis=0)
    pair = np.where(middle - low < high - middle, low + middle, middle + high) / 2
    return np.where(high - low <= AGREEMENT_HU, (low + middle + high) / 3, pair)
