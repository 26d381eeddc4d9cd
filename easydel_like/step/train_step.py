"""The train step: one pure function, compiled once, for `train` and `plan` alike."""

import dataclasses
from collections.abc import Hashable
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float

from easydel_core import noise
from easydel_core.lora import Tensors, Tree
from easydel_core.precision import precision_for
from easydel_like.assembly.spec import AdapterRoom
from easydel_like.batching.batch import Batch, BatchShape
from easydel_like.objectives.batch import TokenBatch
from easydel_like.runtime.chips import compiler_options
from easydel_like.runtime.reuse import reused
from easydel_like.step.dials import Dials
from easydel_like.step.forward import (
    Normalizers,
    Totals,
    forward,
    normalizers_of,
    only_micro_batch,
    share_of_loss,
    token_batch,
    with_mismatch_means,
)
from easydel_like.step.inputs import PassWeights
from easydel_like.step.job import Job
from easydel_like.step.other_weights import OtherWeights, abstract_others, bind
from easydel_like.step.state import TrainState, shardings
from easydel_like.step.updater import UpdateMetrics, Updater


class StepMetrics(NamedTuple):
    """What one update measured, still on the devices."""

    totals: Totals
    normalizers: Normalizers
    update: UpdateMetrics


class _Shared(NamedTuple):
    """What every micro-batch of an update reads."""

    weights: PassWeights
    normalizers: Normalizers


@dataclasses.dataclass(frozen=True)
class TrainStep:
    """One optimiser update of a job, for batches of one shape."""

    job: Job
    shape: BatchShape
    total_steps: int

    def __call__(
        self, state: TrainState, frozen: Tree, others: OtherWeights, batch: Batch
    ) -> tuple[TrainState, StepMetrics]:
        """Starts an update, and returns before the devices finish it. It donates `state`."""
        # Through `jit`, since a `Compiled` refuses int4 arguments on jax 0.10's CPU.
        with jax.set_mesh(self.job.mesh):
            return self._jitted(state, frozen, others, batch, self.dials)

    def compile(self) -> jax.stages.Compiled:
        """Compiles from shapes alone. Calls to the step then reuse the result."""
        with jax.set_mesh(self.job.mesh):
            return self._jitted.lower(*self.abstract_inputs, self.dials).compile()

    def train_step(
        self,
        state: TrainState,
        frozen: Tree,
        others: OtherWeights,
        batch: Batch,
        dials: Dials | None = None,
    ) -> tuple[TrainState, StepMetrics]:
        """The pure function: gradients over all micro-batches, then one optimiser update."""
        dials = dials or self.dials
        job = self.job.with_dials(dials.objective)
        seed = noise.fold(jnp.asarray(dials.seed), state.step)
        micro_batches = token_batch(job, batch, self.shape.group_size, seed)
        normalizers = normalizers_of(job, micro_batches)
        weights = PassWeights.of(job, state.trained, frozen, others)
        with precision_for(job.model.dtype):
            micro_batches = with_mismatch_means(
                job,
                weights.params(weights.trained),
                weights.others,
                micro_batches,
                batch.mismatched,
            )
            step = dataclasses.replace(self, job=job)
            grads, totals = step._gradients(_Shared(weights, normalizers), micro_batches)
        state, of_update = Updater(job, dials)(state, grads)
        return state, StepMetrics(totals, normalizers, of_update)

    def _gradients(self, shared: _Shared, micro_batches: TokenBatch) -> tuple[Tensors, Totals]:
        """Returns the gradient of the update's loss, and its metrics."""
        if self.shape.micro_batches == 1:
            return self._micro_batch_gradients(shared, only_micro_batch(micro_batches))
        is_filled = (micro_batches.segment_ids > 0).any((1, 2))
        # The balance loss needs all replicas' tokens together in each micro-batch.
        if self.job.mesh.shape["dp"] == 1 or self.job.aux_loss_coefficient:
            return self._accumulate(shared, micro_batches, is_filled)

        def in_replica(
            shared: _Shared, own: TokenBatch, is_filled: Array
        ) -> tuple[Tensors, Totals]:
            grads, totals = self._accumulate(shared, own, is_filled)
            return lax.psum(grads, "dp"), lax.all_gather(totals, "dp").joined()

        # Replicas accumulate alone, and all-reduce their gradients once.
        return jax.shard_map(
            in_replica,
            in_specs=(PartitionSpec(), PartitionSpec(None, "dp"), PartitionSpec()),
            out_specs=PartitionSpec(),
            axis_names={"dp"},
            check_vma=False,
        )(shared, micro_batches, is_filled)

    def _accumulate(
        self, shared: _Shared, micro_batches: TokenBatch, is_filled: Bool[Array, " micro_batches"]
    ) -> tuple[Tensors, Totals]:
        """Adds up gradients in float32, holding one micro-batch's activations at a time."""

        def add(total: Tensors, batch: TokenBatch) -> tuple[Tensors, Totals]:
            grads, totals = self._micro_batch_gradients(shared, batch)
            return optax.tree.add(total, grads), totals

        def add_if_filled(
            total: Tensors, inputs: tuple[TokenBatch, Array]
        ) -> tuple[Tensors, Totals]:
            batch, has_tokens = inputs
            traced_once = jax.jit(add)
            _, shapes = traced_once.eval_shape(total, batch)
            return lax.cond(
                has_tokens, traced_once, lambda total, _: (total, shapes.neutral()), total, batch
            )

        zeros = optax.tree.zeros_like(shared.weights.trained, jnp.float32)
        if self.shape.has_spare_rows:
            grads, each = lax.scan(add_if_filled, zeros, (micro_batches, is_filled))
        else:
            grads, each = lax.scan(add, zeros, micro_batches)
        return grads, each.joined()

    def _micro_batch_gradients(self, shared: _Shared, batch: TokenBatch) -> tuple[Tensors, Totals]:
        def loss(trained: Tensors) -> tuple[Float[Array, ""], Totals]:
            models = bind(self.job, shared.weights.params(trained), shared.weights.others)
            totals = forward(self.job, models, batch)
            return share_of_loss(totals.metrics, shared.normalizers), totals

        return jax.grad(loss, has_aux=True)(shared.weights.trained)

    @cached_property
    def dials(self) -> Dials:
        return Dials.of(self.job, self.total_steps)

    @cached_property
    def updater(self) -> Updater:
        return Updater(self.job, self.dials)

    @property
    def abstract_state(self) -> TrainState:
        return self.updater.abstract_state

    @cached_property
    def stored_state(self) -> TrainState:
        """The state's shapes in a checkpoint, where the adapter has no padding."""
        if not self.job.spec.room.ranks:
            return self.abstract_state
        spec = dataclasses.replace(self.job.spec, room=AdapterRoom())
        return Updater(dataclasses.replace(self.job, spec=spec), self.dials).abstract_state

    @property
    def abstract_inputs(self) -> tuple[TrainState, Tree, OtherWeights, Batch]:
        job = self.job
        frozen = job.spec.abstract.frozen
        return self.abstract_state, frozen, abstract_others(job), self.shape.abstract(job.mesh)

    @property
    def program_key(self) -> Hashable:
        """Steps that are equal in this are one compiled program."""
        shapes = tuple(x.shape for x in self.job.spec.abstract.trained.values())
        has_dropout = self.job.spec.adapter_values.dropout is not None
        return self.updater.program_key, self.shape, shapes, has_dropout

    @cached_property
    def _jitted(self) -> jax.stages.Wrapped:
        def program() -> jax.stages.Wrapped:
            return jax.jit(
                partial(TrainStep.train_step, self),
                donate_argnums=0,
                out_shardings=(shardings(self.abstract_state), self.updater.replicated),
                compiler_options=compiler_options(self.job.mesh),
            )

        return reused(("step", self.program_key), program)
