"""The generalised Jensen-Shannon divergence between two models, without either one's logits.

As in `sharded_loss`, both heads stay in their shards and chunks of tokens come to them. The
student's gradients are made in the forward pass, while a chunk's logits are at hand.
"""

import dataclasses
import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float

from easydel_core.kernels.common import MASKED, capped, dot_transposed, through_cap
from easydel_core.kernels.logits import TOKEN_MULTIPLE
from easydel_core.mesh import layout, mesh_axes_in, pad_axis, per_device, shards_of
from easydel_core.precision import precision_for
from easydel_core.token_chunks import MeshAxes, chunk_size, scan_chunks

Logits = Float[Array, "tokens rows"]
TableGradient = Float[Array, "rows width"] | None


class Factors(NamedTuple):
    """The logits `x @ table.T`, not yet multiplied."""

    x: Float[Array, "batch length width"]
    table: Float[Array, "vocabulary width"]


class _Settings(NamedTuple):
    beta: float
    student_cap: float | None
    teacher_cap: float | None
    chunk_tokens: int | None
    needs_d_x: bool = False
    needs_d_table: bool = False


class _Chunk(NamedTuple):
    student: Float[Array, "tokens width"]
    teacher: Float[Array, "tokens teacher_width"]
    weights: Float[Array, " tokens"]


class _ChunkResult(NamedTuple):
    weighted: Float[Array, " tokens"]  # each token's divergence, times its weight
    d_x: Float[Array, "tokens width"] | None


def linear_divergence(
    student: Factors,
    teacher: Factors,
    weights: Float[Array, "batch length"],
    beta: float,
    *,
    student_cap: float | None = None,
    teacher_cap: float | None = None,
    chunk_tokens: int | None = None,
) -> Float[Array, ""]:
    """Computes the weighted sum of the tokens' divergences, a chunk of tokens at a time.

    With the teacher's distribution P, the student's Q and M = beta * P + (1 - beta) * Q, a token's
    divergence is `beta * KL(P, M) + (1 - beta) * KL(Q, M)`. As in TRL, the ends are special cases:
    a beta of 0 gives KL(P, Q), and 1 gives KL(Q, P).

    Args:
      student: The logits that get a gradient.
      teacher: Logits over the same vocabulary. Their width may differ.
      weights: Each position's weight. Positions of weight 0 are skipped.
      beta: From 0 to 1.
      student_cap: The soft cap on the student's logits, if it has one.
      teacher_cap: That on the teacher's.
      chunk_tokens: How many tokens' logits exist at once. By default it follows the vocabulary.
    """
    student, teacher, weights = jax.tree.map(jnp.asarray, (student, teacher, weights))
    settings = _Settings(beta, student_cap, teacher_cap, chunk_tokens)
    return _total(student.x, student.table, lax.stop_gradient(teacher), weights, settings)


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def _total(x: Array, table: Array, teacher: Factors, weights: Array, settings: _Settings) -> Array:
    total, _ = _total_and_gradients(Factors(x, table), teacher, weights, settings)
    return total


def _forward(
    x: CustomVJPPrimal,
    table: CustomVJPPrimal,
    teacher: tuple[CustomVJPPrimal, CustomVJPPrimal],
    weights: CustomVJPPrimal,
    settings: _Settings,
) -> tuple[Array, tuple[Array | None, TableGradient]]:
    settings = settings._replace(needs_d_x=True, needs_d_table=table.perturbed)
    of_teacher = Factors(*(factor.value for factor in teacher))
    return _total_and_gradients(Factors(x.value, table.value), of_teacher, weights.value, settings)


def _backward(
    _settings: _Settings, gradients: tuple[Array, TableGradient], d_total: Array | SymbolicZero
) -> tuple[Array | None, Array | None, None, None]:
    if isinstance(d_total, SymbolicZero):
        return None, None, None, None
    d_x, d_table = jax.tree.map(lambda part: (part * d_total).astype(part.dtype), gradients)
    return d_x, d_table, None, None


_total.defvjp(_forward, _backward, symbolic_zeros=True)


def _total_and_gradients(
    student: Factors, teacher: Factors, weights: Array, settings: _Settings
) -> tuple[Array, tuple[Array | None, TableGradient]]:
    vocabulary = len(student.table)

    def padded(logits: Factors) -> Factors:
        table = logits.table.astype(logits.x.dtype)
        return Factors(logits.x, pad_axis(table, 0, shards_of("vocab")))

    inputs = (padded(student), padded(teacher), weights)
    token_spec = layout(weights.shape, ("batch", "length"))
    table_spec = layout(inputs[0].table.shape, ("vocab", None))
    specs = Factors(PartitionSpec(*token_spec, None), table_spec)  # type: ignore[arg-type]
    axes = MeshAxes(tokens=mesh_axes_in(*token_spec), rows=mesh_axes_in(*table_spec))
    sharded = per_device(
        partial(_on_device, settings, vocabulary, axes),
        in_specs=(specs, specs, token_spec),
        out_specs=(token_spec, specs.x, table_spec),
    )
    with precision_for(student.x.dtype):
        weighted, d_x, d_table = sharded(*inputs)
    if d_table is not None:
        d_table = d_table[:vocabulary].astype(student.table.dtype)
    return weighted.sum(), (d_x, d_table)


def _on_device(
    settings: _Settings,
    vocabulary: int,
    axes: MeshAxes,
    student: Factors,
    teacher: Factors,
    weights: Float[Array, "batch length"],
) -> tuple[Array, Array | None, TableGradient]:
    rows = len(student.table)
    first_row = lax.axis_index(axes.rows) * rows if axes.rows else 0
    is_real = first_row + jnp.arange(rows) < vocabulary
    shard = _Shard(settings, axes, is_real, student.table, teacher.table)
    size = chunk_size(weights.size, 2 * rows, axes, settings.chunk_tokens, TOKEN_MULTIPLE)
    zeros = jnp.zeros(student.table.shape) if settings.needs_d_table else None
    tokens = _Chunk(student.x, teacher.x, weights)
    d_table, results = scan_chunks(shard.score, shard.skip, zeros, tokens, weights, size, axes)
    if d_table is not None:
        d_table = lax.psum(d_table, axes.tokens_only)
    return results.weighted, results.d_x, d_table


@dataclasses.dataclass(frozen=True, eq=False)
class _Shard:
    """One device's rows of both heads, and what it does with a chunk of tokens."""

    settings: _Settings
    axes: MeshAxes
    is_real: Bool[Array, " rows"]  # false for the rows that pad the vocabulary
    student: Float[Array, "rows width"]
    teacher: Float[Array, "rows teacher_width"]

    def score(self, d_table: TableGradient, chunk: _Chunk) -> tuple[TableGradient, _ChunkResult]:
        settings = self.settings
        if self.axes.both:
            chunk = lax.all_gather(chunk, self.axes.both, tiled=True)
        logits = capped(dot_transposed(chunk.student, self.student), settings.student_cap)
        of_teacher = capped(dot_transposed(chunk.teacher, self.teacher), settings.teacher_cap)
        terms, d_logits = self._terms(self._log_softmax(of_teacher), self._log_softmax(logits))
        weighted = self._to_owners(terms.sum(-1) * chunk.weights)
        if not settings.needs_d_x:
            return d_table, _ChunkResult(weighted, None)

        d_logits = through_cap(d_logits * chunk.weights[:, None], logits, settings.student_cap)
        d_logits = d_logits.astype(chunk.student.dtype)
        if d_table is not None:
            d_table += jnp.einsum(
                "tv,td->vd", d_logits, chunk.student, preferred_element_type=jnp.float32
            )
        return d_table, _ChunkResult(weighted, self._to_owners(d_logits @ self.student))

    def skip(self, d_table: TableGradient, chunk: _Chunk) -> tuple[TableGradient, _ChunkResult]:
        d_x = jnp.zeros_like(chunk.student) if self.settings.needs_d_x else None
        return d_table, _ChunkResult(jnp.zeros(len(chunk.weights)), d_x)

    def _terms(self, log_p: Logits, log_q: Logits) -> tuple[Logits, Logits]:
        """Returns each row's term of the divergence, and its gradient by the student's logits."""
        beta = self.settings.beta
        p = jnp.exp(log_p)
        q = jnp.exp(log_q)
        if beta == 0:
            return p * (log_p - log_q), q - p
        if beta == 1:
            terms = of_student = q * (log_q - log_p)
        else:
            log_m = jnp.logaddexp(log_p + math.log(beta), log_q + math.log1p(-beta))
            of_student = (1 - beta) * q * (log_q - log_m)
            terms = beta * p * (log_p - log_m) + of_student
        return terms, of_student - q * self._sum_over_vocabulary(of_student)

    def _log_softmax(self, logits: Logits) -> Logits:
        logits = jnp.where(self.is_real, logits, MASKED)
        shifted = logits - lax.pmax(logits.max(-1, keepdims=True), self.axes.rows)
        return shifted - jnp.log(self._sum_over_vocabulary(jnp.exp(shifted)))

    def _sum_over_vocabulary(self, values: Logits) -> Float[Array, "tokens 1"]:
        return lax.psum(values.sum(-1, keepdims=True), self.axes.rows)

    def _to_owners(self, shares: Float[Array, "tokens ..."]) -> Float[Array, "own ..."]:
        """Adds up the shards' shares for each token, on the device that the token came from."""
        if self.axes.both:
            shares = lax.psum_scatter(shares, self.axes.both, tiled=True)
        return lax.psum(shares, self.axes.rows_only)
