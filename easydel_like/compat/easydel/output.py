"""What EasyDeL's trainers return."""

import dataclasses
import os
from functools import cached_property

import jax
import optax
from jax.sharding import Mesh

from easydel_core.lora import Tree, materialize
from easydel_like.reporting.callback import Record
from easydel_like.runtime.hosts import to_host
from easydel_like.training.trainer import Trainer


@dataclasses.dataclass
class EasyDelState:
    """The weights and the optimiser's state after `step` updates."""

    trainer: Trainer = dataclasses.field(repr=False)
    step: int

    @cached_property
    def params(self) -> Tree:
        """The weights, under a "params" root.

        Adapters are merged if the run merges them. Otherwise they are `LoraWeight` leaves.
        """
        config = self.trainer.config
        if not config.merge_lora:
            return {"params": self.trainer.params}
        dtype = "float32" if config.export_dtype == "auto" else config.export_dtype
        return {"params": materialize(self.trainer.params, dtype)}

    @property
    def opt_state(self) -> optax.OptState | None:
        """The optimiser's state."""
        state = self.trainer.state
        return None if state is None else state.opt_state


@dataclasses.dataclass(frozen=True)
class CausalLMTrainerOutput:
    """The outcome of a run.

    Attributes:
      state: The trained weights, the optimiser's state and the step.
      mesh: The devices that hold them.
      checkpoint_path: The result's folder: of the whole model if there is one, or else the adapter.
      history: The lines of `metrics.jsonl`.
      checkpoint_manager: Always None.
    """

    state: EasyDelState
    mesh: Mesh
    checkpoint_path: str
    history: list[Record] = dataclasses.field(repr=False)
    checkpoint_manager: None = None

    @property
    def last_save_file_name(self) -> str:
        """The last part of `checkpoint_path`."""
        return os.path.basename(self.checkpoint_path)

    @property
    def gather_fns(self) -> Tree:
        """For each array of `state.params`, a function that brings it to the host."""
        return jax.tree.map(lambda _: to_host, self.state.params)

    @property
    def shard_fns(self) -> Tree:
        """For each array of `state.params`, a function that shards another like it."""
        return jax.tree.map(
            lambda array: jax.jit(lambda x: x, out_shardings=array.sharding), self.state.params
        )
