"""`log_probs_and_scores` against autodiff through whole logits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from easydel_core import make_mesh
from easydel_core.log_probs import log_probs_and_scores

RNG = np.random.default_rng(0)
X = RNG.normal(size=(4, 12, 16)).astype("float32")
TABLE = RNG.normal(size=(301, 16)).astype("float32")
TARGETS = RNG.integers(301, size=(4, 12))
MASK = (RNG.random((4, 12)) < 0.7).astype("float32")
SIGNS = np.array([1.0, -1.0, 0.0, 2.0])


def plain(x, table, soft_cap=None):
    logits = x @ table.T
    logits = soft_cap * jnp.tanh(logits / soft_cap) if soft_cap else logits
    return MASK * jnp.take_along_axis(jax.nn.log_softmax(logits), TARGETS[..., None], -1)[..., 0]


def sequence_loss(log_probs):
    """It is not linear, and its cotangent has both signs and zeros."""
    return jax.nn.log_sigmoid(0.05 * SIGNS * log_probs.sum(-1)).sum()


@pytest.mark.parametrize(
    ("mesh", "options"),
    [((2, 2, 1, 2), {"chunk_tokens": 16}), ((1, 4, 2, 1), {"pallas": True, "soft_cap": 5.0})],
)
@pytest.mark.parametrize("trained", [(0,), (0, 1)], ids=["frozen table", "trained table"])
def test_values_and_gradients_equal_those_of_whole_logits(mesh, options, trained):
    def ours(x, table):
        log_probs, _ = log_probs_and_scores(x, table, TARGETS, MASK, **options)
        return sequence_loss(log_probs), log_probs

    def expected(x, table):
        log_probs = plain(x, table, options.get("soft_cap"))
        return sequence_loss(log_probs), log_probs

    with jax.set_mesh(make_mesh(mesh)):
        got = jax.jit(jax.grad(ours, trained, has_aux=True))(X, TABLE)
    wanted = jax.grad(expected, trained, has_aux=True)(X, TABLE)
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(one, other, atol=2e-5)


def test_a_skipped_token_passes_no_infinite_cotangent_on():
    _, pull_back = jax.vjp(lambda x: log_probs_and_scores(x, TABLE, TARGETS, MASK)[0], X)
    [d_x] = pull_back(jnp.where(MASK == 0, jnp.inf, 1.0))
    np.testing.assert_allclose(d_x, jax.grad(lambda x: plain(x, TABLE).sum())(X), atol=2e-5)


def test_neither_the_logits_nor_a_frozen_tables_gradient_is_formed():
    x = jax.ShapeDtypeStruct((1, 2048, 256), jnp.float32)
    table = jax.ShapeDtypeStruct((16384, 256), jnp.float32)
    targets = np.zeros((1, 2048), int)

    def loss(x, table):
        return log_probs_and_scores(x, table, targets, targets + 1, chunk_tokens=16)[0].sum()

    memory = jax.jit(jax.grad(loss)).lower(x, table).compile().memory_analysis()
    logits_bytes = 4 * 2048 * 16384
    assert memory.temp_size_in_bytes < logits_bytes / 4
