"""The train step: one pure function, compiled once, for `train` and `plan` alike."""

import dataclasses
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from easydel_core import noise
from easydel_core.lora import Tensors, Tree, merge
from easydel_core.master import MasterWeight
from easydel_core.mesh import gather
from easydel_core.optimizers import GuardState, global_norm, recorded_metrics, tensor_norms
from easydel_core.precision import precision_for
from easydel_core.projection import field_axes
from easydel_like.data import Batch
from easydel_like.models.parameters import owner
from easydel_like.objectives.batch import TokenBatch
from easydel_like.runtime.chips import compiler_options
from easydel_like.step.feed import BatchShape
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
from easydel_like.step.frozen_rows import without_frozen_rows
from easydel_like.step.job import Job
from easydel_like.step.offload import streamed_update, tensor_in
from easydel_like.step.optimizer import optimizer_for, schedule_for
from easydel_like.step.other_weights import OtherWeights, abstract_others
from easydel_like.step.state import TrainState, shardings


class StepMetrics(NamedTuple):
    """What one update measured, still on the devices."""

    totals: Totals
    normalizers: Normalizers
    grad_norm: Float[Array, ""]
    tensor_norms: Tensors  # of each trained tensor's gradient; one for each layer of a stack
    learning_rate: Float[Array, ""]
    skipped: Int[Array, ""]  # updates so far whose gradient was not finite
    skipped_in_a_row: Int[Array, ""]
    optimizer_metrics: dict[str, Any]


class _Shared(NamedTuple):
    """What every micro-batch of an update reads."""

    trained: Tensors
    masters: Tensors  # the stored values of those that each layer casts for itself
    frozen: Tree
    others: OtherWeights
    normalizers: Normalizers

    def params(self, trained: Tensors) -> Tree:
        """Returns the policy's whole tree, whose gradients go to `trained`."""
        masters: Tree = {name: MasterWeight(x, trained[name]) for name, x in self.masters.items()}
        return merge(trained | masters, self.frozen)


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
            return self._jitted(state, frozen, others, batch)

    def compile(self) -> jax.stages.Compiled:
        """Compiles from shapes alone. Calls to the step then reuse the result."""
        mesh = self.job.mesh
        with jax.set_mesh(mesh):
            frozen = self.job.spec.abstract.frozen
            return self._jitted.lower(
                self.abstract_state, frozen, abstract_others(self.job), self.shape.abstract(mesh)
            ).compile()

    def train_step(
        self, state: TrainState, frozen: Tree, others: OtherWeights, batch: Batch
    ) -> tuple[TrainState, StepMetrics]:
        """The pure function: gradients over all micro-batches, then one optimiser update."""
        job = self.job
        run_seed = jnp.asarray(np.uint32(job.config.seed).view(np.int32))
        dropout_seed = noise.fold(run_seed, state.step)
        micro_batches = token_batch(job, batch, self.shape.group_size, dropout_seed)
        normalizers = normalizers_of(job, micro_batches)

        if others.reference and "ref_model" not in job.frozen_models:  # so that both round alike
            others = others._replace(reference=self._cast_for_compute(others.reference))
        cast = self._cast_for_compute(state.trained)
        shared = _Shared(cast, self._masters(state), frozen, others, normalizers)
        with precision_for(job.model.dtype):
            micro_batches = with_mismatch_means(
                job, shared.params(cast), others, micro_batches, batch.mismatched
            )
            grads, totals = self._gradients(shared, micro_batches)
        grads = without_frozen_rows(job.spec, optax.tree.cast_like(grads, state.trained))
        norms = tensor_norms(grads, job.spec.stacked)
        grad_norm = global_norm(norms)

        trained, opt_state = self._apply(grads, grad_norm, state)
        metrics = StepMetrics(
            totals=totals,
            normalizers=normalizers,
            grad_norm=grad_norm,
            tensor_norms=norms,
            learning_rate=jnp.asarray(self.schedule(state.step - state.opt_state.skipped)),
            skipped=opt_state.skipped,
            skipped_in_a_row=opt_state.skipped_in_a_row,
            optimizer_metrics=recorded_metrics(opt_state),
        )
        return TrainState(state.step + 1, trained, opt_state), metrics

    def _cast_for_compute(self, trained: Tensors) -> Tensors:
        """Casts the layers' matrices to their matmuls' dtype.

        One micro-batch's gradient of them then takes half the memory, and has lost nothing: a
        matmul made it in that dtype. Adapters are small, so they are gathered here too. Those of
        experts are not small, and each layer gathers its own.
        """
        job = self.job
        result = {}
        for name, tensor in trained.items():
            parameter, field = owner(name, job.spec.parameters)
            adds_up_slices = job.config.use_scan_mlp and parameter.is_in_feed_forward
            if parameter.is_projection and field != "magnitude" and not adds_up_slices:
                tensor = tensor.astype(job.model.dtype)
            if field and not parameter.experts:
                tensor = gather(tensor, field_axes(field, parameter.axes))
            result[name] = tensor
        return result

    def _masters(self, state: TrainState) -> Tensors:
        """Returns the whole stacks of matrices, of which a copy in another dtype would be large."""
        spec = self.job.spec
        return {
            name: tensor
            for name, tensor in state.trained.items()
            if name in spec.parameters
            and spec.stacked[name]
            and spec.parameters[name].is_projection
        }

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

        zeros = optax.tree.zeros_like(shared.trained, jnp.float32)
        if self.shape.has_spare_rows:
            grads, each = lax.scan(add_if_filled, zeros, (micro_batches, is_filled))
        else:
            grads, each = lax.scan(add, zeros, micro_batches)
        return grads, each.joined()

    def _micro_batch_gradients(self, shared: _Shared, batch: TokenBatch) -> tuple[Tensors, Totals]:
        def loss(trained: Tensors) -> tuple[Float[Array, ""], Totals]:
            totals = forward(self.job, shared.params(trained), shared.others, batch)
            return share_of_loss(totals.metrics, shared.normalizers), totals

        return jax.grad(loss, has_aux=True)(shared.trained)

    def _apply(
        self, grads: Tensors, grad_norm: Float[Array, ""], state: TrainState
    ) -> tuple[Tensors, GuardState]:
        def update(opt_state: GuardState) -> tuple[Tensors, GuardState]:
            updates, new_state = self.optimizer.update(
                grads, opt_state, state.trained, grad_norm=grad_norm
            )
            return optax.apply_updates(state.trained, updates), new_state  # type: ignore[return-value]

        if not self.offloads:
            return update(state.opt_state)
        homes = shardings(self.abstract_state.opt_state)
        return streamed_update(update, state.opt_state, homes, state.trained, ready=grad_norm)

    @cached_property
    def schedule(self) -> optax.Schedule:
        return schedule_for(self.job.config, self.total_steps)

    @cached_property
    def optimizer(self) -> optax.GradientTransformationExtraArgs:
        return optimizer_for(self.job, self.schedule)

    @property
    def offloads(self) -> bool:
        """Whether the optimiser's state lives in the host's memory."""
        is_tpu = self.job.mesh.devices.flat[0].platform == "tpu"
        return self.job.config.fsdp_offload_params and is_tpu

    @property
    def _replicated(self) -> NamedSharding:
        return NamedSharding(self.job.mesh, PartitionSpec())

    @cached_property
    def abstract_state(self) -> TrainState:
        """The state's shapes and shardings. A moment is sharded as its tensor is."""
        spec = self.job.spec
        trained = spec.abstract.trained

        def placed(path: jax.tree_util.KeyPath, x: jax.Array) -> jax.ShapeDtypeStruct:
            sharding: jax.sharding.Sharding = self._replicated
            name = tensor_in(path, trained)
            if name and trained[name].shape == x.shape:
                sharding = trained[name].sharding
                is_matrix = x.ndim - spec.stacked[name] > 1
                if self.offloads and is_matrix:
                    sharding = sharding.with_memory_kind("pinned_host")
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        opt_state = jax.tree.map_with_path(placed, jax.eval_shape(self.optimizer.init, trained))
        step = jax.ShapeDtypeStruct((), jnp.int32, sharding=self._replicated)
        return TrainState(step, trained, opt_state)  # type: ignore[arg-type]

    def initial_state(self, trained: Tensors) -> TrainState:
        """Returns the state before the first update."""
        wanted = shardings(self.abstract_state)
        start = jax.jit(
            lambda tensors: (jnp.zeros((), jnp.int32), self.optimizer.init(tensors)),
            out_shardings=(wanted.step, wanted.opt_state),
        )
        step, opt_state = start(trained)
        return TrainState(step, trained, opt_state)

    @cached_property
    def _jitted(self) -> jax.stages.Wrapped:
        return jax.jit(
            partial(TrainStep.train_step, self),
            donate_argnums=0,
            out_shardings=(shardings(self.abstract_state), self._replicated),
            compiler_options=compiler_options(self.job.mesh),
        )
