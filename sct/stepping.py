"""Running a pure training step many times per call, while the host prepares the next examples.

A step is written for one member and one shard of its batch; see `layout.py`.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import grain
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sct import backend, hosts
from sct.errors import DivergedError
from sct.layout import SHARD, Layout
from sct.trees import Losses, Params

# Each call allocates its work space anew, and on a CPU that costs half a step.
STEPS_PER_CALL = 16

State = TypeVar("State")
Example = Callable[[int, int, int], Any]  # from a step, a member and a place in its batch


class Settings(Hashable, Protocol):
    @property
    def loss_names(self) -> Sequence[str]: ...


@functools.partial(jax.jit, static_argnums=(0, 1, 3))
def first_state(init: Callable[..., State], members: int, seed: Any, settings: tuple) -> State:
    """Stacks `init(*settings, key)` for each member."""
    keys = jax.random.split(jax.random.PRNGKey(seed), members)
    return lax.map(functools.partial(init, *settings), keys)


def run(
    step: Callable[..., tuple[State, Losses]],
    settings: Settings,
    layout: Layout,
    state: State,
    example: Example,
    rates: np.ndarray,
    on_steps: Callable[[int], None] = lambda count: None,
) -> tuple[State, dict[str, np.ndarray]]:
    """Calls `step(settings, state, batch, rate)` for each rate, or until a loss is not finite.

    That uses up `state`. The losses are (members, steps).
    """
    compiled, done = _compiled(step, settings, layout), []
    calls = _calls(layout, example, len(rates)).__iter__()
    with backend.one_blas_thread(), contextlib.closing(calls):
        for start, batches in zip(range(0, len(rates), STEPS_PER_CALL), calls, strict=True):
            some = rates[start:][:STEPS_PER_CALL].astype(np.float32)
            state, losses = compiled(state, batches, len(some), np.resize(some, STEPS_PER_CALL))
            done.append({name: x[:, : len(some)] for name, x in jax.device_get(losses).items()})
            if not _finite(done[-1]):
                break
            on_steps(len(some))
    return state, {name: np.hstack([each[name] for each in done]) for name in settings.loss_names}


def require_finite(losses: Mapping[str, Any], params: Params, checkpoint: int) -> None:
    for what, tree in {"the loss": losses, "a weight": params}.items():
        if not _finite(tree):
            raise DivergedError(what, checkpoint)


def own_places(count: int) -> Array:
    """Within a step: where this shard's `count` examples lie in the whole batch."""
    return lax.axis_index(SHARD) * count + jnp.arange(count)


def example_keys(key: Array, count: int) -> Array:
    """Within a step: a key for each example, which is the same however the batch is divided."""
    return jax.vmap(functools.partial(jax.random.fold_in, key))(own_places(count))


def mean_over_shards(tree: Any) -> Any:
    return lax.pmean(tree, SHARD) if lax.axis_size(SHARD) > 1 else tree


def _finite(tree: Any) -> bool:
    return all(np.isfinite(x).all() for x in jax.tree.leaves(tree))


def _calls(layout: Layout, example: Example, steps: int) -> grain.IterDataset:
    """Each call's examples, on the devices. A process makes only those of its own devices."""
    members, places = layout.own()
    picks = [(step, n, place) for step in range(steps) for n in members for place in places]

    def on_devices(x: np.ndarray) -> Array:
        x = x.reshape(-1, len(members), len(places), *x.shape[1:])
        x = np.take(x.swapaxes(0, 1), range(STEPS_PER_CALL), axis=1, mode="wrap")
        whole = layout.members, STEPS_PER_CALL, layout.batch, *x.shape[3:]
        return jax.make_array_from_process_local_data(layout.by_example, x, whole)

    threads = backend.host_threads()
    examples = grain.MapDataset.source(picks).map(lambda pick: example(*pick))
    # With no threads of its own, it works in the thread that prefetches the calls.
    options = grain.ReadOptions(threads * (threads > 1), prefetch_buffer_size=4 * threads)
    calls = examples.to_iter_dataset(options).batch(STEPS_PER_CALL * len(members) * len(places))
    calls = calls.map(functools.partial(jax.tree.map, on_devices))
    return grain.experimental.ThreadPrefetchIterDataset(calls, prefetch_buffer_size=1)


@functools.cache
def _compiled(step: Callable[..., Any], settings: Settings, layout: Layout) -> Any:
    def steps(state: State, batches: Any, count: Array, rates: Array) -> tuple[State, Losses]:
        def one(index: Array, carry: tuple[State, Losses]) -> tuple[State, Losses]:
            state, history = carry
            batch = jax.tree.map(lambda x: x[index], batches)
            state, losses = step(settings, state, batch, rates[index])
            return state, {name: history[name].at[index].set(losses[name]) for name in history}

        history = {name: jnp.zeros(STEPS_PER_CALL) for name in settings.loss_names}
        with backend.products("high"):
            return lax.fori_loop(0, count, one, (state, history))

    shardings = layout.by_member, layout.by_example, layout.everywhere, layout.everywhere
    return jax.jit(
        layout.spread(steps, *shardings),
        out_shardings=(layout.by_member, layout.everywhere),
        donate_argnums=0,
        # Ordering a CPU's work for concurrency would hold far more in memory.
        compiler_options=hosts.PATIENCE | {"xla_cpu_enable_concurrency_optimized_scheduler": False},
    )
