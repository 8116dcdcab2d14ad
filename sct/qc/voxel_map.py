"""The voxel-wise estimator: an ensemble of error maps, each of which leaves some patients out."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sct import slicewise
from sct.models.error_map import MULTIPLE, PATCH, ErrorMap, pool
from sct.preprocessing.padding import Size, canvas_for, extent_for
from sct.qc import failures
from sct.qc.failures import KINDS
from sct.qc.prediction import Prediction
from sct.qc.stacks import Labelled, Stack, augmented, centre, on_canvas
from sct.trees import Losses, Params, member
from sct.volume import AIR_HU

# How often each is planted. The last three have screens of their own, which need no learning.
SHARES = np.array([7, 4, 4, 1, 1, 1]) / 18
USUAL_ERROR_HU, CLOSE_HU = 50.0, 10.0
FILLS = (AIR_HU, AIR_HU, AIR_HU, 0.0)
# Of the three slices of an example, those that get the failure. The last two teach whom to blame.
REACH = np.array([[1, 1, 1]] * 4 + [[0, 1, 0], [1, 1, 0], [0, 1, 1], [1, 0, 0], [0, 0, 1]], bool)


@dataclass(frozen=True)
class VoxelMap:
    extent: Size
    width: float = 1.0

    loss_names: ClassVar = ("loss", "voxel", "slice", "failure")

    @property
    def network(self) -> ErrorMap:
        return ErrorMap(len(KINDS), self.width)

    def init(self, key: Array) -> Params:
        return self.network.init(key, jnp.zeros((1, MULTIPLE, MULTIPLE, len(FILLS))))["params"]

    def losses(self, params: Params, batch: tuple[Array, Array], keys: Array) -> Losses:
        image, kind = batch
        mask, error, changed = jnp.unstack(image[..., 3:], axis=-1)
        outputs: Any = self.network.apply({"params": params}, image[..., :4])
        predicted, logits = outputs

        def mean(x: Array) -> Array:
            return (x * mask).sum((1, 2)) / (mask.sum((1, 2)) + 1)

        # Poisson's loss is least at the expected error, so that a mean of voxels is a slice's MAE.
        ours, true = predicted / USUAL_ERROR_HU + 1e-3, error / USUAL_ERROR_HU + 1e-3
        voxel = mean(ours - true + true * jnp.log(true / ours)) / (mean(true) + 1)
        # A badly registered patient's slices are far off for no visible reason: they pull little.
        whole = jnp.log1p(jnp.abs(mean(ours) - mean(true)) * USUAL_ERROR_HU / CLOSE_HU)
        # Half of these examples have a failure, and few real slices do.
        weight = 1 - 0.8 * kind.sum(1)
        where = jnp.minimum(2 * pool(changed[..., None], PATCH), 1) * kind[:, None, None]
        locally = _cross_entropy(logits, where)
        locally = locally.mean((1, 2)) + (locally * where).sum((1, 2)) / (where.sum((1, 2)) + 4) / 4
        overall = _cross_entropy(_evidence(logits), kind)
        terms = {
            "voxel": (weight * voxel).mean(),
            "slice": (weight * whole).mean() / 2,
            "failure": (locally + overall).sum(1).mean(),
        }
        return {"loss": terms["voxel"] + terms["slice"] + terms["failure"], **terms}

    def example(
        self, patient: Labelled, place: int, planted: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """A slice with its mask, its error and what was planted in it; and the kind of that."""
        stack, index = patient.stack, patient.stack.kept[place]
        sound, mask = stack.around(index)[:: rng.choice([1, -1])], stack.mask[index]
        hu, kind = sound, rng.choice(len(KINDS), p=SHARES)
        if rng.random() < planted:
            site = failures.Site(sound, mask, stack.spacing_mm[1:].mean(), rng)
            alone = failures.FAILURES[KINDS[kind]] is failures.odd_slice
            reach = np.eye(3, dtype=bool)[rng.choice([0, 1, 1, 2])] if alone else rng.choice(REACH)
            spoilt = failures.plant(KINDS[kind], site, rng.choice(failures.TRAINING_SIZES))
            hu = np.where(reach[:, None, None], spoilt, sound)
        change = np.abs(hu[1] - sound[1])
        changed = change > failures.LEAST_CHANGE_HU
        planes = np.stack([*hu, mask, np.hypot(patient.error_hu[index], change), changed])
        image = augmented(planes, (*FILLS, 0, 0), canvas_for(self.extent, MULTIPLE), rng)
        return image, np.eye(len(KINDS), dtype=np.float32)[kind] * changed.any()

    def predict(self, params: Params, stack: Stack) -> Prediction:
        """The mean of the members in `params`."""
        size = stack.hu.shape[1], stack.hu.shape[2]
        canvas = canvas_for(extent_for(size, self.extent), MULTIPLE)
        top, left = at = centre(size, canvas)

        def prepare(indices: np.ndarray) -> np.ndarray:
            planes = (np.concatenate([stack.around(n), stack.mask[n, None]]) for n in indices)
            return np.stack([on_canvas(each, FILLS, canvas, at) for each in planes])

        count = len(jax.tree.leaves(params)[0])
        error, evidence = np.zeros(stack.hu.shape, np.float32), 0
        for own in (member(params, index) for index in range(count)):
            predicted, logits = slicewise.apply(self.network, own, stack.kept, prepare)
            for place, index in enumerate(stack.kept):
                error[index] += predicted[place, top : top + size[0], left : left + size[1]] / count
            evidence += _evidence(logits) / count
        return Prediction(stack.means(error), error, np.asarray(evidence))


def _cross_entropy(logits: Array, labels: Array) -> Array:
    """Optax has this too, and importing it would slow every check of a scan."""
    return jax.nn.softplus(logits) - logits * labels


def _evidence(logits: Any) -> Any:
    """Per slice and kind, the logit where the failure is likeliest."""
    return logits.max((1, 2))
