"""Scores tokens against an output head that is split by rows across the mesh.

The table stays where it is, and chunks of tokens come to it. That moves far less than gathering
the table would. For each chunk, a device

1. all-gathers the tokens of the devices that hold the table's other shards,
2. projects them onto its own shard,
3. all-reduces a few statistics of the logits into each token's scores, and
4. makes the gradients while it still has the logits, so that no projection is done twice.

Tokens that have weight are moved to the front, and chunks with none are skipped.
"""

import dataclasses
from functools import partial
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from easydel_core.kernels import fused_loss, logits
from easydel_core.kernels.logits import NO_ROW, GradientCoefficients, LogitStatistics, LossKernel
from easydel_core.loss import TokenLoss, TokenScores
from easydel_core.mesh import layout, mesh_axes_in, pad_axis, per_device, shards_of
from easydel_core.precision import precision_for
from easydel_core.token_chunks import MeshAxes, chunk_size, scan_chunks

TableGradient: TypeAlias = Float[Array, "rows width"] | None  # in float32; None if it is frozen


class Settings(NamedTuple):
    """The static arguments of `linear_cross_entropy`, and which gradients to make."""

    token_loss: TokenLoss
    soft_cap: float | None
    pallas: bool
    chunk_tokens: int | None
    needs_d_x: bool = False
    needs_d_table: bool = False

    @property
    def kernel(self) -> LossKernel:
        return fused_loss if self.pallas else logits


class _Chunk(NamedTuple):
    x: Float[Array, "tokens width"]
    targets: Int[Array, " tokens"]
    weights: Float[Array, " tokens"]


class _ChunkResult(NamedTuple):
    scores: TokenScores
    d_x: Float[Array, "tokens width"] | None


def scores_and_gradients(
    x: Float[Array, "batch length width"],
    table: Float[Array, "vocabulary width"],
    targets: Int[Array, "batch length"],
    weights: Float[Array, "batch length"],
    settings: Settings,
) -> tuple[TokenScores, Float[Array, "batch length width"] | None, TableGradient]:
    """Returns each token's scores, and the gradients of the weighted loss that `settings` needs.

    The table's gradient has extra rows at its end if the mesh does not divide the vocabulary.
    """
    padded = pad_axis(table.astype(x.dtype), 0, shards_of("vocab"))
    token_spec = layout(targets.shape, ("batch", "length"))
    table_spec = layout(padded.shape, ("vocab", None))
    x_spec = PartitionSpec(*token_spec, None)
    axes = MeshAxes(tokens=mesh_axes_in(*token_spec), rows=mesh_axes_in(*table_spec))
    sharded = per_device(
        partial(_on_device, settings, len(table), axes),
        in_specs=(x_spec, table_spec, token_spec, token_spec),
        out_specs=(token_spec, x_spec, table_spec),
    )
    with precision_for(x.dtype):
        return sharded(x, padded, targets, weights)


def _on_device(
    settings: Settings,
    vocabulary: int,
    axes: MeshAxes,
    x: Float[Array, "batch length width"],
    table: Float[Array, "rows width"],
    targets: Int[Array, "batch length"],
    weights: Float[Array, "batch length"],
) -> tuple[TokenScores, Float[Array, "batch length width"] | None, TableGradient]:
    """Sorts one device's tokens into chunks, scans over them, and restores their order."""
    rows = len(table)
    first_row = lax.axis_index(axes.rows) * rows if axes.rows else 0
    shard = _TableShard(
        settings=settings,
        vocabulary=vocabulary,
        axes=axes,
        first_row=first_row,
        valid_rows=jnp.clip(vocabulary - first_row, 0, rows),
        table=pad_axis(table, 0, settings.kernel.ROW_MULTIPLE),
    )
    size = chunk_size(
        targets.size, rows, axes, settings.chunk_tokens, settings.kernel.TOKEN_MULTIPLE
    )
    zeros = jnp.zeros(shard.table.shape) if settings.needs_d_table else None
    tokens = _Chunk(x, targets, weights)
    d_table, results = scan_chunks(shard.score, shard.skip, zeros, tokens, weights, size, axes)
    if d_table is not None:
        d_table = lax.psum(d_table[:rows], axes.tokens_only)
    return results.scores, results.d_x, d_table


@dataclasses.dataclass(frozen=True, eq=False)
class _TableShard:
    """One device's rows of the table, and what it does with a chunk of tokens."""

    settings: Settings
    vocabulary: int
    axes: MeshAxes
    first_row: Int[Array, ""] | int
    valid_rows: Int[Array, ""]
    table: Float[Array, "rows width"]

    def score(self, d_table: TableGradient, chunk: _Chunk) -> tuple[TableGradient, _ChunkResult]:
        """Scores a chunk, and adds its share to `d_table`."""
        kernel = self.settings.kernel
        soft_cap = self.settings.soft_cap
        size = len(chunk.x)
        if self.axes.both:
            chunk = lax.all_gather(chunk, self.axes.both, tiled=True)
        local_targets = chunk.targets - self.first_row
        chunk_logits, statistics = kernel.project(
            chunk.x, self.table, local_targets, self.valid_rows, soft_cap
        )
        scores = self._all_reduce(statistics, chunk.targets)
        d_x = None
        if self.settings.needs_d_x:
            coefficients = self._coefficients(scores, chunk.weights)
            d_x, d_table = kernel.backpropagate(
                chunk_logits,
                chunk.x,
                self.table,
                local_targets,
                self.valid_rows,
                coefficients,
                soft_cap,
                d_table,
            )
            if self.axes.both:
                d_x = lax.psum_scatter(d_x, self.axes.both, tiled=True)
            d_x = lax.psum(d_x, self.axes.rows_only)
        start = lax.axis_index(self.axes.both) * size if self.axes.both else 0

        def own_part(score: Array) -> Array:
            return lax.dynamic_slice_in_dim(jnp.where(chunk.weights == 0, 0, score), start, size)

        return d_table, _ChunkResult(jax.tree.map(own_part, scores), d_x)

    def skip(self, d_table: TableGradient, chunk: _Chunk) -> tuple[TableGradient, _ChunkResult]:
        """Returns what `score` would for a chunk that has no weight."""
        zeros = jnp.zeros(len(chunk.x))
        scores = TokenScores(*(zeros for _ in TokenScores._fields))
        d_x = jnp.zeros_like(chunk.x) if self.settings.needs_d_x else None
        return d_table, _ChunkResult(scores, d_x)

    def _all_reduce(self, own: LogitStatistics, targets: Int[Array, " tokens"]) -> TokenScores:
        """Joins the statistics of all shards of the vocabulary."""
        max_logit = lax.pmax(own.max_logit, self.axes.rows)
        rescale = jnp.exp(own.max_logit - max_logit)
        sums = [
            own.sum_exp * rescale,
            own.sum_exp_times_logit * rescale,
            own.sum_logits,
            own.target_logit,
        ]
        # The four sums share one all-reduce.
        sum_exp, sum_exp_times_logit, sum_logits, target_logit = lax.psum(
            jnp.stack(sums), self.axes.rows
        )
        candidate = jnp.where(own.max_logit == max_logit, own.argmax + self.first_row, NO_ROW)
        argmax = lax.pmin(candidate, self.axes.rows)
        lse = max_logit + jnp.log(sum_exp)
        return TokenScores(
            lse=lse,
            target_logit=target_logit,
            mean_logit=sum_logits / self.vocabulary,
            correct=(argmax == targets).astype(jnp.float32),
            entropy=lse - sum_exp_times_logit / sum_exp,
        )

    def _coefficients(
        self, scores: TokenScores, weights: Float[Array, " tokens"]
    ) -> GradientCoefficients:
        """Differentiates the weighted `TokenLoss` with respect to the logits."""
        token_loss = self.settings.token_loss
        return GradientCoefficients(
            lse=scores.lse,
            of_softmax=weights * (1 + 2 * token_loss.z_loss * scores.lse),
            of_target=weights * (1 - token_loss.smoothing),
            of_all=weights * (token_loss.smoothing / self.vocabulary),
        )
