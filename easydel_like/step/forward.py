"""The forward pass that training and evaluation share: from a batch to the objective's metrics."""

import dataclasses
from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from easydel_core import noise
from easydel_core.errors import UserError
from easydel_core.kernels.ring import balanced_order
from easydel_core.lora import Tree
from easydel_core.loss import next_token_targets, ratio
from easydel_core.mesh import constrain, shards_of
from easydel_like.assembly.spec import ModelSpec
from easydel_like.batching.batch import Batch
from easydel_like.models.architecture import allows_reordering, mixing_flops
from easydel_like.models.tokens import Tokens
from easydel_like.objectives.batch import Numbers, TokenBatch
from easydel_like.objectives.models import Models
from easydel_like.objectives.protocol import ComparesMismatches, Mean
from easydel_like.step.job import Job
from easydel_like.step.other_weights import OtherWeights, bind

AUX_LOSS = "aux_loss"
Normalizers = Mapping[str, ArrayLike]


class Workload(NamedTuple):
    """How much a batch holds, whatever the objective."""

    tokens: Float[Array, ""]
    supervised_tokens: Float[Array, ""]
    mixing_flops: Float[Array, ""]  # forward, in all mixers, apart from their linear modules
    image_tokens: Float[Array, ""] | None = None


class Totals(NamedTuple):
    """What a forward pass measures. Those of micro-batches and hosts can be joined."""

    metrics: Mapping[str, Mean]
    workload: Workload

    def joined(self) -> "Totals":
        """Returns the totals of several passes, whose own lie along the arrays' first axis."""
        metrics = OrderedDict((name, mean.joined()) for name, mean in self.metrics.items())
        return Totals(metrics, jax.tree.map(lambda parts: parts.sum(0), self.workload))

    def neutral(self) -> "Totals":
        """Returns the totals of a pass over no tokens."""
        metrics = OrderedDict((name, mean.neutral()) for name, mean in self.metrics.items())
        return Totals(metrics, jax.tree.map(lambda _: jnp.float32(0), self.workload))


def token_batch(
    job: Job, batch: Batch, group_size: int, seed: Int[Array, ""] | None = None
) -> TokenBatch:
    """Shifts the labels, and orders each row as attention needs it. A seed turns dropout on."""
    shape = batch.input_ids.shape  # [micro_batches, rows, length]
    length = shape[-1]
    flat = jax.tree.map(
        lambda x: x.reshape(-1, length), batch._replace(mismatched=None, patches=None)
    )
    seeds = None
    if seed is not None:
        row_seeds = noise.fold(seed, jnp.arange(len(flat.input_ids)))
        seeds = noise.fold(row_seeds[:, None], jnp.arange(length))
    tokens = Tokens.of(flat.input_ids, flat.segment_ids, seeds)._replace(image=flat.image)
    if flat.shared_lengths is not None:
        tokens = tokens.sharing(flat.shared_lengths, flat.prefix_lengths)
    targets, mask = next_token_targets(flat.labels, flat.segment_ids)
    rows = TokenBatch(tokens, targets, mask, flat.segment_ids, Numbers(flat.extras), group_size)
    is_ring = job.model.config.execution.attention_kernel().mechanism == "ring"
    if is_ring and all(map(allows_reordering, job.architectures)):
        order = balanced_order(length, shards_of("length"))
        rows = jax.tree.map(lambda x: x[:, order], rows)
    rows = jax.tree.map(lambda x: constrain(x.reshape(shape), (None, "batch", "length")), rows)
    return dataclasses.replace(rows, tokens=rows.tokens._replace(patches=batch.patches))


def only_micro_batch(batch: TokenBatch) -> TokenBatch:
    return jax.tree.map(lambda x: x[0], batch)


def with_mismatch_means(
    job: Job, params: Tree, others: OtherWeights, batch: TokenBatch, mismatched: Batch | None
) -> TokenBatch:
    """Adds to an update's numbers what the objective measures on all of its mismatches."""
    objective = job.objective
    if mismatched is None or not isinstance(objective, ComparesMismatches):
        return batch

    def measure(rows: TokenBatch) -> Mapping[str, Mean]:
        return objective.mismatch_metrics(bind(job, params, others), rows)

    numbers = Numbers(batch.numbers)
    for name, each in jax.lax.map(measure, token_batch(job, mismatched, group_size=1)).items():
        mean = each.joined()
        numbers[name] = jnp.full_like(batch.mask, ratio(mean.total, mean.weight))
    return dataclasses.replace(batch, numbers=numbers)


def forward(job: Job, models: Models, batch: TokenBatch) -> Totals:
    """Runs the objective on one micro-batch, and adds the routers' loss where it is asked for."""
    metrics = _checked(job.objective.loss(models, batch), job)
    workload = _workload(job.spec, batch)
    if job.aux_loss_coefficient:
        loads = [prediction.output.load for prediction in models.policy.predictions]
        balance = jnp.stack([load.balance_loss() for load in loads if load is not None]).mean()
        metrics[AUX_LOSS] = Mean(
            balance * workload.tokens, workload.tokens, job.aux_loss_coefficient
        )
    return Totals(metrics, workload)


def normalizers_of(job: Job, batch: TokenBatch) -> Normalizers:
    """Returns what each term of the loss is divided by, over a whole update."""
    normalizers = dict(job.objective.normalizers(batch))
    if job.aux_loss_coefficient:
        normalizers[AUX_LOSS] = (batch.tokens.example_length > 0).sum()
    return normalizers


def loss_terms(metrics: Mapping[str, Mean]) -> dict[str, float]:
    """Returns the coefficient of each metric that is minimised."""
    others = {name: mean.coefficient for name, mean in metrics.items() if mean.coefficient}
    return {"loss": 1.0} | others


def require_normalizers(metrics: Mapping[str, Mean], normalizers: Normalizers) -> None:
    if missing := sorted(loss_terms(metrics).keys() - normalizers.keys()):
        raise UserError(
            f"The objective minimises {missing[0]!r}, but its normalizers has no such key. Return "
            "that metric's weight over the whole update there."
        )


def share_of_loss(metrics: Mapping[str, Mean], normalizers: Normalizers) -> Float[Array, ""]:
    """Returns one micro-batch's part of the update's loss: its sums over the update's weights."""
    require_normalizers(metrics, normalizers)
    shares = (
        coefficient * ratio(jnp.asarray(metrics[name].total), jnp.asarray(normalizers[name]))
        for name, coefficient in loss_terms(metrics).items()
    )
    return sum(shares, start=jnp.zeros(()))


def _checked(metrics: object, job: Job) -> OrderedDict[str, Mean]:
    """Returns the metrics as float32 scalars. JAX keeps the order of this kind of dict alone."""
    method = f"{type(job.objective).__name__}.loss"
    if not isinstance(metrics, Mapping) or "loss" not in metrics:
        raise UserError(f"{method} must return a dict such as {{'loss': Mean(total, weight)}}.")
    checked = OrderedDict()
    for name, mean in metrics.items():
        if not isinstance(mean, Mean) or jnp.ndim(mean.total) or jnp.ndim(mean.weight):
            raise UserError(
                f"{method} gives {name!r} as something other than a Mean of two scalars. Sum over "
                "the micro-batch, and return Mean(total, weight)."
            )
        checked[name] = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), mean)
    return checked


def _workload(spec: ModelSpec, batch: TokenBatch) -> Workload:
    is_real = batch.tokens.example_length > 0
    context = (batch.tokens.position + 1.0) * is_real
    flops = mixing_flops(spec.arch, context).sum()
    image = batch.tokens.image
    image_tokens = None if image is None else (image.slot >= 0).sum(dtype=jnp.float32)
    return Workload(is_real.sum(dtype=jnp.float32), batch.mask.sum(), flops, image_tokens)
