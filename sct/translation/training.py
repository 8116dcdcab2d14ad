"""The training loop. A stage is what lies between two checkpoints: a patient, or an epoch."""

import contextlib
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import grain
import jax
import numpy as np

from sct import backend, hosts
from sct.checkpoints import Checkpoints
from sct.data.cases import Case
from sct.data.plan import Plan
from sct.data.slices import CaseSlices, shuffled
from sct.layout import lay_out
from sct.models.architecture import Architecture
from sct.preprocessing.padding import canvas_for
from sct.runs import Record, Run
from sct.scribe import Scribe
from sct.stepping import require_finite
from sct.translation.directions import DIRECTIONS, first_state, train_steps
from sct.translation.gan import Gan, Objective, State
from sct.trees import Params, member


@dataclass(frozen=True)
class Stage:
    number: int  # of the checkpoint that ends it, from 1
    epoch: int  # from 1
    cases: Sequence[Case]
    rate: float


@dataclass(frozen=True)
class Recipe:
    """A config as typed values."""

    gan: Gan
    seed: int
    spacing_mm: float
    schedule: str
    epochs: int
    learning_rate: float
    keep_all: bool
    batch: int

    @classmethod
    def from_config(cls, config: Mapping[str, Any], critic: Any = None) -> "Recipe":
        train = dict(config["train"])
        betas, precision = tuple(train.pop("betas")), train.pop("precision")
        weights = {key: value for key, value in config["loss"].items() if key != "estimator"}
        gan = Gan(Architecture(**config["model"]), Objective(**weights), betas, critic, precision)
        return cls(gan, config["seed"], config["data"]["spacing_mm"], **train)

    @property
    def passes(self) -> int:
        return 2 if self.schedule == "sem_twice" else 1

    def stages(self, train: Sequence[Case]) -> list[Stage]:
        epochs = range(1, self.epochs + 1)
        if self.schedule == "shuffled":
            # Constant over the first half, then falling linearly towards 0.
            shares = [min(1, (self.epochs - e + 1) / (self.epochs // 2 + 1)) for e in epochs]
            return [Stage(e, e, train, self.learning_rate * shares[e - 1]) for e in epochs]
        visits = enumerate(((epoch, case) for epoch in epochs for case in train), 1)
        return [Stage(n, epoch, [case], self.learning_rate) for n, (epoch, case) in visits]


class Store:
    """A run's checkpoints: whole states, and the CBCT-to-CT generator of every one."""

    def __init__(self, run: Run, recipe: Recipe, plan: Plan) -> None:
        self.first_state = functools.partial(first_state, recipe.gan, canvas_for(plan.extent))
        keep = None if recipe.keep_all else 2
        prefixes = ("", "second_")[: recipe.passes]
        self.states = [Checkpoints(run / f"checkpoints/{p}state", keep) for p in prefixes]
        self.generators = [Checkpoints(run / f"checkpoints/{p}generator") for p in prefixes]

    @functools.cached_property
    def shapes(self) -> State:
        return jax.eval_shape(self.first_state, 0)

    def latest(self) -> int:
        return max(self.states[0].numbers(), default=0)

    def candidates(self) -> list[int]:
        return [number for number in self.generators[-1].numbers() if number <= self.latest()]

    def candidate(self, number: int) -> Params:
        return self.generators[-1].restore(number, self.shapes.params["generator"])

    def resume(self, seed: int) -> State:
        done = self.latest()
        hosts.by_leader(lambda: self._drop_after(done))
        if done:
            return self.states[0].restore(done, self.shapes)
        return jax.device_get(self.first_state(seed))

    def save(self, number: int, passes: Sequence[State]) -> None:
        """The first pass's state goes last: once it exists, the stage is done."""
        for index, state in reversed(list(enumerate(passes))):
            self.generators[index].save(number, ct_generator(state))
            self.states[index].save(number, state)

    def _drop_after(self, done: int) -> None:
        """A killed run may have saved part of the next stage."""
        for series in (*self.states, *self.generators):
            series.drop_after(done)


def train(
    run: Run,
    recipe: Recipe,
    plan: Plan,
    store: Store,
    observe: Callable[[Record, Params], Record],
    on_steps: Callable[[int], None],
    on_saved: Callable[[Record], None],
) -> None:
    """Trains the stages that are not done yet.

    Under SEM this is the loop of section 14.1: one patient, shuffled within, then a checkpoint.
    """
    stages, layout = recipe.stages(plan.train)[store.latest() :], lay_out(DIRECTIONS, recipe.batch)
    if not stages:
        return

    def save(stage: Stage, passes: list[State], losses: dict[str, Any], seconds: float) -> None:
        curves = {name: values.tolist() for name, values in _name_losses(losses).items()}
        record = {
            "checkpoint": stage.number,
            "epoch": stage.epoch,
            "patient": None if recipe.schedule == "shuffled" else stage.cases[0].id,
            "steps": len(curves["generator"]) * recipe.passes,
            "seconds": seconds,
            "learning_rate": stage.rate,
            **{name: float(np.mean(values)) for name, values in curves.items()},
        }
        run.add_record(record := record | observe(record, ct_generator(passes[-1])), curves)
        store.save(stage.number, passes)
        on_saved(record)

    def read(stage: Stage) -> list[CaseSlices]:
        return [CaseSlices(c, plan.extent, recipe.spacing_mm, run / "cache") for c in stage.cases]

    # Under `shuffled`, every stage reads the same patients.
    ahead = 0 if recipe.schedule == "shuffled" else backend.host_threads()
    reader = (
        grain.MapDataset.source(stages).map(read).to_iter_dataset(grain.ReadOptions(ahead, ahead))
    )
    with contextlib.closing(iter(reader)) as patients, Scribe() as scribe:

        def train_pass(state: State, stage: Stage, cases: Any, repeat: int) -> tuple[State, Any]:
            # The order depends on the stage alone, so a resumed run sees the same one.
            seed = int(np.random.default_rng([recipe.seed, stage.number, repeat]).integers(2**31))
            slices, advance = shuffled(cases, seed), scribe.checking(on_steps)
            return train_steps(recipe.gan, layout, state, slices, stage.rate, advance)

        state = layout.place(store.resume(recipe.seed))
        for stage in stages:
            start, cases = time.perf_counter(), next(patients)
            state, losses = train_pass(state, stage, cases, 0)
            passes = [layout.fetch(state)]
            if recipe.passes == 2:
                # Section 14.6.1: a side branch, from which the next patient does not continue.
                passes.append(layout.fetch(train_pass(layout.place(passes[0]), stage, cases, 1)[0]))
            require_finite(losses, [each.params for each in passes], stage.number)
            scribe.start(save, stage, passes, losses, time.perf_counter() - start)
            del passes


def ct_generator(state: State) -> Params:
    return member(state.params["generator"], 0)


def _name_losses(losses: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The paper's five curves, the other terms, and `generator`, the weighted sum of all."""
    named = {name: values.sum(0) for name, values in losses.items() if name != "discriminator"}
    named["generator_cbct_to_ct"], named["generator_ct_to_cbct"] = losses["generator"]
    named["discriminator_ct"], named["discriminator_cbct"] = losses["discriminator"]
    return named
