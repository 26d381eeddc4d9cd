"""The optimiser's half of a step: its state, and how a gradient changes the trained tensors."""

import dataclasses
from collections.abc import Hashable
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from easydel_core.lora import Tensors
from easydel_core.optimizers import GuardState, global_norm, recorded_metrics, tensor_norms
from easydel_like.runtime.reuse import reused
from easydel_like.step.dials import Dials
from easydel_like.step.frozen_rows import without_frozen_rows
from easydel_like.step.job import Job
from easydel_like.step.offload import streamed_update, tensor_in
from easydel_like.step.optimizer import optimizer_for, rate_factors
from easydel_like.step.state import TrainState, shardings


class UpdateMetrics(NamedTuple):
    """What the optimiser measured, still on the devices."""

    grad_norm: Float[Array, ""]
    tensor_norms: Tensors  # of each trained tensor's gradient; one for each layer of a stack
    learning_rate: Float[Array, ""]
    skipped: Int[Array, ""]  # updates so far whose gradient was not finite
    skipped_in_a_row: Int[Array, ""]
    optimizer_metrics: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Updater:
    """A job's optimiser. Its dials may be traced."""

    job: Job
    dials: Dials

    def __call__(self, state: TrainState, grads: Tensors) -> tuple[TrainState, UpdateMetrics]:
        """Clips a gradient and applies it. It is a pure function."""
        spec = self.job.spec
        grads = without_frozen_rows(spec, optax.tree.cast_like(grads, state.trained))
        norms = tensor_norms(grads, spec.stacked)
        grad_norm = global_norm(norms)
        trained, opt_state = self._apply(grads, grad_norm, state)
        metrics = UpdateMetrics(
            grad_norm=grad_norm,
            tensor_norms=norms,
            learning_rate=jnp.asarray(self.dials.schedule(state.step - state.opt_state.skipped)),
            skipped=opt_state.skipped,
            skipped_in_a_row=opt_state.skipped_in_a_row,
            optimizer_metrics=recorded_metrics(opt_state),
        )
        return TrainState(state.step + 1, trained, opt_state), metrics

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
    def optimizer(self) -> optax.GradientTransformationExtraArgs:
        return optimizer_for(self.job, self.dials)

    @property
    def offloads(self) -> bool:
        """Whether the optimiser's state lives in the host's memory."""
        is_tpu = self.job.mesh.devices.flat[0].platform == "tpu"
        return self.job.config.fsdp_offload_params and is_tpu

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.job.mesh, PartitionSpec())

    @cached_property
    def abstract_state(self) -> TrainState:
        """The state's shapes and shardings. A moment is sharded as its tensor is."""
        spec = self.job.spec
        trained = spec.abstract.trained

        def placed(path: jax.tree_util.KeyPath, x: jax.Array) -> jax.ShapeDtypeStruct:
            sharding: jax.sharding.Sharding = self.replicated
            name = tensor_in(path, trained)
            if name and trained[name].shape == x.shape:
                sharding = trained[name].sharding
                is_matrix = x.ndim - spec.stacked[name] > 1
                if self.offloads and is_matrix:
                    sharding = sharding.with_memory_kind("pinned_host")
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        opt_state = jax.tree.map_with_path(placed, jax.eval_shape(self.optimizer.init, trained))
        step = jax.ShapeDtypeStruct((), jnp.int32, sharding=self.replicated)
        return TrainState(step, trained, opt_state)  # type: ignore[arg-type]

    def initial_state(self, trained: Tensors) -> TrainState:
        """Returns the state before the first update."""
        wanted = shardings(self.abstract_state)

        def start(tensors: Tensors, dials: Dials) -> tuple[Array, GuardState]:
            return jnp.zeros((), jnp.int32), optimizer_for(self.job, dials).init(tensors)  # type: ignore[return-value]

        program = reused(
            ("optimiser", self.program_key),
            lambda: jax.jit(start, out_shardings=(wanted.step, wanted.opt_state)),
        )
        step, opt_state = program(trained, self.dials)
        return TrainState(step, trained, opt_state)

    @property
    def program_key(self) -> Hashable:
        """The job's, with the factors of the tensors' rates, which follow from `learning_rate`."""
        return self.job.program_key, repr(rate_factors(self.job))
