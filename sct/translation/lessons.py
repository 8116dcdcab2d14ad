"""What the U-Net learns from, and how."""

import functools
import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from sct import slicewise, trees
from sct.data.plan import Plan
from sct.errors import InputError
from sct.preprocessing.geometry import to_axial
from sct.supervised import Lesson, warm_then_falling
from sct.translation import patches, synthesis
from sct.translation.model import Model
from sct.translation.patches import Pair
from sct.translation.regression import Regressor, error_hu
from sct.trees import Params

# Each holds a few files open.
OPEN_PATIENTS = 64
VALIDATION_PATCHES = 128
# So few patches cannot tell closer epochs apart, and the later one has had the lower rate.
SLACK = 0.02
PATCHES_PER_SLAB = 32
# Pixels finer than this are folded two by two, which keeps the network's reach and cost in mm.
FINE_MM = 1.5
SHAPE_KEYS = ("source", "width", "levels", "blocks", "voting")
INHERITED_KEYS = ("logarithm", "norm", "histogram")


def _matrices(params: Params) -> Params:
    """Muon takes the convolutions, and leaves the biases and the head to Adam."""
    axes = optax.contrib.MuonDimensionNumbers((0, 1, 2), 3)
    return jax.tree.map(lambda x: axes if x.ndim == 4 and x.shape[-1] > 8 else None, params)


@functools.cache
def muon(weight_decay: float) -> optax.GradientTransformation:
    """The loop applies the rate and its sign."""
    return optax.contrib.muon(
        -1.0,
        beta=0.9,
        weight_decay=weight_decay,
        adam_b2=0.99,
        muon_weight_dimension_numbers=_matrices,
        consistent_rms=0.2,
    )


def regressor(config: Mapping[str, Any], plan: Plan, start: Model | None) -> Regressor:
    model = dict(config["model"])
    name, fold = model.pop("pretrained"), model.pop("fold")
    if start and isinstance(start.architecture, Regressor):
        fold = start.architecture.fold
        model |= {key: getattr(start.architecture, key) for key in INHERITED_KEYS}
    source = "mr" if config["data"]["source"] == "mr" else "cbct"
    method = Regressor(source, fold=fold or 1 + (plan.spacing_mm[1] < FINE_MM), **model)
    if start and not isinstance(start.architecture, Regressor):
        raise InputError(f"{name}: is no U-Net, so a U-Net cannot start from it")
    for key in SHAPE_KEYS if start else ():
        if (theirs := getattr(start and start.architecture, key)) != getattr(method, key):
            raise InputError(f"{name}: has the {key} {theirs}, and this config has another")
    if method.voting:
        # Held-out patients count too, so that the run can score them.
        cases = plan.train + plan.validation + plan.test
        slices_mm = [float(to_axial(case.read("source")).spacing_mm[0]) for case in cases]
        method = replace(method, thinnest_mm=min(slices_mm), thickest_mm=max(slices_mm))
    return method


def lessons(
    config: Mapping[str, Any], plan: Plan, method: Regressor, start: Model | None, cache: Path
) -> dict[str, Lesson]:
    train, seed, spacing_mm = config["train"], config["seed"], config["data"]["spacing_mm"]
    size = -(-train["patch"] * method.fold // method.multiple) * method.multiple
    read = functools.lru_cache(OPEN_PATIENTS)(lambda case: Pair.read(case, spacing_mm, cache))
    for case in plan.validation:  # now, rather than fail after an epoch
        read(case)
    # Every voxel of a body is about equally likely to be drawn.
    voxels = np.array([np.count_nonzero(read(case).stack.mask) for case in plan.train])
    shares, count = voxels / voxels.sum(), train["steps"] * train["batch"]

    def pair_of(item: int, epoch: int, rng: np.random.Generator) -> Pair:
        if config["data"]["source"] != "simulated":
            return read(plan.train[rng.choice(len(shares), p=shares)])
        draw = seed, epoch, item // PATCHES_PER_SLAB
        case = plan.train[np.random.default_rng([*draw, 1]).choice(len(shares), p=shares)]
        shutil.rmtree(cache / f"epoch{epoch - 1}", ignore_errors=True)
        return synthesis.simulated_slab(case, spacing_mm, cache / f"epoch{epoch}", draw)

    vary: Callable[..., Any] = {
        "cbct": lambda around, _: around,
        "mr": patches.with_other_contrast,
        "simulated": synthesis.with_other_grey_scale,
    }[config["data"]["source"]]

    def lesson(plane: str) -> Lesson:
        def example(member: int, item: Any, epoch: int, rng: np.random.Generator) -> np.ndarray:
            around, ct = patches.draw_slice(pair_of(int(item), epoch, rng).across(plane), size, rng)
            return patches.patch(vary(around, rng), ct, size, train["warp"], rng)

        @functools.cache
        def unseen() -> np.ndarray:
            rng = np.random.default_rng(seed)
            cases = np.sort(np.arange(VALIDATION_PATCHES) % len(plan.validation))
            pairs = (read(plan.validation[index]).across(plane) for index in cases)
            drawn = (patches.draw_slice(pair, size, rng) for pair in pairs)
            return np.stack([patches.patch(*each, size, 0, rng) for each in drawn])

        def validate(params: Params) -> np.ndarray:
            own = trees.member(params, 0)
            predicted = slicewise.apply(method.network(), own, unseen()[..., :-1])
            return -np.array([error_hu(predicted, unseen())], float)

        def pretrained(_: Params) -> Params:
            return jax.tree.map(lambda x: x[None], start and start.params[plane])

        rate = warm_then_falling(train["learning_rate"])
        first, optimiser = pretrained if start else None, muon(train["weight_decay"])
        items, batch, precision = [np.arange(count)], train["batch"], train["precision"]
        return Lesson(
            method, items, example, batch, rate, validate, first, optimiser, precision, SLACK
        )

    return {plane: lesson(plane) for plane in method.planes}
