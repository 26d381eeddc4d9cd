"""The output projection and the loss together, so that the tokens × vocabulary logits never exist at once.

The table stays split by rows across the mesh, and chunks of tokens come to it. That moves far less than gathering the
table, and its gradient needs no reduction. Supervised tokens are moved to the front, and chunks with none are skipped.
Each chunk's gradient is made beside its loss, so no projection is done twice.
"""

import dataclasses
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from easydel_core.errors import UserError
from easydel_core.kernels import fused_loss, logits
from easydel_core.kernels.logits import NO_ROW, Slopes, Summary
from easydel_core.loss import Objective, TokenScores
from easydel_core.mesh import layout, mesh_axes_in, pad_axis, per_device, round_up, shards_of
from easydel_core.precision import precision_for

LOGITS_PER_CHUNK = 2**25  # on each device
MOST_TOKENS_PER_CHUNK = 4096


@dataclasses.dataclass(frozen=True)
class _Settings:
    objective: Objective
    soft_cap: float | None
    pallas: bool
    chunk_tokens: int | None


def linear_cross_entropy(
    x: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    objective: Objective = Objective(),  # noqa: B008 (it is frozen)
    *,
    soft_cap: float | None = None,
    pallas: bool = False,
    chunk_tokens: int | None = None,
) -> tuple[jax.Array, TokenScores]:
    """The weighted sum of the loss of `x @ table.T`, and each token's scores, which are 0 where it has no weight.

    x: [batch, length, width]; table: [vocabulary, width]. Only the sum has a gradient, to x and the table.
    """
    x, table, targets, weights = map(jnp.asarray, (x, table, targets, weights))
    fits = x.ndim == 3 and table.shape[1:] == x.shape[2:]
    if not (fits and targets.shape == weights.shape == x.shape[:2]):
        raise UserError(
            f"x {x.shape}, table {table.shape}, targets {targets.shape} and weights "
            f"{weights.shape} must be [batch, length, width], [vocabulary, width], "
            "[batch, length] and [batch, length]."
        )
    if pallas:
        x, table = pad_axis(x, 2, fused_loss.LANES), pad_axis(table, 1, fused_loss.LANES)
    total, scores = _loss(x, table, targets, weights, _Settings(objective, soft_cap, pallas, chunk_tokens))
    return total, lax.stop_gradient(scores)


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def _loss(
    x: jax.Array, table: jax.Array, targets: jax.Array, weights: jax.Array, settings: _Settings
) -> tuple[jax.Array, TokenScores]:
    return _run(x, table, targets, weights, settings, of_x=False, of_table=False)[0]


def _forward(x: Any, table: Any, targets: Any, weights: Any, settings: _Settings) -> Any:
    return _run(x.value, table.value, targets.value, weights.value, settings, of_x=True, of_table=table.perturbed)


def _backward(_: _Settings, gradients: Any, cotangents: Any) -> Any:
    if isinstance(cotangents[0], jax.custom_derivatives.SymbolicZero):
        return None, None, None, None
    return *jax.tree.map(lambda gradient: (gradient * cotangents[0]).astype(gradient.dtype), gradients), None, None


_loss.defvjp(_forward, _backward, symbolic_zeros=True)


def _run(
    x: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    settings: _Settings,
    *,
    of_x: bool,
    of_table: bool,
) -> tuple[tuple[jax.Array, TokenScores], tuple[jax.Array | None, jax.Array | None]]:
    vocabulary = len(table)
    padded = pad_axis(table.astype(x.dtype), 0, shards_of("vocab"))
    tokens, rows = layout(targets.shape, ("batch", "length")), layout(padded.shape, ("vocab", None))
    local = partial(_on_device, settings, vocabulary, mesh_axes_in(*tokens), mesh_axes_in(*rows), of_x, of_table)
    vectors = PartitionSpec(*tokens, None)
    sharded = per_device(local, (vectors, rows, tokens, tokens), (tokens, vectors, rows))
    with precision_for(x.dtype):
        scores, d_x, d_table = sharded(x, padded, targets, weights)
    total = (weights * settings.objective(scores)).sum()
    return (total, scores), (d_x, d_table[:vocabulary].astype(table.dtype) if of_table else None)


def _on_device(
    settings: _Settings,
    vocabulary: int,
    token_axes: tuple[str, ...],
    row_axes: tuple[str, ...],
    of_x: bool,
    of_table: bool,
    x: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
) -> tuple[TokenScores, jax.Array | None, jax.Array | None]:
    kernel: Any = fused_loss if settings.pallas else logits
    objective, shape, rows = settings.objective, targets.shape, len(table)
    peers = tuple(axis for axis in token_axes if axis in row_axes)  # devices that pool their tokens
    first_row = lax.axis_index(row_axes) * rows if row_axes else 0
    valid = jnp.clip(vocabulary - first_row, 0, rows)
    table = pad_axis(table, 0, kernel.ROW_MULTIPLE)
    size = _chunk_size(targets.size, rows, math.prod(map(lax.axis_size, peers)), kernel.TOKEN_MULTIPLE, settings)
    order = jnp.argsort(weights.ravel() == 0, stable=True)

    def in_chunks(array: jax.Array) -> jax.Array:
        return pad_axis(array.reshape(-1, *array.shape[2:])[order], 0, size).reshape(-1, size, *array.shape[2:])

    def in_place(array: jax.Array) -> jax.Array:
        return array.reshape(-1, *array.shape[2:])[jnp.argsort(order)].reshape(*shape, *array.shape[2:])

    def compute(d_table: Any, x: jax.Array, targets: jax.Array, weights: jax.Array) -> tuple[Any, Any]:
        if peers:
            x, targets, weights = lax.all_gather((x, targets, weights), peers, tiled=True)
        z, summary = kernel.project(x, table, targets - first_row, valid, settings.soft_cap)
        scores = _scores(summary, targets, first_row, vocabulary, row_axes)
        d_x = None
        if of_x:
            slopes = Slopes(
                scores.lse,
                weights * (1 + 2 * objective.z_loss * scores.lse),
                weights * (1 - objective.smoothing),
                weights * (objective.smoothing / vocabulary),
            )
            d_x, d_table = kernel.backpropagate(
                z, x, table, targets - first_row, valid, slopes, settings.soft_cap, d_table
            )
            d_x = lax.psum_scatter(d_x, peers, tiled=True) if peers else d_x
            d_x = lax.psum(d_x, tuple(axis for axis in row_axes if axis not in peers))
        start = lax.axis_index(peers) * size if peers else 0
        own = (lax.dynamic_slice_in_dim(jnp.where(weights == 0, 0, field), start, size) for field in scores)
        return d_table, (TokenScores(*own), d_x)

    def skip(d_table: Any, x: jax.Array, targets: jax.Array, weights: jax.Array) -> tuple[Any, Any]:
        return d_table, (
            TokenScores(*[jnp.zeros(size)] * len(TokenScores._fields)),
            jnp.zeros_like(x) if of_x else None,
        )

    chunks = (in_chunks(x), in_chunks(targets), in_chunks(weights))
    needed = lax.pmax((chunks[2] != 0).any(-1).astype(jnp.int32), token_axes) > 0
    d_table, results = lax.scan(
        lambda d_table, chunk: lax.cond(chunk[0], compute, skip, d_table, *chunk[1:]),
        jnp.zeros(table.shape) if of_table else None,
        (needed, *chunks),
    )
    if d_table is not None:
        d_table = lax.psum(d_table[:rows], tuple(axis for axis in token_axes if axis not in peers))
    return *jax.tree.map(in_place, results), d_table  # type: ignore[return-value]


def _chunk_size(tokens: int, rows: int, peers: int, multiple: int, settings: _Settings) -> int:
    """Of one device's tokens."""
    pooled = settings.chunk_tokens or min(2 ** int(math.log2(LOGITS_PER_CHUNK / rows)), MOST_TOKENS_PER_CHUNK)
    return round_up(min(max(pooled // peers, 1), tokens), multiple // math.gcd(multiple, peers))


def _scores(
    summary: Summary, targets: jax.Array, first_row: Any, vocabulary: int, axes: tuple[str, ...]
) -> TokenScores:
    """Joins the summaries of all slices of the vocabulary."""
    peak = lax.pmax(summary.peak, axes)
    fade = jnp.exp(summary.peak - peak)
    parts = jnp.stack([summary.mass * fade, summary.moment * fade, summary.total, summary.target])
    mass, moment, total, target = lax.psum(parts, axes)
    best = lax.pmin(jnp.where(summary.peak == peak, summary.best + first_row, NO_ROW), axes)
    lse = peak + jnp.log(mass)
    return TokenScores(lse, target, total / vocabulary, (best == targets).astype(jnp.float32), lse - moment / mass)
