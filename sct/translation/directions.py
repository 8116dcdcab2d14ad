"""Both directions of a GAN, as the two members of one state."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sct import stepping
from sct.data.slices import Slices
from sct.layout import Layout
from sct.preprocessing.padding import Size
from sct.translation.gan import Batch, Gan, State, init_state, train_step

DIRECTIONS = 2


def first_state(gan: Gan, canvas: Size, seed: Any) -> State:
    return stepping.first_state(init_state, DIRECTIONS, seed, (gan, canvas))


def train_steps(
    gan: Gan,
    layout: Layout,
    state: State,
    slices: Any,
    rate: float,
    on_steps: Callable[[int], None] = lambda count: None,
) -> tuple[State, dict[str, np.ndarray]]:
    """A pass over a sequence of `Slices`, which uses up `state`. Losses are (directions, steps)."""

    def example(step: int, direction: int, place: int) -> Batch:
        # The first slices fill up the last batch.
        one: Slices = slices[(step * layout.batch + place) % len(slices)]
        source, target = (one.ct, one.cbct) if direction else (one.cbct, one.ct)
        return Batch(source, target, one.valid)  # type: ignore[arg-type]

    rates = np.full(-(-len(slices) // layout.batch), rate)
    return stepping.run(train_step, gan, layout, state, example, rates, on_steps)
