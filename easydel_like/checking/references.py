"""What each kernel should compute, in plain `jax.numpy` that autodiff differentiates."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange

from easydel_core import noise
from easydel_core.kernels.blocks import HEAD_STRIDE
from easydel_core.loss import TokenLoss
from easydel_core.mesh import constrain

QUERIES_AT_ONCE = 128


class Rows(NamedTuple):
    """For each token, [batch, length]."""

    place: jax.Array  # in its row
    start: jax.Array  # the place of its example's first token
    windowed: jax.Array
    seeds: jax.Array


def _capped(x: jax.Array, soft_cap: float | None) -> jax.Array:
    return x if soft_cap is None else soft_cap * jnp.tanh(x / soft_cap)


def attention(
    rows: Rows,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    sinks: jax.Array | None = None,
    *,
    window: int | None,
    soft_cap: float | None,
    dropout: float,
) -> dict[str, jax.Array]:
    """Masked softmax attention, a few queries at a time so that long rows fit in memory."""
    heads = q.shape[2]
    k, v = (jnp.repeat(x, heads // x.shape[2], axis=2) for x in (k, v))
    q, k, v = (constrain(x, ("batch", None, "heads", None)) for x in (q, k, v))
    rows = Rows(*(constrain(field, ("batch", None)) for field in rows))
    keys = rows.place[:, None, None, :]

    @jax.checkpoint
    def attend(chunk: tuple[jax.Array, Rows]) -> jax.Array:
        q, own = chunk
        own = Rows(*(field[:, None, :, None] for field in own))
        visible = (own.start <= keys) & (keys <= own.place)
        if window is not None:
            visible &= ~own.windowed | (own.place - keys < window)
        scores = _capped(jnp.einsum("bqhd,bkhd->bhqk", q, k), soft_cap)
        scores = jnp.where(visible, scores, -jnp.inf)
        if sinks is None:
            weights = jax.nn.softmax(scores)
        else:
            column = jnp.broadcast_to(sinks[:, None, None], (*scores.shape[:-1], 1))
            weights = jax.nn.softmax(jnp.concatenate([scores, column], axis=-1))[..., :-1]
        if dropout:
            seeds = own.seeds + jnp.arange(heads)[:, None, None] * HEAD_STRIDE
            weights *= noise.dropout_factor(seeds, keys, dropout)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v)

    def in_chunks(x: jax.Array) -> jax.Array:
        return rearrange(x, "b (chunks q) ... -> chunks b q ...", q=QUERIES_AT_ONCE)

    chunks = jax.lax.map(attend, jax.tree.map(in_chunks, (q, rows)))
    return {"output": rearrange(chunks, "chunks b q h d -> b (chunks q) h d")}


def decoding(
    position: jax.Array,
    q: jax.Array,
    stack: jax.Array,
    new: jax.Array,
    *,
    keys: tuple[int, int],
    values: tuple[int, int],
    soft_cap: float | None,
) -> dict[str, jax.Array]:
    """Attention of one token to a stack's last layer, whose slot for it is taken by `new`."""
    slots = jnp.arange(stack.shape[3])
    is_new = slots == position[:, None] % len(slots)
    entries = jnp.where(is_new[:, None, :, None], new.swapaxes(1, 2), stack[-1])
    entries = jnp.repeat(entries, q.shape[2] // entries.shape[1], axis=1)
    scores = _capped(jnp.einsum("bqhd,bhsd->bqhs", q, entries[..., slice(*keys)]), soft_cap)
    weights = jax.nn.softmax(scores, where=(slots <= position[:, None])[:, None, None])
    return {"output": jnp.einsum("bqhs,bhsd->bqhd", weights, entries[..., slice(*values)])}


def cross_entropy(
    labels: tuple[jax.Array, jax.Array],
    x: jax.Array,
    table: jax.Array,
    *,
    token_loss: TokenLoss,
    soft_cap: float | None,
) -> dict[str, jax.Array]:
    """The weighted sum of the loss from whole logits, and each token's cross-entropy."""
    targets, weights = labels
    logits = constrain(_capped(x @ table.T, soft_cap), (None, None, "vocab"))
    log_probabilities = jax.nn.log_softmax(logits)
    plain = -(jax.nn.one_hot(targets, len(table)) * log_probabilities).sum(-1)
    smoothed = (1 - token_loss.smoothing) * plain - token_loss.smoothing * log_probabilities.mean(
        -1
    )
    losses = smoothed + token_loss.z_loss * jax.nn.logsumexp(logits, -1) ** 2
    return {
        "output": (weights * losses).sum(),
        "token losses": jnp.where(weights == 0, 0, plain)[..., None],
    }


def experts(
    routing: tuple[jax.Array, jax.Array],
    x: jax.Array,
    gate: jax.Array,
    up: jax.Array,
    down: jax.Array,
) -> dict[str, jax.Array]:
    """Every expert on every token, weighted by its share, which is 0 where it was not chosen."""
    chosen, shares = routing
    weights = (jax.nn.one_hot(chosen, len(gate)) * shares[..., None]).sum(-2)
    gated = jax.nn.silu(jnp.einsum("bld,edf->blef", x, gate))
    hidden = gated * jnp.einsum("bld,edf->blef", x, up)
    return {"output": jnp.einsum("blef,efd->bld", hidden * weights[..., None], down)}


def delta_rule(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    log_decay: jax.Array,
    position: jax.Array,
    *,
    rate: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The gated delta rule, one token at a time. Returns the outputs and the last state."""
    batch, _, heads, value_dim = v.shape
    q, k = (jnp.repeat(x, heads // x.shape[2], axis=2) for x in (q, k))
    kept = jnp.where(position[..., None] > 0, jnp.exp(log_decay), 0)

    @jax.checkpoint
    def step(state: jax.Array, token: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        q, k, v, kept, rate = token
        state *= kept[..., None, None]
        error = v - (k[..., None] * state).sum(-2)
        state += k[..., None] * (rate[..., None] * error)[..., None, :]
        return state, (q[..., None] * state).sum(-2)

    state = jnp.zeros((batch, heads, k.shape[-1], value_dim))
    state = constrain(state, ("batch", "heads", None, None))
    state, outputs = jax.lax.scan(step, state, [x.swapaxes(0, 1) for x in (q, k, v, kept, rate)])
    return outputs.swapaxes(0, 1), state
