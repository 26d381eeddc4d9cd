"""The one holder of a model's arrays. The trainer and a loop of one's own both drive it."""

import dataclasses
from collections.abc import Mapping

from easydel_core.errors import UserError
from easydel_core.lora import Tree
from easydel_like.api.scoring import LoadedModel
from easydel_like.assembly.assembly import Assembly
from easydel_like.assembly.weights import TrainedOn, Weights
from easydel_like.batching.batch import Batch
from easydel_like.checking.kernels import require_sound_kernels
from easydel_like.outputs.manifest import Manifest
from easydel_like.sampling.answers import Answer
from easydel_like.sampling.text import Request
from easydel_like.step.job import Job
from easydel_like.step.other_models import OtherModels
from easydel_like.step.state import TrainState
from easydel_like.step.train_step import StepMetrics, TrainStep
from easydel_like.step.updater import Updater


class BaseLearner:
    """A model's weights, its optimiser's state, and any reference and teacher.

    Each is read when it is first needed.

    Attributes:
      state: The step, the trained tensors and the optimiser's state, once training has begun.
      loaded: The weights, or None if they are not on the devices.
      has_lost_weights: Whether trained weights were let go, so that the first must not stand in.
    """

    def __init__(self, assembly: Assembly, job: Job, weights: Weights | None = None) -> None:
        self.assembly = assembly
        self.job = job
        self.state: TrainState | None = None
        self.loaded = weights  # its trained tensors are always those of `state`
        self.others = OtherModels(job, assembly.source)
        self.has_lost_weights = False

    @property
    def weights(self) -> Weights:
        self.refuse_lost_weights()
        if self.loaded is None:
            self.loaded = self.assembly.load()
        return self.loaded

    @property
    def params(self) -> Tree:
        """The current weights, with adapters as `LoraWeight` leaves."""
        return self.weights.params

    @property
    def checksums(self) -> Mapping[str, object]:
        """What a checkpoint records of the weights that it does not hold."""
        base = self.weights.base_checksums
        return {"base_checksums": base, "other_checksums": self.others.checksums}

    def check_kernels(self, *, decodes: bool) -> None:
        """Refuses kernels that give wrong numbers on these devices."""
        spec = self.job.spec
        require_sound_kernels(spec.arch, self.job.execution, spec.model.dtype, spec.mesh, decodes)

    def start(self, updater: Updater) -> None:
        """Gives the current weights a new optimiser."""
        self.set_state(updater.initial_state(self.weights.trained))

    def restore(self, state: TrainState, manifest: Manifest, name: str) -> None:
        """Takes a checkpoint's state, and reads the weights that it was trained beside."""
        trained_on = TrainedOn(manifest["base_checksums"], name)
        assembly = dataclasses.replace(self.assembly, trained_on=trained_on)
        self.loaded = assembly.load(trained=state.trained)
        self.state = state
        self.others = OtherModels(self.job, assembly.source, manifest.get("other_checksums"))

    def set_state(self, state: TrainState) -> None:
        self.state = state
        self.loaded = dataclasses.replace(self.weights, trained=state.trained)

    def update(self, step: TrainStep, batch: Batch) -> StepMetrics:
        """Makes one fused update. It returns before the devices have finished."""
        assert self.state is not None
        state, metrics = step(self.state, self.weights.frozen, self.others.weights, batch)
        self.set_state(state)
        return metrics

    def answers(self, request: Request, call: int | None = None) -> list[Answer]:
        job = self.job
        return request.answers(job.spec, self.params, self.assembly.assets, job.config, call)

    def as_loaded(self) -> LoadedModel:
        return LoadedModel(self.job.model, self.params, self.assembly.assets)

    def drop(self) -> None:
        """Frees every array."""
        self.state = None
        self.loaded = None
        self.others = OtherModels(self.job, self.assembly.source)

    def refuse_lost_weights(self) -> None:
        if self.has_lost_weights:
            raise UserError(
                "The weights were let go when training failed. Train again, or open a checkpoint "
                f"in {self.job.config.output_dir} with easydel_like.generate or export."
            )
