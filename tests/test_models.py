import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from sct.models.architecture import Architecture
from sct.models.fqga import HighLevelConv
from sct.ops.conv import LAYOUT


def shapes(network, size):
    return jax.eval_shape(network.init_with_output, jax.random.key(0), jnp.zeros((1, *size, 1)))


def millions(variables):
    return round(sum(x.size for x in jax.tree.leaves(variables)) / 1e6, 1)


@pytest.mark.parametrize(
    ("generator", "blocks", "expected"),
    [("fqga", 1, 4.5), ("fqga", 2, 5.8), ("fqga", 3, 7.1), ("cyclegan", 9, 11.4)],
)
def test_generators_have_their_known_size_and_keep_the_shape(generator, blocks, expected):
    output, variables = shapes(Architecture(generator, blocks).build_generator(), (36, 44))
    assert output.shape == (1, 36, 44, 1)
    assert millions(variables) == expected


@pytest.mark.parametrize(
    ("name", "expected", "patches"), [("fqga", 14.8, 16), ("patchgan", 2.8, 30)]
)
def test_discriminators_have_their_known_size(name, expected, patches):
    output, variables = shapes(Architecture(discriminator=name).build_discriminator(), (256, 256))
    assert output.shape == (1, patches, patches, 1)
    assert millions(variables) == expected


def test_the_folded_high_level_convolution_equals_the_two_layers_as_written():
    def conv(x, kernel, stride):
        return lax.conv_general_dilated(x, kernel, (stride,) * 2, "SAME", dimension_numbers=LAYOUT)

    x = np.random.default_rng(0).normal(size=(1, 20, 32, 1)).astype("f4")
    folded, variables = jax.jit(HighLevelConv(16, 4).init_with_output)(jax.random.key(0), x)
    wide, kernel = variables["params"]["wide"], variables["params"]["kernel"]
    expected = conv(jnp.concatenate([x, conv(x, wide, 1)], -1), kernel, 2)
    np.testing.assert_allclose(folded, expected, atol=1e-5)
