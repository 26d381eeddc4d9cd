"""Adds up an objective's gradient over any number of calls, before its divisors are known."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from easydel_core import noise
from easydel_core.errors import UserError
from easydel_core.lora import Tensors, Tree
from easydel_core.precision import precision_for
from easydel_like.batching.batch import Batch, BatchShape
from easydel_like.data.example import WEIGHT
from easydel_like.objectives.batch import Numbers
from easydel_like.reporting.callback import Record
from easydel_like.runtime.chips import compiler_options
from easydel_like.step.dials import seed_of
from easydel_like.step.forward import (
    Normalizers,
    Totals,
    forward,
    loss_terms,
    normalizers_of,
    only_micro_batch,
    require_normalizers,
    token_batch,
)
from easydel_like.step.inputs import PassWeights
from easydel_like.step.job import Job
from easydel_like.step.other_models import OtherModels
from easydel_like.step.other_weights import OtherWeights, bind
from easydel_like.step.records import totals_record
from easydel_like.step.scoring import log_probs_in_order
from easydel_like.step.state import TrainState, shardings

Sums = dict[str, Tensors]  # the gradient of each term of the loss, not yet divided
Measured = tuple[Totals, Normalizers]


class Accumulator:
    """One objective's gradient since the last update.

    Each term of the loss has a sum of its own, since each has its own divisor.
    """

    def __init__(self, job: Job, others: OtherModels) -> None:
        if job.uses_mismatches:
            raise UserError(
                "KTO estimates its KL over a whole update, which a Learner does not see at once. "
                "Set kto_loss_type: apo_zero_unpaired, or use a Trainer."
            )
        self.job = job
        self.others = others
        self.sums: Sums = {}
        self._measured: list[Measured] = []
        self._add = jax.jit(
            partial(_add_gradients, job),
            static_argnums=0,
            donate_argnums=1,
            compiler_options=compiler_options(job.mesh),
        )
        self._terms: list[str] | None = None

    def add(
        self, state: TrainState, frozen: Tree, batch: Batch, shape: BatchShape, number: int
    ) -> np.ndarray:
        """Adds one micro-batch, and returns its log-probabilities. `number` seeds its dropout."""
        inputs = (state, frozen, self.others.weights, batch, np.int32(number))
        with jax.set_mesh(self.job.mesh):
            if self._terms is None:
                _, (totals, _), _ = self._add.eval_shape(shape.group_size, {}, *inputs)
                self._terms = list(loss_terms(totals.metrics))
            self.sums = self.sums or {name: _zeros_like(state.trained) for name in self._terms}
            self.sums, *results = self._add(shape.group_size, self.sums, *inputs)
        measured, log_probs = jax.device_get(results)
        self._measured.append(measured)
        return log_probs

    def finish(self) -> tuple[list[tuple[Tensors, np.float32]], Record]:
        """Returns each term's sum with its factor, and the metrics. It then starts again."""
        each = jax.tree.map(lambda *parts: np.array(parts, np.float64), *self._measured)
        totals = each[0].joined()
        divisors = {name: float(np.sum(each[1][name])) for name in self.sums}
        terms = loss_terms(totals.metrics)
        scaled = [
            (self.sums[name], np.float32(terms[name] / divisor if divisor else 0))
            for name, divisor in divisors.items()
        ]
        means = {x: dataclasses.replace(totals.metrics[x], weight=divisors[x]) for x in divisors}
        self.clear()
        return scaled, totals_record(self.job, totals._replace(metrics={**totals.metrics, **means}))

    def clear(self) -> None:
        self.sums = {}
        self._measured = []


def _zeros_like(trained: Tensors) -> Tensors:
    return {name: jnp.zeros(x.shape, jnp.float32, device=x.sharding) for name, x in trained.items()}


def _add_gradients(
    job: Job,
    group_size: int,
    sums: Sums,
    state: TrainState,
    frozen: Tree,
    others: OtherWeights,
    batch: Batch,
    number: Int[Array, ""],
) -> tuple[Sums, Measured, Float[Array, "rows length"]]:
    seed = noise.fold(noise.fold(jnp.asarray(seed_of(job.config)), state.step), number)
    micro_batches = token_batch(job, batch, group_size, seed)
    # Weights may have either sign, so the divisors count tokens as if there were none.
    unweighted = Numbers({name: x for name, x in micro_batches.numbers.items() if name != WEIGHT})
    normalizers = normalizers_of(job, dataclasses.replace(micro_batches, numbers=unweighted))
    rows = only_micro_batch(micro_batches)
    weights = PassWeights.of(job, state.trained, frozen, others)

    def terms(trained: Tensors) -> tuple[Any, Any]:
        models = bind(job, weights.params(trained), weights.others)
        totals = forward(job, models, rows)
        require_normalizers(totals.metrics, normalizers)
        log_probs = jnp.zeros_like(rows.mask)
        if not job.arch.gives_score:
            log_probs = log_probs_in_order(models.policy(rows))
        values = {
            name: jnp.asarray(totals.metrics[name].total) for name in loss_terms(totals.metrics)
        }
        return values, (totals, log_probs)

    with precision_for(job.model.dtype):
        values, pullback, (totals, log_probs) = jax.vjp(terms, weights.trained, has_aux=True)
        added = {}
        for name, total in sums.items():
            [grads] = pullback({term: jnp.float32(term == name) for term in values})
            added[name] = optax.tree.add(total, grads)
    homes = shardings(job.spec.abstract.trained)
    added = {name: jax.lax.with_sharding_constraint(x, homes) for name, x in added.items()}
    replicated = NamedSharding(job.mesh, PartitionSpec())
    measured, log_probs = jax.lax.with_sharding_constraint(
        ((totals, normalizers), log_probs), replicated
    )
    return added, measured, log_probs
