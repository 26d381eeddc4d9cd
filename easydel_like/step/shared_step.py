"""One step for several runs over the same frozen base, which is then gathered once for them all."""

import dataclasses
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp

from easydel_core.lora import LoraWeight, Tensors, Tree, merge, named_weights
from easydel_like.batching.batch import Batch
from easydel_like.runtime.chips import compiler_options
from easydel_like.runtime.reuse import reused
from easydel_like.step.dials import Dials
from easydel_like.step.other_weights import OtherWeights
from easydel_like.step.state import TrainState, shardings
from easydel_like.step.train_step import StepMetrics, TrainStep


class Lane(NamedTuple):
    """What one run brings to a shared step."""

    state: TrainState
    adapter_values: Tensors  # its adapters' scales and rates of dropout, by path
    dials: Dials

    @classmethod
    def of(cls, step: TrainStep, state: TrainState, frozen: Tree) -> "Lane":
        values = {
            f"{path}/{field}": value
            for path, weight in named_weights(frozen).items()
            if isinstance(weight, LoraWeight)
            for field in ("scale", "dropout")
            if (value := getattr(weight, field)) is not None
        }
        return cls(state, values, step.dials)


@dataclasses.dataclass(frozen=True)
class SharedStep:
    """A train step that is mapped over lanes. No lane reads another, so a NaN stays in its own.

    It donates nothing, so a lane that has no run may repeat another's arrays.

    Attributes:
      step: That of any of the runs. They all have its `program_key`.
      lanes: How many runs it serves.
      has_one_batch: Whether they train on the same batch. A reference then runs once for all.
    """

    step: TrainStep
    lanes: int
    has_one_batch: bool

    def __call__(
        self, lanes: Sequence[Lane], frozen: Tree, others: OtherWeights, batches: Sequence[Batch]
    ) -> list[tuple[TrainState, StepMetrics]]:
        """Starts each lane's update, and returns before the devices finish them."""
        with jax.set_mesh(self.step.job.mesh):
            return self._jitted(list(lanes), frozen, others, self._distinct(batches))

    def compile(self) -> jax.stages.Compiled:
        with jax.set_mesh(self.step.job.mesh):
            return self._jitted.lower(*self.abstract_inputs).compile()

    @property
    def abstract_inputs(self) -> tuple[list[Lane], Tree, OtherWeights, list[Batch]]:
        state, frozen, others, batch = self.step.abstract_inputs
        lanes = [Lane.of(self.step, state, frozen)] * self.lanes
        return lanes, frozen, others, self._distinct([batch] * self.lanes)

    def shared_step(
        self, lanes: list[Lane], frozen: Tree, others: OtherWeights, batches: list[Batch]
    ) -> list[tuple[TrainState, StepMetrics]]:
        """The pure function."""

        def in_lane(lane: Lane, batch: Batch) -> tuple[TrainState, StepMetrics]:
            own = merge(lane.adapter_values, frozen)
            return self.step.train_step(lane.state, own, others, batch, lane.dials)

        if self.has_one_batch:
            results = jax.vmap(in_lane, (0, None))(_stacked(lanes), batches[0])
        else:
            results = jax.vmap(in_lane)(_stacked(lanes), _stacked(batches))
        return [_in_lane(results, number) for number in range(self.lanes)]

    @property
    def program_key(self) -> Hashable:
        return self.step.program_key, self.lanes, self.has_one_batch

    def _distinct(self, batches: Sequence[Batch]) -> list[Batch]:
        return list(batches[:1] if self.has_one_batch else batches)

    @cached_property
    def _jitted(self) -> jax.stages.Wrapped:
        step = self.step
        of_lane = (shardings(step.abstract_state), step.updater.replicated)
        return reused(
            ("shared step", self.program_key),
            lambda: jax.jit(
                self.shared_step,
                out_shardings=[of_lane] * self.lanes,
                compiler_options=compiler_options(step.job.mesh),
            ),
        )


def _stacked(trees: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def _in_lane(stacked: Tree, number: int) -> Tree:
    return jax.tree.map(lambda x: x[number], stacked)
