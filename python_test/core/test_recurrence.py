import re
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from easydel_core import make_mesh
from easydel_core.convolution import causal_convolution
from easydel_core.recurrence import linear_recurrence

CHUNK = 8
# Examples start inside a chunk, on a chunk's edge and one after another. The last chunk is short.
POSITION = np.stack(
    [
        np.concatenate([np.arange(length) for length in (5, 11, 1, 1, 10)]),
        np.concatenate([np.arange(length) for length in (1, 1, 1, 25)]),
    ]
)


def random_inputs(is_delta_rule, shape=POSITION.shape):
    rng = np.random.default_rng(0)
    keys = rng.normal(size=(*shape, 2, 6))
    inputs = {
        "queries": rng.normal(size=keys.shape),
        "keys": keys / np.linalg.norm(keys, axis=-1, keepdims=True),
        "values": rng.normal(size=(*shape, 4, 5)),
        "log_decay": -rng.uniform(size=(*shape, 4)) * [0.01, 0.3, 3, 300],
    }
    if is_delta_rule:
        inputs["rate"] = rng.uniform(size=(*shape, 4))
    return {name: x.astype(np.float32) for name, x in inputs.items()}


def token_by_token(position, **inputs):
    def step(state, token):
        query, key = (token[name].repeat(2, axis=1) for name in ("queries", "keys"))
        state = jnp.where(token["position"][:, None, None, None] == 0, 0, state)
        state *= jnp.exp(token["log_decay"])[..., None, None]
        value = token["values"]
        if "rate" in token:
            value = token["rate"][..., None] * (value - jnp.einsum("bhk,bhkv->bhv", key, state))
        state += jnp.einsum("bhk,bhv->bhkv", key, value)
        return state, jnp.einsum("bhk,bhkv->bhv", query, state)

    tokens = {name: x.swapaxes(0, 1) for name, x in (inputs | {"position": position}).items()}
    state, outputs = jax.lax.scan(step, jnp.zeros((len(position), 4, 6, 5)), tokens)
    return outputs.swapaxes(0, 1), state


def chunked(position, **inputs):
    return linear_recurrence(**inputs, position=position, chunk=CHUNK)


def results_and_gradients(function, inputs, position=POSITION):
    def run(inputs):
        results, pullback = jax.vjp(lambda inputs: function(position, **inputs), inputs)
        return results, pullback(jax.tree.map(jnp.cos, results))

    return jax.jit(run)(inputs)


@cache
def expected(is_delta_rule):
    return results_and_gradients(token_by_token, random_inputs(is_delta_rule))


def assert_close(actual, desired):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(desired), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize(
    ("is_delta_rule", "sizes"), [(False, (1, 1, 1, 1)), (True, (1, 1, 1, 1)), (True, (1, 2, 2, 2))]
)
def test_chunks_give_the_outputs_and_gradients_of_one_token_at_a_time(is_delta_rule, sizes):
    with jax.set_mesh(make_mesh(sizes, jax.devices()[: np.prod(sizes)])):
        actual = results_and_gradients(chunked, random_inputs(is_delta_rule))
    assert_close(actual, expected(is_delta_rule))


def test_the_pallas_kernel_gives_them_too():
    position = np.concatenate([np.arange(length) for length in (5, 1, 200, 70)])[None]
    inputs = random_inputs(True, position.shape)

    def kernel(position, **inputs):
        return linear_recurrence(**inputs, position=position, pallas=True)

    actual = results_and_gradients(kernel, inputs, position)
    assert_close(actual, results_and_gradients(token_by_token, inputs, position))


@pytest.mark.parametrize("is_delta_rule", [False, True])
def test_a_single_token_continues_from_a_state(is_delta_rule):
    inputs = random_inputs(is_delta_rule) | {"position": POSITION}
    _, state = jax.jit(token_by_token)(**{name: x[:, :-1] for name, x in inputs.items()})
    actual = jax.jit(chunked)(**{name: x[:, -1:] for name, x in inputs.items()}, state=state)
    (outputs, last_state), _ = expected(is_delta_rule)
    assert_close(actual, (outputs[:, -1:], last_state))


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 5e-6), (jnp.bfloat16, 3e-2)])
def test_a_whole_chunk_stays_accurate_with_like_keys_and_after_strong_decay(dtype, tolerance):
    position = np.arange(128)[None]
    inputs = random_inputs(True, position.shape)
    inputs["keys"][:, :, 0] = inputs["keys"][:, :1, 0]
    inputs["rate"][..., 0] = 0.99
    inputs["log_decay"][:, :100, 2] = -97.3
    rounded = {name: inputs[name].astype(dtype) for name in ("queries", "keys", "values")}
    outputs, state = jax.jit(linear_recurrence)(**inputs | rounded, position=position)
    assert outputs.dtype == dtype
    assert state.dtype == jnp.float32

    desired, _ = jax.jit(token_by_token)(position, **inputs)
    errors_by_head = np.linalg.norm(np.float32(outputs - desired)[0], axis=(0, 2))
    np.testing.assert_array_less(
        errors_by_head / np.linalg.norm(desired[0], axis=(0, 2)), tolerance
    )


def test_every_float32_matmul_of_both_passes_asks_for_full_precision():
    gradient = jax.grad(lambda inputs: chunked(POSITION, **inputs)[0].sum())
    text = jax.jit(gradient).lower(random_inputs(True)).as_text()
    matmuls = re.findall(r"dot_general.*", text)
    assert matmuls
    assert all("HIGHEST" in matmul for matmul in matmuls)


def test_a_convolution_stays_inside_each_example_and_continues_from_its_history():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(*POSITION.shape, 3)).astype(np.float32)
    taps = rng.normal(size=(4, 3)).astype(np.float32)
    desired = np.zeros_like(x)
    for (row, token), place in np.ndenumerate(POSITION):
        seen = x[row, token - min(place, 3) : token + 1]
        desired[row, token] = (seen * taps[-len(seen) :]).sum(0)

    convolve = jax.jit(causal_convolution)
    first, history = convolve(x[:, :2], taps, POSITION[:, :2])
    rest, history = convolve(x[:, 2:], taps, POSITION[:, 2:], history)
    assert_close(np.concatenate([first, rest], axis=1), desired)
    np.testing.assert_array_equal(history, x[:, -3:])
