"""The train step: one pure function, compiled once, for `train` and `plan` alike."""

import dataclasses
import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from easydel_core import noise
from easydel_core.lora import Tensors, Tree, merge
from easydel_core.loss import ratio
from easydel_core.mesh import gather
from easydel_core.optimizers import global_norm, recorded_metrics, tensor_norms
from easydel_core.precision import precision_for
from easydel_core.projection import field_axes
from easydel_like.data import Batch
from easydel_like.models.parameters import owner
from easydel_like.training.chips import compiler_options
from easydel_like.training.feed import BatchShape
from easydel_like.training.job import Job
from easydel_like.training.objective import Pass, Sums, measure, passes_of
from easydel_like.training.offload import streamed, tensor_in
from easydel_like.training.optimizer import optimizer_for, schedule_for


class TrainState(NamedTuple):
    step: jax.Array  # updates so far; it is also the position in the data and the key to dropout
    trained: Tensors
    opt_state: Any


class StepMetrics(NamedTuple):
    sums: Sums
    grad_norm: jax.Array
    tensor_norms: Tensors
    learning_rate: jax.Array
    skipped: jax.Array
    skipped_in_a_row: jax.Array
    recorded: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class TrainStep:
    job: Job
    shape: BatchShape
    total_steps: int

    def train_step(self, state: TrainState, frozen: Tree, batch: Batch) -> tuple[TrainState, StepMetrics]:
        job = self.job
        passes = passes_of(job, batch, noise.fold(jnp.asarray(np.uint32(job.config.seed).view(np.int32)), state.step))
        totals = passes.weights.sum(), (passes.tokens.example_length > 0).sum()

        def loss(trained: Tensors, frozen: Tree, totals: tuple[jax.Array, ...], rows: Pass) -> tuple[jax.Array, Sums]:
            """This pass's share of the update's loss: its sum over the whole update's weight."""
            sums = measure(job, merge(trained, frozen), rows)[0]
            return ratio(sums.loss, totals[0]) + job.aux_loss_coefficient * ratio(sums.aux_loss, totals[1]), sums

        shared = (self._staged(state.trained), frozen, totals)
        with precision_for(job.model.dtype):
            grads, sums = self._summed(jax.grad(loss, has_aux=True), shared, passes)
        grads = optax.tree.cast_like(grads, state.trained)
        norms = tensor_norms(grads, job.stacked)
        grad_norm = global_norm(norms)

        def update(opt_state: Any) -> tuple[Any, Any]:
            updates, opt_state = self.optimizer.update(grads, opt_state, state.trained, grad_norm=grad_norm)
            return optax.apply_updates(state.trained, updates), opt_state

        if self.offloads:
            trained, after = streamed(update, state.opt_state, self.abstract_state.opt_state, state.trained, grad_norm)
        else:
            trained, after = update(state.opt_state)
        rate = jnp.asarray(self.schedule(state.step - state.opt_state.skipped))
        skips = after.skipped, after.skipped_in_a_row
        metrics = StepMetrics(sums, grad_norm, norms, rate, *skips, recorded_metrics(after))
        return TrainState(state.step + 1, trained, after), metrics

    def _staged(self, trained: Tensors) -> Tensors:
        """The layers' matrices in the dtype of their matmuls, once for all passes; adapters, being small, gathered too.

        One pass's gradient of them then takes half the memory, and has lost nothing: a matmul made it in that dtype.
        """
        job, staged = self.job, dict(trained)
        for name, tensor in trained.items():
            parameter, field = owner(name, job.parameters)
            adds_up_slices = job.config.use_scan_mlp and "/mlp/" in name
            if parameter.is_projection and field != "magnitude" and not adds_up_slices:
                tensor = tensor.astype(job.model.dtype)
            staged[name] = gather(tensor, field_axes(field, parameter.axes)) if field else tensor
        return staged

    def _summed(self, gradient: Callable[..., Any], shared: tuple[Any, ...], passes: Pass) -> tuple[Tensors, Sums]:
        """Adds up `gradient(*shared, one pass)` in float32, holding one pass's activations at a time."""
        if self.shape.passes == 1:
            return gradient(*shared, jax.tree.map(lambda x: x[0], passes))

        def accumulate(shared: tuple[Any, ...], passes: Pass) -> Any:
            zeros = optax.tree.zeros_like(shared[0], jnp.float32), Sums(*[jnp.zeros(())] * len(Sums._fields))
            return lax.scan(lambda total, rows: (optax.tree.add(total, gradient(*shared, rows)), None), zeros, passes)[
                0
            ]

        # Replicas add up alone and exchange their gradients once. The balance loss needs them together in each pass.
        if self.job.mesh.shape["dp"] > 1 and not self.job.aux_loss_coefficient:
            grads, sums = jax.shard_map(
                lambda *inputs: lax.psum(accumulate(*inputs), "dp"),
                in_specs=(PartitionSpec(), PartitionSpec(None, "dp")),
                out_specs=PartitionSpec(),
                axis_names={"dp"},
                check_vma=False,
            )(shared, passes)
        else:
            grads, sums = accumulate(shared, passes)
        return grads, sums

    @cached_property
    def schedule(self) -> optax.Schedule:
        return schedule_for(self.job.config, self.total_steps)

    @cached_property
    def optimizer(self) -> optax.GradientTransformationExtraArgs:
        return optimizer_for(self.job, self.schedule)

    @property
    def offloads(self) -> bool:
        return self.job.config.fsdp_offload_params and self.job.mesh.devices.flat[0].platform == "tpu"

    @cached_property
    def abstract_state(self) -> TrainState:
        """A moment lies where its tensor does, or in the host's memory; everything else is replicated."""
        trained: Any = self.job.abstract[0]
        replicated = NamedSharding(self.job.mesh, PartitionSpec())

        def placed(path: tuple[Any, ...], x: Any) -> jax.ShapeDtypeStruct:
            name, sharding = tensor_in(path, trained), replicated
            if name and trained[name].shape == x.shape:
                is_matrix = x.ndim - self.job.stacked[name] > 1
                sharding = trained[name].sharding
                sharding = sharding.with_memory_kind("pinned_host") if self.offloads and is_matrix else sharding
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        opt_state = jax.tree.map_with_path(placed, jax.eval_shape(self.optimizer.init, trained))
        return TrainState(jax.ShapeDtypeStruct((), jnp.int32, sharding=replicated), trained, opt_state)  # type: ignore[arg-type]

    def initial_state(self, trained: Tensors) -> TrainState:
        places = shardings(self.abstract_state)
        start = jax.jit(
            lambda x: (jnp.zeros((), jnp.int32), self.optimizer.init(x)), out_shardings=(places.step, places.opt_state)
        )
        step, opt_state = start(trained)
        return TrainState(step, trained, opt_state)

    @cached_property
    def _jitted(self) -> Any:
        mesh = self.job.mesh
        return jax.jit(
            partial(TrainStep.train_step, self),
            donate_argnums=0,
            out_shardings=(shardings(self.abstract_state), NamedSharding(mesh, PartitionSpec())),
            compiler_options=compiler_options(mesh),
        )

    def compile(self) -> jax.stages.Compiled:
        """From shapes alone. Calls to the step then reuse the result."""
        with jax.set_mesh(self.job.mesh):
            inputs = self.abstract_state, self.job.abstract[1], self.shape.abstract(self.job.mesh)
            return self._jitted.lower(*inputs).compile()

    def __call__(self, state: TrainState, frozen: Tree, batch: Batch) -> tuple[TrainState, StepMetrics]:
        """Donates `state`. It goes through `jit`, since a `Compiled` refuses int4 arguments on jax 0.10's CPU."""
        with jax.set_mesh(self.job.mesh):
            return self._jitted(state, frozen, batch)


def shardings(abstract: Any) -> Any:
    return jax.tree.map(lambda x: x.sharding, abstract)


def bytes_per_device(abstract: Any, memory: str = "device") -> int:
    leaves = [x for x in jax.tree.leaves(abstract) if (x.sharding.memory_kind == "pinned_host") == (memory != "device")]
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * jax.dtypes.itemsize_bits(x.dtype) for x in leaves) // 8
