"""Training networks on labelled slices, an epoch and a checkpoint at a time."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import grain
import jax
import numpy as np
import optax
from jax import Array

from sct import ops, stepping
from sct.checkpoints import Checkpoints
from sct.layout import lay_out
from sct.runs import Curves, Record, Run
from sct.scribe import Scribe
from sct.trees import Losses, Params

ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(b2=0.99))


class Learner(stepping.Settings, Protocol):
    """One network and its objective. Of its losses, the one named `loss` is minimised."""

    def init(self, key: Array) -> Params: ...

    def losses(self, params: Params, batch: Any, keys: Array) -> Losses:
        """Means over the batch. `keys` has one for each example."""


@dataclass(frozen=True)
class Trainer:
    """All that a compiled step depends on."""

    learner: Learner
    optimiser: optax.GradientTransformation
    precision: str = "float32"

    @property
    def loss_names(self) -> Sequence[str]:
        return self.learner.loss_names


class State(NamedTuple):
    params: Params
    optimiser: optax.OptState
    key: Array


class Progress(NamedTuple):
    """What is saved of a lesson: where training stands, and each member's best epoch so far."""

    state: State
    best: Params
    score: np.ndarray
    epoch: np.ndarray


@dataclass(frozen=True)
class Lesson:
    """A stack of like networks, each with the examples that it learns from."""

    learner: Learner
    items: Sequence[np.ndarray]  # by member
    # From a member, one of its items, and the epoch.
    example: Callable[[int, Any, int, np.random.Generator], Any]
    batch: int
    rate: Callable[[np.ndarray], np.ndarray]  # from the share of training that is done
    # Each member's validation score, the higher the better. With none, the last epoch is kept.
    validate: Callable[[Params], np.ndarray] | None = None
    start: Callable[[Params], Params] | None = None  # replaces the stack's first weights
    optimiser: optax.GradientTransformation = ADAM  # gives the direction, at a rate of 1
    precision: str = "float32"
    slack: float = 0.0  # the share by which a later epoch may miss the best score, and be kept

    @property
    def trainer(self) -> Trainer:
        return Trainer(self.learner, self.optimiser, self.precision)

    @property
    def steps(self) -> int:
        """Per epoch. Members with fewer items than the others see some of them twice."""
        return -(-max(map(len, self.items)) // self.batch)


def train(
    run: Run,
    lessons: Mapping[str, Lesson],
    epochs: int,
    seed: int,
    on_steps: Callable[[int], None],
    on_saved: Callable[[Record], None],
) -> None:
    """Trains the epochs that are not done yet."""
    if (done := epochs_done(run)) >= epochs:
        return
    progress = restore(run, lessons) if done else {n: _begin(x, seed) for n, x in lessons.items()}
    states = {name: each.state for name, each in progress.items()}

    def save(epoch: int, states: dict[str, State], curves: Curves, seconds: float) -> None:
        steps = sum(lesson.steps for lesson in lessons.values())
        record: Record = {"checkpoint": epoch, "epoch": epoch, "steps": steps, "seconds": seconds}
        record |= {name: float(np.mean(values)) for name, values in curves.items()}
        for name, lesson in lessons.items():
            score = np.full(len(lesson.items), float(epoch))
            if lesson.validate:
                score = lesson.validate(states[name].params)
                record[f"{name}_validation"] = score.tolist()
            latest = progress[name]._replace(state=states[name])
            progress[name] = _keep_best(latest, score, epoch, lesson.slack)
        run.add_record(record, curves)
        _store(run).save(epoch, progress)
        on_saved(record)

    with Scribe() as scribe:
        for epoch in range(done + 1, epochs + 1):
            start, advance = time.perf_counter(), scribe.checking(on_steps)
            curves: Curves = {}
            for name, lesson in lessons.items():
                states[name], losses = _epoch(lesson, states[name], epoch, epochs, seed, advance)
                curves |= {f"{name}_{term}": x.mean(0).tolist() for term, x in losses.items()}
            scribe.start(save, epoch, dict(states), curves, time.perf_counter() - start)


def epochs_done(run: Run) -> int:
    return max(_store(run).numbers(), default=0)


def restore(run: Run, lessons: Mapping[str, Lesson]) -> dict[str, Progress]:
    like = {}
    for name, lesson in lessons.items():
        state = jax.eval_shape(lambda lesson=lesson: _first_state(lesson, 0))
        like[name] = Progress(state, state.params, np.zeros(0), np.zeros(0))
    return _store(run).restore(epochs_done(run), like)


def train_step(trainer: Trainer, state: State, batch: Any, rate: Array) -> tuple[State, Losses]:
    key, loss_key = jax.random.split(state.key)
    keys = stepping.example_keys(loss_key, len(jax.tree.leaves(batch)[0]))

    def objective(params: Params) -> tuple[Array, Losses]:
        losses = trainer.learner.losses(ops.in_precision(params, trainer.precision), batch, keys)
        return losses["loss"], losses

    grads, losses = stepping.mean_over_shards(jax.grad(objective, has_aux=True)(state.params))
    updates, optimiser = trainer.optimiser.update(grads, state.optimiser, state.params)
    params = jax.tree.map(lambda weight, update: weight - rate * update, state.params, updates)
    return State(params, optimiser, key), losses


def warm_then_falling(peak: float) -> Callable[[np.ndarray], np.ndarray]:
    """A short warm-up, then a straight fall to 0."""
    return lambda done: peak * np.minimum(done / 0.04, (1 - done) / 0.96)


def init_state(trainer: Trainer, key: Array) -> State:
    params_key, key = jax.random.split(key)
    params = trainer.learner.init(params_key)
    return State(params, trainer.optimiser.init(params), key)


def _store(run: Run) -> Checkpoints:
    return Checkpoints(run / "checkpoints/state", keep=2)


def _first_state(lesson: Lesson, seed: int) -> State:
    return stepping.first_state(init_state, len(lesson.items), seed, (lesson.trainer,))


def _begin(lesson: Lesson, seed: int) -> Progress:
    state, members = jax.device_get(_first_state(lesson, seed)), len(lesson.items)
    if lesson.start:
        state = state._replace(params=lesson.start(state.params))
    return Progress(state, state.params, np.full(members, -np.inf), np.zeros(members, int))


def _keep_best(progress: Progress, score: np.ndarray, epoch: int, slack: float) -> Progress:
    kept = score + slack * abs(score) >= progress.score

    def choose(new: Any, old: np.ndarray) -> np.ndarray:
        return np.where(kept.reshape(-1, *[1] * (old.ndim - 1)), new, old)

    best = jax.tree.map(choose, progress.state.params, progress.best)
    top = np.fmax(score, progress.score)
    return Progress(progress.state, best, top, choose(epoch, progress.epoch))


def _epoch(
    lesson: Lesson,
    state: State,
    epoch: int,
    epochs: int,
    seed: int,
    on_steps: Callable[[int], None],
) -> tuple[State, dict[str, np.ndarray]]:
    rates = lesson.rate((epoch - 1 + (np.arange(lesson.steps) + 0.5) / lesson.steps) / epochs)
    layout = lay_out(len(lesson.items), lesson.batch)
    example = _examples(lesson, epoch, np.random.default_rng([seed, epoch]))
    state, losses = stepping.run(
        train_step, lesson.trainer, layout, layout.place(state), example, rates, on_steps
    )
    state = layout.fetch(state)
    stepping.require_finite(losses, state.params, epoch)
    return state, losses


def _examples(lesson: Lesson, epoch: int, rng: np.random.Generator) -> stepping.Example:
    """One epoch's. Each is the same whichever process or thread makes it."""
    size, members = lesson.steps * lesson.batch, len(lesson.items)
    picks = [items[np.resize(rng.permutation(len(items)), size)] for items in lesson.items]
    order = [
        (member, item)
        for start in range(0, size, lesson.batch)
        for member in range(members)
        for item in picks[member][start : start + lesson.batch]
    ]
    examples = grain.MapDataset.source(order).random_map(
        lambda pick, rng: lesson.example(pick[0], pick[1], epoch, rng),
        seed=int(rng.integers(2**31)),
    )
    return lambda step, member, place: examples[(step * members + member) * lesson.batch + place]
