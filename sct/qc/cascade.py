"""The paper's estimator: a classifier picks a range of MAE, and its regressor the value."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sct import slicewise
from sct.errors import InputError
from sct.models.vgg import IMAGENET_GRID, MULTIPLE, Vgg16
from sct.preprocessing.padding import Size, canvas_for, extent_for
from sct.qc.prediction import Prediction
from sct.qc.stacks import Stack, augmented, centre, on_canvas
from sct.trees import Losses, Params, member
from sct.volume import AIR_HU

CLASSES, OVERLAP_HU, UNIT_HU = 4, 5.0, 500.0
# The upper bound of each class, from Table 1.
PAPER_BINS = {"mr": (47, 54, 68, 100), "cbct": (27, 32, 42, 70), "mixed": (32, 44, 56, 90)}


def quartile_bins(mae_hu: np.ndarray) -> tuple[float, ...]:
    """The upper bound of each class. The last, at which values saturate, is the 95th percentile."""
    return tuple(np.percentile(mae_hu, (25, 50, 75, 95)).tolist())


def classes_of(mae_hu: np.ndarray, bins: Sequence[float]) -> np.ndarray:
    return np.searchsorted(bins[:-1], mae_hu)


def within_ranges(mae_hu: np.ndarray, bins: Sequence[float]) -> np.ndarray:
    """(classes, slices): what each regressor learns from, which is its class and 5 HU more."""
    low, high = np.array([0, *bins[:-1]]) - OVERLAP_HU, np.array([*bins[:-1], np.inf]) + OVERLAP_HU
    return np.asarray((low[:, None] <= mae_hu) & (mae_hu <= high[:, None]))


def weighted_accuracy(predicted: np.ndarray, true: np.ndarray) -> float:
    """1 for the right class, less a third for each class of the miss."""
    return float(1 - np.abs(predicted - true).mean() / (CLASSES - 1))


@dataclass(frozen=True)
class Stage:
    """The classifier, with four outputs, or a regressor, with one."""

    network: Vgg16
    l1: float = 0.0
    l2: float = 0.0
    summed: bool = False

    loss_names: ClassVar = ("loss", "fit")

    def init(self, key: Array) -> Params:
        return self.network.init(key, jnp.zeros((1, MULTIPLE, MULTIPLE, 1)))["params"]

    def losses(self, params: Params, batch: tuple[Array, Array], keys: Array) -> Losses:
        image, label = batch
        outputs: Any = self.network.apply({"params": params}, image, keys)
        if self.network.outputs == CLASSES:
            fit = -jax.nn.log_softmax(outputs)[jnp.arange(len(label)), label].mean()
        else:
            fit = jnp.square(outputs[:, 0] - label).mean()
        kernels = [layer["kernel"] for layer in params.values()]
        penalty = sum((self.l1 * jnp.abs(w) + self.l2 * jnp.square(w)).sum() for w in kernels)
        count = 1 if self.summed else sum(w.size for w in kernels)
        return {"loss": fit + penalty / count, "fit": fit}


@dataclass(frozen=True)
class Cascade:
    extent: Size
    width: float
    bins: tuple[float, ...]

    def network(self, outputs: int) -> Vgg16:
        height, width = (
            min(IMAGENET_GRID, n // MULTIPLE) for n in canvas_for(self.extent, MULTIPLE)
        )
        return Vgg16(outputs, (height, width), self.width)

    def offset_of(self, mae_hu: Any, chosen: Any) -> Any:
        """A regressor's target: the saturated MAE, counted from the middle of its class."""
        middle, half = self._ranges()[:, chosen]
        return np.float32((np.minimum(mae_hu, self.bins[-1]) - middle) / half)

    def example(self, stack: Stack, place: int, rng: np.random.Generator) -> np.ndarray:
        plane, canvas = stack.hu[stack.kept[place], None], canvas_for(self.extent, MULTIPLE)
        return augmented(plane, (AIR_HU,), canvas, rng) / UNIT_HU

    def images(self, stack: Stack) -> np.ndarray:
        size = stack.hu.shape[1], stack.hu.shape[2]
        canvas = canvas_for(extent_for(size, self.extent), MULTIPLE)
        at = centre(size, canvas)
        return (
            np.stack([on_canvas(stack.hu[n, None], (AIR_HU,), canvas, at) for n in stack.kept])
            / UNIT_HU
        )

    def classify(self, classifier: Params, images: np.ndarray) -> np.ndarray:
        return slicewise.apply(self.network(CLASSES), member(classifier, 0), images).argmax(1)

    def regress(self, regressors: Params, images: np.ndarray, chosen: int) -> np.ndarray:
        offsets = slicewise.apply(self.network(1), member(regressors, chosen), images)[:, 0]
        middle, half = self._ranges()[:, chosen]
        return np.asarray(np.clip(middle + half * offsets, 0, self.bins[-1]))

    def predict(self, params: Params, stack: Stack) -> Prediction:
        """Slices are grouped by class, so that each passes through two networks, not five."""
        images = self.images(stack)
        classes, mae_hu = self.classify(params["classifier"], images), np.zeros(len(images))
        for chosen in np.unique(classes):
            mae_hu[classes == chosen] = self.regress(
                params["regressors"], images[classes == chosen], chosen
            )
        return Prediction(mae_hu)

    def _ranges(self) -> np.ndarray:
        """The middle and the half-width of each regressor's range. No MAE is near 0."""
        low, high = np.array([0.6 * self.bins[0], *self.bins[:-1]]), np.array(self.bins)
        return np.stack([(low + high) / 2, (high - low) / 2 + OVERLAP_HU])


def require_examples(within: np.ndarray, bins: Sequence[float]) -> None:
    if not within.any(1).all():
        raise InputError(
            f"a class of the bins {tuple(bins)} has no training slice; use model.bins=quartiles"
        )
