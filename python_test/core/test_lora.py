import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from easydel_core import (
    LoraWeight,
    UserError,
    linear,
    make_mesh,
    materialize,
    merge,
    quantize,
    rapture,
    split,
)
from easydel_core.lora import adapt
from easydel_core.noise import dropout
from easydel_core.projection import as_one_matmul, linears, lookup

RNG = np.random.default_rng(0)
KEY = jax.random.key(0)


def normal(*shape):
    return jnp.asarray(RNG.normal(size=shape), jnp.float32)


def trained_adapter(w, **fields):
    return LoraWeight(w, normal(w.shape[0], 3), normal(3, w.shape[1]), jnp.array(0.5), **fields)


def written_out(weight):
    update = 0.5 * np.asarray(weight.a) @ np.asarray(weight.b)
    merged = weight.w + (update if weight.keep_zeros is None else update * (weight.w != 0))
    return (
        merged
        if weight.magnitude is None
        else merged * weight.magnitude / np.linalg.norm(merged, axis=0)
    )


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("sparse", [False, True])
def test_every_way_to_apply_an_adapter_equals_the_merged_matrix(dora, sparse):
    w, x = normal(8, 6) * (RNG.random((8, 6)) < 0.6), normal(2, 5, 8)
    weight = trained_adapter(
        w, magnitude=normal(6) if dora else None, keep_zeros=jnp.array(True) if sparse else None
    )
    expected = written_out(weight)
    np.testing.assert_allclose(weight.materialize(), expected, atol=1e-5)
    np.testing.assert_allclose(linear(x, weight), x @ expected, atol=1e-4)
    np.testing.assert_allclose(jnp.matmul(*as_one_matmul(x, weight)), x @ expected, atol=1e-4)


def test_adapters_that_share_an_input_share_a_matmul_and_never_form_the_update():
    weights, x = (
        [trained_adapter(normal(8, 6)), normal(8, 4), trained_adapter(normal(8, 7))],
        normal(5, 8),
    )
    text = (
        jax.jit(lambda x, weights: linears(x, weights, [(None, None)] * 3))
        .lower(x, weights)
        .as_text()
    )
    results = sorted(re.findall(r"dot_general.*-> tensor<(\w+)xf32>", text))
    assert results == [
        "5x4",
        "5x6",
        "5x6",
        "5x6",
        "5x7",
        "5x7",
    ]  # three bases, two B, and both A at once
    np.testing.assert_allclose(
        linears(x, weights, [(None, None)] * 3)[2], x @ written_out(weights[2]), atol=1e-4
    )


def test_rapture_wraps_any_tree_and_only_its_factors_get_gradients():
    params = {
        "encoder": [{"query": {"kernel": normal(4, 8, 6), "bias": normal(4, 6)}}],
        "head": {"kernel": normal(6, 2)},
    }
    wrapped = rapture(params, ["query"], KEY, rank=2, alpha=4)
    trained, frozen = split(wrapped)
    assert set(trained) == {"encoder/0/query/kernel/a", "encoder/0/query/kernel/b"}
    jax.tree.map(np.testing.assert_array_equal, materialize(merge(trained, frozen)), params)
    assert set(split(wrapped, whole=["head/kernel"])[0]) == {*trained, "head/kernel"}
    with pytest.raises(UserError, match="Did you mean 'query'"):
        rapture(params, ["qeury"], KEY, rank=2, alpha=4)


def test_ranks_that_a_layer_does_not_use_get_no_gradient():
    weight = adapt(normal(3, 8, 6), KEY, np.array([4, 0, 2]), np.array([1.0, 0.0, 1.0]), dora=True)
    trained, frozen = split({"kernel": weight})
    grads = jax.grad(
        lambda trained: (merge(trained, frozen)["kernel"].materialize() * normal(3, 8, 6)).sum()
    )(trained)
    assert (np.abs(grads["kernel/b"]).sum(-1) > 0).sum(-1).tolist() == [4, 0, 2]
    assert not grads["kernel/magnitude"][1].any()
    assert np.abs(weight.a).max() <= 8**-0.5


def test_dropout_drops_its_share_keeps_the_mean_and_touches_only_the_adapter():
    seeds = jnp.arange(2000)
    dropped = np.asarray(dropout(jnp.ones((2000, 64)), seeds, 0.25))
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.005)
    assert dropped.mean() == pytest.approx(1, abs=0.01)
    assert np.abs(np.corrcoef(dropped.T) - np.eye(64)).max() < 0.1
    weight, x = trained_adapter(normal(8, 6), dropout=0.5), normal(2000, 8)
    assert not np.allclose(linear(x, weight, seeds=seeds), linear(x, weight), atol=0.1)
    untrained = weight.replace(b=0 * weight.b)
    np.testing.assert_allclose(linear(x, untrained, seeds=seeds), x @ weight.w, atol=1e-5)


@pytest.mark.parametrize("sizes", [(1, 2, 2, 2), (2, 4, 1, 1)])
def test_a_sharded_lookup_equals_indexing_and_spares_the_padding_row(sizes):
    table, ids, cotangent = normal(11, 16), RNG.integers(11, size=(8, 6)), normal(8, 6, 16)
    with jax.set_mesh(make_mesh(sizes)):
        rows = jax.jit(lambda table: lookup(table, ids, jnp.float32))(table)
        gradient = jax.jit(
            jax.grad(lambda table: (lookup(table, ids, jnp.float32, 3) * cotangent).sum())
        )(table)
    np.testing.assert_array_equal(rows, table[ids])
    np.testing.assert_allclose(
        gradient, jnp.zeros_like(table).at[ids].add(cotangent).at[3].set(0), atol=1e-5
    )


def normal_float_4():
    """QLoRA's code: evenly spaced quantiles of the normal distribution, with an exact zero."""
    outermost = 1 - (1 / 30 + 1 / 32) / 2
    sides = [
        sign * jax.scipy.stats.norm.ppf(np.linspace(outermost, 0.5, n))[:-1]
        for sign, n in ((1, 9), (-1, 8))
    ]
    return np.concatenate([*sides, [0]]) / sides[0][0]


@pytest.mark.parametrize("degrees", [4, 1000])
def test_four_bits_lose_no_more_than_nf4(degrees):
    w = RNG.standard_t(degrees, size=(512, 64)).astype("float32")
    blocks, code = w.reshape(8, 64, 64), normal_float_4()
    scales = np.abs(blocks).max(1, keepdims=True)
    theirs = code[np.abs((blocks / scales)[..., None] - code).argmin(-1)] * scales
    ours = quantize(jnp.asarray(w), 4)
    assert ours.codes.dtype == jnp.int4
    assert np.square(ours.materialize() - w).mean() < np.square(theirs - blocks).mean()


@pytest.mark.parametrize(("bits", "tolerance"), [(4, 0.15), (8, 0.01)])
def test_quantising_keeps_zeros_at_any_shape(bits, tolerance):
    w = normal(2, 112, 5) * (RNG.random((2, 112, 5)) < 0.5)
    w = w.at[0, :, 0].set(0)
    restored = quantize(w, bits).materialize()
    assert not restored[w == 0].any()
    assert jnp.linalg.norm(restored - w) < tolerance * jnp.linalg.norm(w)
