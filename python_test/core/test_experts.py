import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from easydel_core import LoraWeight, make_mesh, materialize, merge, split
from easydel_core.experts import (
    INWARD,
    OUTWARD,
    ExpertWeight,
    gated_experts,
    mix_experts,
    route,
    run_experts,
)
from easydel_core.kernels import grouped_matmul
from easydel_core.lora import FusedLoraWeight

RNG = np.random.default_rng(0)


def normal(*shape):
    return jnp.asarray(RNG.normal(size=shape) / 3, jnp.float32)


def every_expert(x, logits, gate, up, down):
    probabilities = jax.nn.softmax(logits)
    kept = jnp.where(probabilities >= jnp.sort(probabilities)[..., -2:-1], probabilities, 0)
    hidden = jax.nn.silu(jnp.einsum("bld,edf->blef", x, gate)) * jnp.einsum("bld,edf->blef", x, up)
    return jnp.einsum("blef,efd,ble->bld", hidden, down, kept / kept.sum(-1, keepdims=True))


@pytest.mark.parametrize("pallas", [False, True])
@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (1, 2, 2, 2)])
def test_no_token_is_dropped_even_when_all_choose_one_expert(pallas, sizes):
    logits = normal(2, 10, 6) + jnp.array([0, 9, 0, 0, -9, 0])
    inputs, cotangent = (
        (normal(2, 10, 8), logits, normal(6, 8, 12), normal(6, 8, 12), normal(6, 12, 8)),
        normal(2, 10, 8),
    )

    def routed(x, logits, *matrices):
        chosen, shares, _ = route(logits, jnp.ones((2, 10)), 2, normalize=True)
        return mix_experts(x, chosen, shares, matrices, jax.nn.silu, pallas=pallas)

    def with_gradients(function):
        return jax.jit(jax.value_and_grad(lambda inputs: (function(*inputs) * cotangent).sum()))(
            inputs
        )

    expected = jax.device_get(with_gradients(every_expert))
    with jax.set_mesh(make_mesh(sizes, jax.devices()[: np.prod(sizes)])):
        got = with_gradients(routed)
    jax.tree.map(
        lambda ours, theirs: np.testing.assert_allclose(ours, theirs, atol=1e-5), got, expected
    )


def test_the_plain_twin_does_about_the_routed_work():
    rows, width, experts = 4096, 128, 64
    compiled = jax.jit(grouped_matmul.plain).lower(
        normal(rows, width), normal(experts, width, width), jnp.ones(experts, int)
    )
    assert compiled.cost_analysis()["flops"] < 2.5 * (2 * rows * width * width)


def test_the_balance_loss_follows_its_formula_and_ignores_padding():
    logits, real = normal(1, 9, 4), jnp.arange(9)[None] < 6
    probabilities = np.asarray(jax.nn.softmax(logits[0, :6]))
    shares = np.bincount(np.argsort(-probabilities)[:, :2].ravel(), minlength=4) / 6
    loss = route(logits, real, 2, normalize=False)[2].balance_loss()
    assert loss == pytest.approx(4 * (shares * probabilities.mean(0)).sum(), rel=1e-5)


def adapted_experts(experts, width, size, rank):
    def adapted(inputs, outputs):
        factors = normal(experts, inputs, rank), normal(experts, rank, outputs)
        return LoraWeight(normal(experts, inputs, outputs), *factors, jnp.full(experts, 1.5))

    up = adapted(width, size)
    return {
        "gate": {"kernel": adapted(width, size)},
        "up": {"kernel": FusedLoraWeight(up.w, None, up.b, up.scale, first="gate")},
        "down": {"kernel": adapted(size, width)},
    }


def with_adapters(x, logits, params, pallas, travelling=None):
    chosen, shares, _ = route(logits, jnp.ones(x.shape[:2]), 2, normalize=True)
    axes = {"gate": INWARD, "up": INWARD, "down": OUTWARD}
    weights = {name: ExpertWeight(params[name]["kernel"], axes[name]) for name in axes}
    compute = partial(gated_experts, activation=jax.nn.silu)
    return run_experts(x, chosen, shares, weights, compute, pallas=pallas, travelling=travelling)


@pytest.mark.parametrize("pallas", [False, True])
def test_adapters_on_experts_have_the_gradients_of_the_merged_matrices(pallas):
    x = normal(2, 10, 8)
    logits = normal(2, 10, 6)
    trained, frozen = split(adapted_experts(experts=6, width=8, size=12, rank=3))

    def merged(params):
        matrices = materialize(params)
        return every_expert(x, logits, *(matrices[m]["kernel"] for m in ("gate", "up", "down")))

    def gradients(function):
        loss = jax.value_and_grad(lambda trained: (function(merge(trained, frozen)) * x).sum())
        return jax.device_get(jax.jit(loss)(trained))

    expected = gradients(merged)
    with jax.set_mesh(make_mesh((1, 2, 2, 1), jax.devices()[:4])):
        got = gradients(lambda params: with_adapters(x, logits, params, pallas))
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), got, expected)


@pytest.mark.parametrize(
    ("sizes", "pallas", "favour"),
    [((1, 2, 2, 2), False, 9.0), ((1, 4, 1, 1), True, 9.0), ((2, 4, 1, 1), False, 0.0)],
)
def test_tokens_that_go_to_their_experts_all_arrive(sizes, pallas, favour):
    """With a favour, every token wants the two experts of one device, which takes three rounds."""
    real = np.arange(80) < np.array([[80], [71], [80], [3]])
    logits = normal(4, 80, 8) + favour * (np.arange(8) < 2)
    inputs = (normal(4, 80, 8), logits, adapted_experts(experts=8, width=8, size=12, rank=3))
    cotangent = normal(4, 80, 8) * real[..., None]

    def merged(x, logits, params):
        matrices = materialize(params)
        return every_expert(x, logits, *(matrices[m]["kernel"] for m in ("gate", "up", "down")))

    def with_gradients(function):
        return jax.jit(jax.value_and_grad(lambda inputs: (function(*inputs) * cotangent).sum()))

    expected = jax.device_get(with_gradients(merged)(inputs))
    with jax.set_mesh(make_mesh(sizes, jax.devices()[: np.prod(sizes)])):
        step = with_gradients(partial(with_adapters, pallas=pallas, travelling=real))
        got = step(inputs)
        assert "all_to_all" in str(step.trace(inputs).jaxpr)
    jax.tree.map(partial(np.testing.assert_allclose, atol=2e-5, rtol=1e-5), got, expected)


@pytest.mark.parametrize("travelling", [None, np.ones((4, 8), bool)])
def test_frozen_experts_get_no_gradient_and_no_update_of_their_size(travelling):
    trained, frozen = split(adapted_experts(experts=8, width=256, size=384, rank=2))
    x = normal(4, 8, 256)

    def loss(trained):
        return with_adapters(x, x[..., :8], merge(trained, frozen), True, travelling).sum()

    with jax.set_mesh(make_mesh((1, 4, 1, 1), jax.devices()[:4])):
        text = jax.jit(jax.grad(loss)).lower(trained).as_text()
    makes_a_matrix = (
        r"stablehlo\.(add|dot_general|dynamic_update_slice) .*<[28]x(256x384|384x256)xf32>$"
    )
    assert not re.search(makes_a_matrix, text, re.MULTILINE)
