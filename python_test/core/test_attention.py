import jax
import jax.numpy as jnp
import numpy as np
import pytest

from easydel_core import UserError
from easydel_core.attention import AttentionKernel, Gap, attention
from easydel_core.kernels import flash
from easydel_core.kernels.blocks import Queries, live_blocks, unmasked_blocks
from easydel_core.kernels.ring import balanced_order
from easydel_core.mesh import make_mesh
from easydel_like.models.tokens import Tokens


def packed(rows):
    position = np.array([np.concatenate([np.arange(n) for n in lengths]) for lengths in rows])
    return np.broadcast_to(np.arange(position.shape[1]), position.shape), position


def operands(shape, heads, kv_heads, depth=16):
    rng = np.random.default_rng(0)
    return [
        rng.normal(size=(*shape, n, depth)).astype("float32") / 2
        for n in (heads, kv_heads, kv_heads, heads)
    ]


def textbook(q, k, v, position, window, cap, sinks=None):
    example = np.cumsum(position == 0, axis=1)
    gap = np.arange(q.shape[1])[:, None] - np.arange(q.shape[1])
    mask = (example[:, :, None] == example[:, None]) & (gap >= 0) & (gap < (window or 10**9))
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], axis=2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k)
    scores = cap * jnp.tanh(scores / cap) if cap else scores
    weights = jnp.exp(scores) * mask[:, None]
    unseen = 0 if sinks is None else jnp.exp(sinks)[:, None, None]
    return jnp.einsum("bhqk,bkhd->bqhd", weights / (weights.sum(-1, keepdims=True) + unseen), v)


def with_gradients(function, *arrays):
    *inputs, cotangent = arrays

    def both(*inputs):
        out, pull = jax.vjp(function, *inputs)
        return out, *pull(cotangent)

    return jax.jit(both)(*inputs)


def mesh_of(sizes):
    return jax.set_mesh(make_mesh(sizes, jax.devices()[: np.prod(sizes)]))


KERNELS = [
    ("vanilla", False),
    ("flash", False),
    ("ring", False),
    ("flash", True),
    ("splash", True),
    ("ring", True),
]


@pytest.mark.parametrize(("mechanism", "pallas"), KERNELS)
@pytest.mark.parametrize(
    ("sizes", "heads", "window", "windowed", "cap"),
    [
        ((1, 1, 1, 1), (4, 2), None, True, None),
        ((1, 1, 4, 2), (4, 2), 37, True, 2.0),
        ((1, 2, 2, 2), (3, 1), 37, False, None),
    ],
)
def test_values_and_gradients_equal_the_textbook(
    mechanism, pallas, sizes, heads, window, windowed, cap
):
    index, position = packed([[150, 1, 1, 149], [5, 290, 6]])
    inputs = operands(index.shape, *heads)
    kernel = AttentionKernel(mechanism, pallas, 128, 128)
    options = {"window": window, "windowed": jnp.array(windowed), "soft_cap": cap}
    with mesh_of(sizes):
        got = with_gradients(
            lambda *qkv: attention(*qkv, index, position, kernel, **options), *inputs
        )
    expected = with_gradients(
        lambda *qkv: textbook(*qkv, position, window if windowed else None, cap), *inputs
    )
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


@pytest.mark.parametrize(
    ("mechanism", "pallas", "sizes"),
    [
        ("vanilla", False, (1, 1, 1, 1)),
        ("flash", False, (1, 1, 1, 1)),
        ("splash", True, (1, 2, 2, 1)),
        ("ring", True, (1, 2, 2, 2)),
    ],
)
def test_sinks_and_narrow_values_equal_the_textbook(mechanism, pallas, sizes):
    index, position = packed([[100, 1, 49], [5, 145]])
    q, k, v, cotangent = operands(index.shape, 4, 2)
    inputs = (q, k, v[..., :8], np.float32([2.5, -1.0, 0.0, 4.0]), cotangent[..., :8])
    kernel = AttentionKernel(mechanism, pallas, 128, 128)

    def ours(q, k, v, sinks):
        return attention(q, k, v, index, position, kernel, window=37, soft_cap=2.0, sinks=sinks)

    with mesh_of(sizes):
        got = with_gradients(ours, *inputs)
    expected = with_gradients(lambda q, k, v, s: textbook(q, k, v, position, 37, 2.0, s), *inputs)
    for result, right in zip(got, expected, strict=True):
        np.testing.assert_allclose(result, right, atol=2e-5)


@pytest.mark.parametrize("pallas", [False, True])
def test_a_ring_in_balanced_order_drops_the_same_weights_as_vanilla(pallas):
    index, position = packed([[40, 24]])
    q, k, v, cotangent = operands(index.shape, 4, 2)
    seeds = np.random.default_rng(1).integers(2**31, size=index.shape, dtype="int32")

    def run(kernel, order, rate):
        def function(*qkv):
            tokens = [x[:, order] for x in (*qkv, index, position)]
            return attention(*tokens, kernel, dropout=rate, seeds=seeds[:, order])[
                :, np.argsort(order)
            ]

        return with_gradients(function, q, k, v, cotangent)

    expected = run(AttentionKernel("vanilla"), np.arange(64), 0.3)
    assert not np.allclose(expected[0], textbook(q, k, v, position, None, None), atol=0.01)
    with mesh_of((1, 1, 2, 4)):
        got = run(AttentionKernel("ring", pallas), balanced_order(64, 4), 0.3)
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


@pytest.mark.parametrize(
    ("mechanism", "pallas", "sizes", "window"),
    [
        ("flash", False, (1, 1, 1, 1), 150),
        ("splash", True, (1, 1, 1, 1), None),
        ("ring", True, (1, 1, 1, 2), 150),
    ],
)
def test_answers_that_share_a_prompt_see_it_and_themselves(mechanism, pallas, sizes, window):
    prompt, first, second = np.split(np.arange(600), [140, 420])
    index = np.arange(600)[None]
    is_second = index >= second[0]
    gap = Gap(np.where(is_second, first[0], 0), np.where(is_second, second[0], 0))
    position = index - (gap.end - gap.start)
    inputs = operands(index.shape, 2, 1)

    def each_alone(*qkv):
        def alone(answer):
            own = np.r_[prompt, answer]
            return textbook(*(x[:, own] for x in qkv), position[:, own], window, None)

        return jnp.concatenate([alone(first), alone(second)[:, len(prompt) :]], axis=1)

    def together(*qkv):
        kernel = AttentionKernel(mechanism, pallas, 128, 128)
        return attention(*qkv, index, position, kernel, window=window, gap=gap)

    with mesh_of(sizes):
        got = with_gradients(together, *inputs)
    for ours, theirs in zip(got, with_gradients(each_alone, *inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


@pytest.mark.parametrize(("pallas", "window"), [(False, None), (False, 150), (True, 150)])
def test_pairs_that_share_a_prefix_see_it_their_prompt_and_themselves(pallas, window):
    prefix, *parts, _ = np.split(np.arange(640), [130, 150, 290, 330, 370, 500, 560])
    prompt, chosen, rejected, next_prompt, next_chosen, next_rejected = parts
    sequences = [  # what each leaves out, and what it holds
        ([], [*prefix, *prompt, *chosen]),
        ([*prefix, *prompt], [*rejected]),
        ([*prefix], [*next_prompt, *next_chosen]),
        ([*prefix, *next_prompt], [*next_rejected]),
    ]
    segments, left_out, of_prefix = np.zeros((3, 1, 640), np.int32)
    for number, (shared, own) in enumerate(sequences):
        segments[0, own], left_out[0, own] = number + 1, len(shared)
        of_prefix[0, own] = len(prefix) * (number > 1)
    tokens = Tokens.of(segments, segments).sharing(left_out, of_prefix)
    inputs = operands(segments.shape, 2, 1)

    def each_alone(q, k, v):
        def alone(shared, own):
            whole = np.array(shared + own)
            qkv = (x[:, whole] for x in (q, k, v))
            return textbook(*qkv, np.arange(len(whole))[None], window, None)[:, len(shared) :]

        padding = v[:, 560:].repeat(2, axis=2)  # each such token sees itself
        return jnp.concatenate([*(alone(*each) for each in sequences), padding], axis=1)

    def together(*qkv):
        kernel = AttentionKernel("flash", pallas, 128, 128)
        return attention(*qkv, tokens.index, tokens.position, kernel, window=window, gap=tokens.gap)

    with mesh_of((1, 1, 1, 1)):
        got = with_gradients(together, *inputs)
    for ours, theirs in zip(got, with_gradients(each_alone, *inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


def test_keys_too_long_for_fast_memory_give_the_same_gradients(monkeypatch):
    monkeypatch.setattr(flash, "vmem_bytes", lambda: 0)
    index, position = packed([[50, 300]])
    inputs = operands(index.shape, 1, 1)
    kernel = AttentionKernel("flash", True, 128, 128)
    got = with_gradients(lambda *qkv: attention(*qkv, index, position, kernel), *inputs)
    expected = with_gradients(lambda *qkv: textbook(*qkv, position, None, None), *inputs)
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


def test_balanced_order_gives_every_device_the_same_causal_work():
    assert len(set((balanced_order(64, 4).reshape(4, -1) + 1).sum(1))) == 1


def test_blocks_across_packed_examples_are_not_computed():
    index, position = packed([[8, 8]])
    live = live_blocks(Queries(index - position, index, index), index, 4, 4)
    np.testing.assert_array_equal(live[0], np.kron(np.eye(2), np.tri(2)))


def test_only_blocks_below_the_diagonal_of_one_example_go_unmasked():
    index, position = packed([[8, 8]])
    unmasked = unmasked_blocks(Queries(index - position, index, index), index, 4, 4)
    np.testing.assert_array_equal(unmasked[0], np.kron(np.eye(2), np.tri(2, k=-1)))


def test_a_ring_passes_keys_on_and_never_gathers_them():
    index, position = packed([[64]])
    q, k, v, _ = operands(index.shape, 2, 2)
    with mesh_of((1, 1, 1, 4)):
        loss = jax.grad(
            lambda k: attention(q, k, v, index, position, AttentionKernel("ring")).sum()
        )
        text = str(jax.make_jaxpr(loss)(k))
    assert "ppermute" in text
    assert "all_gather" not in text


def test_memory_is_linear_in_length():
    def temporary_bytes(length):
        index, position = packed([[length]])
        x = jax.ShapeDtypeStruct((1, length, 2, 16), jnp.float32)
        loss = jax.grad(
            lambda *qkv: attention(*qkv, index, position, AttentionKernel("flash")).sum(), (0, 1, 2)
        )
        return jax.jit(loss).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(16384) < 4.5 * temporary_bytes(4096)


def test_a_block_that_pallas_cannot_use_is_refused():
    with pytest.raises(UserError, match="block_q is 100"):
        AttentionKernel("splash", pallas=True, block_q=100)


@pytest.mark.parametrize(("mechanism", "pallas"), KERNELS[1:])
def test_a_kernel_refuses_operands_that_do_not_match(mechanism, pallas):
    index, position = packed([[8]])
    q, k, v, _ = operands(index.shape, 4, 2)

    def trace(*qkv):
        kernel = AttentionKernel(mechanism, pallas)
        jax.eval_shape(lambda *qkv: attention(*qkv, index, position, kernel), *qkv)

    with pytest.raises(AssertionError, match="assert_type"):
        trace(q, k, v.astype(jnp.bfloat16))
    with pytest.raises(AssertionError, match="assert_is_divisible"):
        trace(q[:, :, :3], k, v)
