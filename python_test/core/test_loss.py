import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from easydel_core import UserError
from easydel_core.linear_loss import linear_cross_entropy
from easydel_core.loss import (
    TokenLoss,
    compute_weighted_cross_entropy_and_accuracy,
    next_token_targets,
)
from easydel_core.mesh import make_mesh


def problem(batch=4, length=70, width=32, vocabulary=1101):
    rng = np.random.default_rng(0)
    x, table = rng.normal(size=(batch, length, width)), rng.normal(size=(vocabulary, width)) / 4
    targets = np.where(
        rng.random((batch, length)) < 0.3,
        (x @ table.T).argmax(-1),
        rng.integers(vocabulary, size=length),
    )
    weights = rng.choice([0.0, 0.0, 1.0, 3.0], size=(batch, length))
    return (
        x.astype("float32"),
        table.astype("float32"),
        targets.astype("int32"),
        weights.astype("float32"),
    )


def plain(x, table, targets, weights, smoothing=0.0, z_loss=0.0, cap=None):
    logits = cap * jnp.tanh(x @ table.T / cap) if cap else x @ table.T
    labels = optax.smooth_labels(jax.nn.one_hot(targets, len(table)), smoothing)
    losses = (
        optax.softmax_cross_entropy(logits, labels) + z_loss * jax.nn.logsumexp(logits, -1) ** 2
    )
    return (weights * losses).sum(), logits


@pytest.mark.parametrize("pallas", [False, True])
@pytest.mark.parametrize(
    ("sizes", "smoothing", "z_loss", "cap"),
    [((1, 1, 1, 1), 0, 0, None), ((1, 2, 2, 2), 0.1, 0.01, 3.0), ((2, 4, 1, 1), 0.1, 0, None)],
)
def test_value_and_gradients_equal_the_plain_loss(pallas, sizes, smoothing, z_loss, cap):
    x, table, targets, weights = problem()

    def ours(x, table):
        total, scores = linear_cross_entropy(
            x,
            table,
            targets,
            weights,
            TokenLoss(smoothing, z_loss),
            soft_cap=cap,
            pallas=pallas,
            chunk_tokens=128,
        )
        return total / 7, scores

    with jax.set_mesh(make_mesh(sizes, jax.devices()[: np.prod(sizes)])):
        (total, scores), grads = jax.jit(jax.value_and_grad(ours, (0, 1), has_aux=True))(x, table)
    (expected, logits), expected_grads = jax.value_and_grad(plain, (0, 1), has_aux=True)(
        x, table, targets, weights, smoothing, z_loss, cap
    )
    np.testing.assert_allclose(total * 7, expected, rtol=1e-5)
    for got, right in zip(grads, expected_grads, strict=True):
        np.testing.assert_allclose(got * 7, right, atol=1e-4)
    counted = weights != 0
    np.testing.assert_array_equal(scores.correct, counted & (logits.argmax(-1) == targets))
    entropy = jax.scipy.special.entr(jax.nn.softmax(logits)).sum(-1)
    np.testing.assert_allclose(scores.entropy, counted * entropy, atol=1e-4)


def test_a_transposed_table_is_refused():
    x, table, targets, weights = problem()
    with pytest.raises(UserError, match=r"table \(32, 1101\).*\[vocabulary, width\]"):
        linear_cross_entropy(x, table.T, targets, weights)


def test_many_bfloat16_chunks_give_the_gradient_of_one():
    x, table, targets, weights = problem(length=512, vocabulary=64)

    def gradient(chunk):
        def loss(table):
            return linear_cross_entropy(
                x.astype(jnp.bfloat16), table, targets, weights, chunk_tokens=chunk
            )[0]

        return jax.grad(loss)(table)

    np.testing.assert_allclose(gradient(8), gradient(2048), atol=1e-3)


def compiled(argnums, length=4096, vocabulary=32768):
    targets, weights = jnp.zeros((2, length), jnp.int32), jnp.ones((2, length))
    loss = jax.grad(
        lambda x, table: linear_cross_entropy(x, table, targets, weights, chunk_tokens=64)[0],
        argnums,
    )
    return jax.jit(loss).lower(jnp.zeros((2, length, 8)), jnp.zeros((vocabulary, 8)))


def test_all_logits_never_exist_at_once():
    assert (
        compiled((0, 1)).compile().memory_analysis().temp_size_in_bytes < 2 * 4096 * 32768 * 4 / 20
    )


def test_a_frozen_head_costs_one_matmul_less():
    assert [compiled(argnums).as_text().count("dot_general") for argnums in (0, (0, 1))] == [2, 3]


def test_unsupervised_tokens_are_not_projected():
    x, table, targets, weights = problem(batch=1, length=64)
    weights = (np.arange(64) % 8 == 0).astype("float32")[None]
    x = np.where(weights[..., None] == 0, np.nan, x)
    gradient = jax.grad(
        lambda table: linear_cross_entropy(x, table, targets, weights, chunk_tokens=8)[0]
    )(table)
    assert np.isfinite(gradient).all()


def test_a_position_takes_the_weight_of_the_next_token():
    # A prompt of two, an answer that ends in EOS = pad = 2, a second example, and padding.
    labels = jnp.array([[-100, -100, 0, 2, 7, 8, 2, 2]])
    targets, weights = next_token_targets(labels, jnp.array([[1, 1, 1, 1, 2, 2, 2, 0]]))
    np.testing.assert_array_equal(weights[0], [0, 1, 1, 0, 1, 1, 0, 0])
    np.testing.assert_array_equal(targets[0][weights[0] > 0], [0, 2, 8, 2])


@pytest.mark.parametrize("factor", [None, 5.0, "NUM_REAL_TARGET_TOKENS", "NUM_TOTAL_TARGET_TOKENS"])
def test_t5x_loss_is_the_divergence_from_the_smoothed_target(factor):
    x, table, targets, weights = problem(vocabulary=11)
    logits = x @ table.T
    q = np.where(np.eye(11)[targets] == 1, 0.9, 0.1 / 10)
    z_term = 0.01 * jax.nn.logsumexp(logits, -1) ** 2
    losses = (q * (np.log(q) - jax.nn.log_softmax(logits))).sum(-1) + z_term
    divisor = {
        None: 1,
        "NUM_REAL_TARGET_TOKENS": weights.sum(),
        "NUM_TOTAL_TARGET_TOKENS": targets.size,
    }.get(factor, 5)
    accuracy = (weights * (logits.argmax(-1) == targets)).sum() / weights.sum()
    expected = (
        (weights * losses).sum() / divisor,
        (weights * z_term).sum() / divisor,
        weights.sum(),
        accuracy,
    )
    got = compute_weighted_cross_entropy_and_accuracy(logits, targets, weights, 0.1, 0.01, factor)
    np.testing.assert_allclose(got, expected, rtol=1e-5)


def test_no_weight_gives_zero_and_not_nan():
    got = compute_weighted_cross_entropy_and_accuracy(
        jnp.ones((1, 2, 3)),
        jnp.zeros((1, 2), int),
        jnp.zeros((1, 2)),
        loss_normalizing_factor="AVERAGE_PER_SEQUENCE",
    )
    np.testing.assert_array_equal(got, [0, 0, 0, 0])
