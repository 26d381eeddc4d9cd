"""From a batch of rows to a loss and the sums that metrics are made of."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from easydel_core import noise
from easydel_core.kernels.ring import balanced_order
from easydel_core.linear_loss import linear_cross_entropy
from easydel_core.lora import Tree
from easydel_core.loss import next_token_targets
from easydel_core.mesh import constrain, shards_of
from easydel_like.data import Batch
from easydel_like.models.model import run_module
from easydel_like.models.tokens import Tokens
from easydel_like.training.job import Job


class Pass(NamedTuple):
    """The rows of one forward pass; with a leading axis, of several."""

    tokens: Tokens
    targets: jax.Array
    weights: jax.Array


class Sums(NamedTuple):
    """Over tokens, not yet divided. They add across passes and hosts."""

    weight: jax.Array
    loss: jax.Array
    cross_entropy: jax.Array
    z_loss: jax.Array
    accuracy: jax.Array
    entropy: jax.Array
    tokens: jax.Array
    aux_loss: jax.Array  # weighted by `tokens`
    pairs: jax.Array  # of a query and a key that it sees, over all layers


def passes_of(job: Job, batch: Batch, seed: jax.Array | None = None) -> Pass:
    """The batch's arrays are [passes, rows, length]. A seed turns dropout on."""
    shape = batch.input_ids.shape
    ids, labels, segments = (x.reshape(-1, shape[-1]) for x in batch)
    seeds = None if seed is None else noise.fold(noise.fold(seed, jnp.arange(len(ids)))[:, None], jnp.arange(shape[-1]))
    rows = Pass(Tokens.of(ids, segments, seeds), *next_token_targets(labels, segments))  # type: ignore[arg-type]
    if job.model.config.execution.attention_kernel(False).mechanism == "ring":
        order = balanced_order(shape[-1], shards_of("length"))
        rows = jax.tree.map(lambda x: x[:, order], rows)
    return jax.tree.map(lambda x: constrain(x.reshape(shape), (None, "batch", "length")), rows)


def measure(job: Job, params: Tree, rows: Pass) -> tuple[Sums, jax.Array]:
    """The sums, of which `loss` and `aux_loss` have gradients, and each row's cross-entropy."""
    arch, weights, objective = job.arch, rows.weights, job.objective
    output = run_module(job.model.module, params, rows.tokens)
    loss, scores = linear_cross_entropy(
        output.hidden,
        output.head,
        rows.targets,
        weights,
        objective,
        soft_cap=arch.logit_soft_cap,
        pallas=job.model.config.execution.pallas_loss,
    )
    real = rows.tokens.example_length > 0
    tokens, seen = real.sum(dtype=jnp.float32), (rows.tokens.position + 1.0) * real
    sliding = arch.windowed_layers
    pairs = (arch.layers - sliding) * seen.sum() + sliding * jnp.minimum(seen, arch.window or 0).sum()
    figures = (scores.cross_entropy, objective.z_term(scores), scores.correct, scores.entropy)
    aux_loss = output.load.balance_loss() * tokens if job.aux_loss_coefficient else jnp.zeros(())
    sums = Sums(weights.sum(), loss, *((weights * x).sum() for x in figures), tokens, aux_loss, pairs)  # type: ignore[call-arg]
    return sums, (weights * scores.cross_entropy).sum(-1)
