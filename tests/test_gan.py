import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sct.data.slices import Slices
from sct.layout import lay_out
from sct.models.architecture import Architecture
from sct.translation import directions
from sct.translation.gan import Gan, Objective, draw_from_pool

GAN = Gan(Architecture("cyclegan", 1, "patchgan", 0.0625), Objective(identity=5.0))


def test_the_step_equals_the_objective_written_out_on_one_device_and_on_two(monkeypatch):
    cbct, ct = np.random.default_rng(0).uniform(-1, 1, (2, 1, 32, 32, 1)).astype("f4")
    valid = np.ones_like(ct) * (np.arange(32) < 20)[:, None]
    start = jax.device_get(directions.first_state(GAN, (32, 32), 0))
    generator = GAN.architecture.build_generator()
    discriminator = GAN.architecture.build_discriminator()

    def run(network, stacked, side, x):
        return network.apply({"params": jax.tree.map(lambda w: w[side], stacked)}, x)

    def objective(generators):
        total = 0
        for side, (source, target) in enumerate([(cbct, ct), (ct, cbct)]):
            fake = run(generator, generators, side, source)
            scores = run(discriminator, start.params["discriminator"], side, fake)
            total += jnp.mean((scores - 1) ** 2)
            total += 10 * jnp.abs(run(generator, generators, 1 - side, fake) - source).mean()
            total += 100 * jnp.abs(fake - target)[:, :, :20].mean()
            total += 5 * jnp.abs(run(generator, generators, side, target) - target).mean()
        return total

    loss, grads = jax.jit(jax.value_and_grad(objective))(start.params["generator"])
    for count in (2, 1):
        if count == 1:  # and as for a large slice
            monkeypatch.setattr("sct.translation.gan.RECOMPUTE_PIXELS", 0)
        layout, slices = lay_out(2, 1, count), [Slices(cbct[0], ct[0], valid[0])]
        assert layout.mesh.size == count
        state, losses = directions.train_steps(GAN, layout, layout.place(start), slices, 2e-4)
        assert losses["generator"].sum() == pytest.approx(float(loss), rel=1e-4)
        # After one step, Adam's first moment is half the gradient.
        moments = jax.tree.leaves(state.optimiser.mu["generator"])
        for moment, grad in zip(moments, jax.tree.leaves(grads), strict=True):
            np.testing.assert_allclose(2 * moment, grad, atol=5e-3 * np.abs(grad).max())


def test_the_pool_fills_then_swaps_half_of_the_time():
    pool, shown, draw = jnp.zeros(5), [], jax.jit(draw_from_pool)
    for step in range(200):
        pool, image = draw(pool, jnp.float32([step + 1]), step, jax.random.key(step))
        shown.append(int(image[0]))
    assert shown[:5] == [1, 2, 3, 4, 5]
    assert 80 < sum(image != step + 1 for step, image in enumerate(shown)) < 120
    assert all(0 < image <= step + 1 for step, image in enumerate(shown))


@pytest.mark.usefixtures("lax_convolutions")
def test_a_step_in_bfloat16_has_nearly_the_same_losses_and_keeps_float32_weights():
    cbct, ct = np.random.default_rng(0).uniform(-1, 1, (2, 32, 32, 1)).astype("f4")
    layout, found = lay_out(2, 1), []
    for precision in ("float32", "bfloat16"):
        gan = Gan(Architecture("cyclegan", 1, "patchgan", 0.125), Objective(), precision=precision)
        state = layout.place(jax.device_get(directions.first_state(gan, (32, 32), 0)))
        state, losses = directions.train_steps(gan, layout, state, [Slices(cbct, ct, ct**0)], 2e-4)
        found.append(np.ravel(list(losses.values())))
        assert {x.dtype.name for x in jax.tree.leaves(state.params)} == {"float32"}
    assert (found[0] != found[1]).any()
    np.testing.assert_allclose(*found, rtol=0.03)
