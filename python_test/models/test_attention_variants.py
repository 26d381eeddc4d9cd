"""Each variant of attention against the same maths written out for one example, in NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict

from easydel_core.token_ring import TokenRing
from easydel_like import Attention, UserError
from easydel_like.models.execution import Execution
from easydel_like.models.mixers.latent_attention import LatentAttention
from easydel_like.models.rope import Rope, make_rope, rotate
from easydel_like.models.scope import Scope
from easydel_like.models.tokens import Tokens

LENGTH = 7
WIDTH = 10
HEADS = 2
ROPE = Rope((0.9, 0.2))
LATENT = LatentAttention(
    HEADS,
    HEADS,
    9,
    rope=dataclasses.replace(ROPE, interleaved=True),
    query_rank=6,
    kv_rank=5,
    rope_dim=4,
    value_head_dim=3,
)


def scope_for(mixer, tokens, **private):
    execution = Execution(kernels="xla", attn_mechanism="vanilla")
    return Scope(tokens, execution, values=mixer.values(mixer, tokens), **private)


def whole_row(length):
    ones = jnp.ones((1, length), jnp.int32)
    return Tokens.of(ones, ones)


def random_weights(mixer, x):
    declared = {}
    jax.eval_shape(lambda: mixer(scope_for(mixer, whole_row(LENGTH), _declared=declared), x, None))
    rng = np.random.default_rng(0)
    return {path: rng.normal(0, 0.5, p.shape).astype("float32") for path, p in declared.items()}


def turned(x, first, second):
    """Turns the features `first` with `second`, as complex numbers. `x` is [length, heads, d]."""
    angles = np.arange(len(x))[:, None, None] * np.array(ROPE.frequencies)
    pairs = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles)
    x = x.copy()
    x[..., first] = pairs.real
    x[..., second] = pairs.imag
    return x


def mixed(q, k, v, sinks=-np.inf):
    scores = np.einsum("qhd,khd->qkh", q, k) / np.sqrt(q.shape[-1])
    weights = np.exp(scores) * np.tri(LENGTH)[..., None]
    weights /= weights.sum(1, keepdims=True) + np.exp(sinks)
    return np.einsum("qkh,khd->qhd", weights, v).reshape(LENGTH, -1)


def in_heads(x):
    return x.reshape(LENGTH, HEADS, -1)


def gated_reference(w, x):
    q, k, v = (in_heads(x @ w[f"{name}_proj/kernel"]) for name in "qkv")
    if "gate_proj/kernel" in w:
        gate = x @ w["gate_proj/kernel"]
    else:
        gate = q[..., 6:].reshape(LENGTH, -1)
    q, k = (turned(part[..., :6], [0, 1], [2, 3]) for part in (q, k))
    return mixed(q, k, v, w.get("sinks", -np.inf)) / (1 + np.exp(-gate)) @ w["o_proj/kernel"]


def latent_reference(w, x):
    def normed(name, y):
        return w[f"{name}/scale"] * y / np.sqrt((y**2).mean(-1, keepdims=True) + 1e-6)

    if "q_proj/kernel" in w:
        q = x @ w["q_proj/kernel"]
    else:
        q = normed("q_a_layernorm", x @ w["q_a_proj/kernel"]) @ w["q_b_proj/kernel"]
    compressed = x @ w["kv_a_proj_with_mqa/kernel"]
    expanded = in_heads(normed("kv_a_layernorm", compressed[:, :5]) @ w["kv_b_proj/kernel"])
    k = np.concatenate([expanded[..., :5], compressed[:, None, 5:].repeat(HEADS, 1)], -1)
    q, k = (turned(part, [5, 7], [6, 8]) for part in (in_heads(q), k))
    return mixed(q, k, expanded[..., 5:]) @ w["o_proj/kernel"]


@pytest.mark.parametrize(
    ("mixer", "reference"),
    [
        (Attention(HEADS, HEADS, 6, rope=ROPE, output_gate="q_proj"), gated_reference),
        (
            Attention(HEADS, HEADS, 6, rope=ROPE, output_gate="gate_proj", sinks=True),
            gated_reference,
        ),
        (LATENT, latent_reference),
        (dataclasses.replace(LATENT, query_rank=None), latent_reference),
    ],
)
def test_a_prompt_and_a_decoded_token_equal_the_reference(mixer, reference):
    x = np.random.default_rng(1).normal(size=(1, LENGTH, WIDTH)).astype("float32")
    weights = random_weights(mixer, x)

    @jax.jit
    def run(params):
        cache = mixer.init_cache(1, LENGTH + 2, WIDTH, jnp.float32)
        results = []
        for part in (np.s_[:, :-1], np.s_[:, -1:]):
            tokens = jax.tree.map(lambda field, part=part: field[part], whole_row(LENGTH))
            scope = scope_for(mixer, tokens, _params=params, _is_generating=True)
            y, cache = mixer(scope, x[part], cache)
            cache = TokenRing(cache.array[None], jnp.int32(0))  # as the one layer of a stack
            results.append(y[0])
        return jnp.concatenate(results)

    got = run(unflatten_dict(weights, sep="/"))
    np.testing.assert_allclose(got, reference(weights, x[0]), atol=2e-5)


def test_the_latent_cache_does_not_grow_with_the_heads():
    cache = jax.eval_shape(lambda: LATENT.init_cache(1, 1, WIDTH, jnp.float32))
    assert cache.array.size == LATENT.rope_dim + LATENT.kv_rank


@pytest.mark.parametrize(
    ("change", "cause"), [({"kv_heads": 1}, "num_key_value_heads"), ({"clip_qkv": 1.0}, "clip_qkv")]
)
def test_latent_attention_refuses_what_it_cannot_honour(change, cause):
    with pytest.raises(UserError, match=cause):
        dataclasses.replace(LATENT, **change)


def test_the_gradient_of_an_interleaved_rotation_turns_back():
    tokens = whole_row(LENGTH)
    x = np.random.default_rng(0).normal(size=(1, LENGTH, HEADS, 4)).astype("float32")

    def squared_norm(x):
        tables = LATENT.rope.tables(tokens.position, tokens.example_length)
        return jnp.square(rotate(x, tables, 3.0, True)).sum()

    np.testing.assert_allclose(jax.jit(jax.grad(squared_norm))(x), 18 * x, atol=1e-4)


@pytest.mark.parametrize("kind", ["cpu", "TPU v4"])
@pytest.mark.parametrize("depth", [6, 10])
def test_each_device_turns_pairs_as_complex_numbers(monkeypatch, kind, depth):
    monkeypatch.setattr("easydel_like.models.rope.device_kind", lambda: kind)
    tokens, frequencies = whole_row(LENGTH), (1.0, 0.3, 0.1)
    x = np.random.default_rng(0).normal(size=(1, LENGTH, HEADS, depth)).astype("float32")
    angles = np.arange(LENGTH)[:, None, None] * np.array(frequencies)
    turned = (x[..., :3] + 1j * x[..., 3:6]) * np.exp(1j * angles)
    tables = Rope(frequencies).tables(tokens.position, tokens.example_length)
    expected = 2 * np.concatenate([turned.real, turned.imag, x[..., 6:]], -1)
    np.testing.assert_allclose(rotate(x, tables, 2.0, False), expected, atol=1e-4)


def test_proportional_rope_takes_its_exponents_over_the_whole_head():
    fields = {"rope_type": "proportional", "rope_theta": 256.0, "partial_rotary_factor": 0.25}
    assert make_rope(fields, 16, 64).frequencies == (1.0, 0.5, 0, 0, 0, 0, 0, 0)
