"""The training step of two generators and two discriminators.

The two directions mirror each other, so the step is written for one. Every array of the state has
a leading axis of 2: index 0 makes and judges CTs, index 1 CBCTs. The directions exchange only
their translations.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from sct import backend, ops
from sct.layout import MEMBER, SHARD
from sct.models.architecture import Architecture
from sct.preprocessing.intensity import WINDOW_HU, to_hu
from sct.stepping import example_keys, mean_over_shards, own_places
from sct.trees import Losses, Params
from sct.volume import AIR_HU

# Above this, a CPU computes the generator's activations again rather than store them.
RECOMPUTE_PIXELS = 2**17


@dataclass(frozen=True)
class Objective:
    """Weights of the generators' loss terms, and the size of the pool of old translations."""

    adversarial: float = 1.0
    cycle: float = 10.0
    paired: float = 100.0
    identity: float = 0.0
    pool: int = 0
    predicted: float = 0.0


@dataclass(frozen=True)
class Gan:
    architecture: Architecture
    objective: Objective
    betas: tuple[float, float] = (0.5, 0.999)
    critic: Callable[[Array, Array], Array] | None = None  # the predicted MAE of HU in a mask
    precision: str = "float32"

    @property
    def loss_names(self) -> tuple[str, ...]:
        names = "cycle", "paired", "identity", "predicted"
        optional = (n for n in names if getattr(self.objective, n))
        return "generator", "discriminator", "adversarial", *optional

    @property
    def adam(self) -> optax.GradientTransformation:
        return optax.scale_by_adam(*self.betas)


class State(NamedTuple):
    params: dict[str, Params]  # "generator" and "discriminator"
    optimiser: optax.OptState
    pool: Array | None  # (size, 1, H, W, 1)
    key: Array
    step: Array


class Batch(NamedTuple):
    """One direction's slices, each (N, H, W, 1)."""

    source: Array
    target: Array
    valid: Array  # 0 on padding


def init_state(gan: Gan, canvas: tuple[int, int], key: Array) -> State:
    """One direction's first state."""
    generator_key, discriminator_key, key = jax.random.split(key, 3)
    image = jnp.zeros((1, *canvas, 1))
    generator, discriminator = (
        gan.architecture.build_generator(),
        gan.architecture.build_discriminator(),
    )
    params = {
        "generator": generator.init(generator_key, image)["params"],
        "discriminator": discriminator.init(discriminator_key, image)["params"],
    }
    pool = jnp.zeros((gan.objective.pool, *image.shape)) if gan.objective.pool else None
    return State(params, gan.adam.init(params), pool, key, jnp.int32(0))


def train_step(gan: Gan, state: State, batch: Batch, rate: Array) -> tuple[State, Losses]:
    """One Adam step of one direction, on one shard of its batch."""
    key, fool_key, pool_key, *judge_keys = jax.random.split(state.key, 5)
    count, params = len(batch.source), ops.in_precision(state.params, gan.precision)
    generator_grads, (fake, losses) = jax.grad(_generator_loss, has_aux=True)(
        params["generator"], gan, params["discriminator"], batch, example_keys(fool_key, count)
    )
    pool = state.pool
    if pool is not None:
        fakes = lax.all_gather(fake, SHARD, tiled=True)
        pool, fakes = draw_from_pool(pool, fakes[:, None], state.step * len(fakes), pool_key)
        fake = fakes[own_places(count), 0]
    keys = jnp.concatenate([example_keys(each, count) for each in judge_keys])
    losses["discriminator"], discriminator_grads = jax.value_and_grad(_discriminator_loss)(
        params["discriminator"], gan, batch.target, fake, keys
    )
    grads = {"generator": generator_grads, "discriminator": discriminator_grads}
    grads, losses = mean_over_shards((ops.in_precision(grads, "float32"), losses))
    updates, optimiser = gan.adam.update(grads, state.optimiser)
    params = jax.tree.map(lambda weight, update: weight - rate * update, state.params, updates)
    return State(params, optimiser, pool, key, state.step + 1), losses


def draw_from_pool(pool: Array, fakes: Array, seen: Array, key: Array) -> tuple[Array, Array]:
    """Fills the pool; once it is full, swaps each fake for an old translation half of the time."""

    def draw(pool: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
        fake, number = item
        swap_key, slot_key = jax.random.split(jax.random.fold_in(key, number))
        filling = number < len(pool)
        swap = ~filling & jax.random.bernoulli(swap_key)
        slot = jnp.where(filling, number, jax.random.randint(slot_key, (), 0, len(pool)))
        old = pool[slot]
        return pool.at[slot].set(jnp.where(filling | swap, fake, old)), jnp.where(swap, old, fake)

    return lax.scan(draw, pool, (fakes, seen + jnp.arange(len(fakes))))


def _generator_loss(
    params: Params, gan: Gan, discriminator: Params, batch: Batch, keys: Array
) -> tuple[Array, tuple[Array, Losses]]:
    def translate(image: Array) -> Any:
        return gan.architecture.build_generator().apply({"params": params}, image)

    def there_and_back(image: Array, _: None) -> tuple[Array, Array]:
        # The other direction has turned our target into a source: turn it back.
        return lax.ppermute(result := translate(image), MEMBER, [(0, 1), (1, 0)]), result

    weights = gan.objective
    if not weights.cycle:
        fake = translate(batch.source)
    elif batch.source.size > RECOMPUTE_PIXELS and backend.on_cpu():
        # Only a loop keeps XLA from holding both passes' activations at once.
        fake, cycled = lax.scan(jax.checkpoint(there_and_back), batch.source, length=2)[1]
    else:
        from_target, fake = there_and_back(batch.source, None)
        cycled = translate(from_target)
    terms = {"adversarial": jnp.mean(jnp.square(_score(gan, discriminator, fake, keys) - 1))}
    if weights.cycle:
        terms["cycle"] = jnp.mean(jnp.abs(cycled - batch.target))
    if weights.paired:
        terms["paired"] = jnp.average(jnp.abs(fake - batch.target), (1, 2, 3), batch.valid).mean()
    if weights.identity:
        terms["identity"] = jnp.mean(jnp.abs(translate(batch.target) - batch.target))
    if weights.predicted and gan.critic:
        hu: Any = to_hu(jnp.stack([fake, batch.source])[..., 0])  # type: ignore[arg-type]
        body = batch.valid[..., 0] * (hu[1] > AIR_HU + 0.5)
        # On the scale of the L1 terms, and for the direction that makes CTs.
        scale = 2 / (WINDOW_HU[1] - WINDOW_HU[0]) * (lax.axis_index(MEMBER) == 0)
        terms["predicted"] = scale * jax.vmap(gan.critic)(hu[0], body).mean()
    total: Any = sum(getattr(weights, name) * term for name, term in terms.items())
    return total, (fake, {**terms, "generator": total})


def _discriminator_loss(params: Params, gan: Gan, real: Array, fake: Array, keys: Array) -> Array:
    # As one batch, which reads the weights once.
    real_score, fake_score = jnp.split(_score(gan, params, jnp.concatenate([real, fake]), keys), 2)
    return (jnp.mean(jnp.square(real_score - 1)) + jnp.mean(jnp.square(fake_score))) / 2


def _score(gan: Gan, params: Params, images: Array, keys: Array) -> Any:
    return gan.architecture.build_discriminator().apply({"params": params}, images, keys)
