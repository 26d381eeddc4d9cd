"""A CPU's merged matmul, against the formula of an adapter."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from easydel_core import LoraWeight, make_mesh, quantize
from easydel_core.cpu_adapters import gains_from_merging
from easydel_core.projection import linears

RNG = np.random.default_rng(0)
TOKENS, WIDTH, RANK = 192, 256, 4


def normal(*shape):
    return jnp.asarray(RNG.normal(size=shape) / 16, jnp.float32)


def adapter(outputs):
    factors = normal(WIDTH, RANK), normal(RANK, outputs)
    return LoraWeight(normal(WIDTH, outputs), *factors, jnp.array(1.5))


def formula(x, weight):
    if not isinstance(weight, LoraWeight):
        return x @ weight
    return x @ weight.w + weight.scale * (x @ weight.a) @ weight.b


@pytest.mark.parametrize("last_outputs", [320, 8], ids=["both merged", "one too small"])
def test_products_and_all_gradients_equal_the_formula(last_outputs):
    x, weights = normal(2, TOKENS, WIDTH), [adapter(256), normal(WIDTH, 8), adapter(last_outputs)]
    assert [gains_from_merging(x, weights[i]) for i in (0, 2)] == [True, last_outputs > 8]

    expected, pull_back = jax.vjp(lambda x, ws: [formula(x, w) for w in ws], x, weights)
    found, own_pull_back = jax.vjp(lambda x, ws: linears(x, ws, [(None, None)] * 3), x, weights)
    d_y = [normal(*y.shape) for y in expected]
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=2e-6),
        (found, own_pull_back(d_y)),
        (expected, pull_back(d_y)),
    )


def test_only_a_plain_float32_adapter_on_one_device_is_merged():
    x, weight = normal(TOKENS, WIDTH), adapter(256)
    assert gains_from_merging(x, weight)
    assert not gains_from_merging(x[:16], weight)
    assert not gains_from_merging(x.astype(jnp.bfloat16), weight)
    for change in (
        {"w": quantize(weight.w, bits=8)},
        {"magnitude": jnp.ones(256)},
        {"keep_zeros": jnp.array(True)},
    ):
        assert not gains_from_merging(x, dataclasses.replace(weight, **change))
    with jax.set_mesh(make_mesh((1, -1, 1, 1))):
        assert not gains_from_merging(x, weight)
