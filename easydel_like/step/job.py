"""What a run computes, with no weights or data: all that `train` and `plan` share."""

import dataclasses
import math

from jax.sharding import Mesh

from easydel_core.errors import UserError
from easydel_like.assembly.spec import ModelSpec
from easydel_like.config.axolotl import note_no_effect
from easydel_like.config.resolved import ResolvedConfig
from easydel_like.models.architecture import Architecture, aux_loss_of
from easydel_like.models.model import LanguageModel
from easydel_like.objectives.protocol import TrainingObjective
from easydel_like.objectives.sft import SupervisedFineTuning

SFT_KEYS = ("label_smoothing_factor", "z_loss")


@dataclasses.dataclass(frozen=True)
class Job:
    """A model, an objective, and the settings of the run that trains one on the other."""

    config: ResolvedConfig
    spec: ModelSpec
    objective: TrainingObjective

    @property
    def model(self) -> LanguageModel:
        return self.spec.model

    @property
    def mesh(self) -> Mesh:
        return self.spec.mesh

    @property
    def arch(self) -> Architecture:
        return self.spec.arch

    @property
    def aux_loss_coefficient(self) -> float:
        """The coefficient of the routers' load-balancing loss."""
        from_model = aux_loss_of(self.arch)
        if from_model is None:
            return 0.0
        chosen = self.config.router_aux_loss_coef
        return from_model if chosen is None else chosen

    @property
    def data_shards(self) -> int:
        """The parts that the mesh splits a batch's rows into."""
        return self.mesh.shape["dp"] * self.mesh.shape["fsdp"]

    @property
    def rows_per_update(self) -> int:
        config = self.config
        if config.global_batch_size:
            return config.global_batch_size
        per_device = config.micro_batch_size or 1
        return per_device * self.data_shards * config.gradient_accumulation_steps

    @property
    def rows_per_micro_batch(self) -> int:
        return math.ceil(self.rows_per_update / self.config.gradient_accumulation_steps)


def make_job(
    config: ResolvedConfig, spec: ModelSpec, objective: TrainingObjective | None = None
) -> Job:
    """Returns the job, whose objective is SFT unless one is given."""
    if config.router_aux_loss_coef and aux_loss_of(spec.arch) is None:
        note_no_effect(["router_aux_loss_coef (the model has no balance loss)"])
    if objective is None:
        return Job(config, spec, SupervisedFineTuning.from_keys(config, spec.arch.vocab_size))
    if idle := [f"{key} (the objective is your own)" for key in SFT_KEYS if getattr(config, key)]:
        note_no_effect(idle)
    return Job(config, spec, objective)


def check_objective(objective: object) -> None:
    """Refuses what cannot serve as an objective, before any data is read."""
    if isinstance(objective, type):
        raise UserError(f"objective is a class. Give an instance: {objective.__name__}().")
    if not isinstance(objective, TrainingObjective):
        raise UserError(
            f"objective is {objective!r}. Give an instance of a subclass of "
            "easydel_like.TrainingObjective."
        )
    if getattr(type(objective), "loss", None) is TrainingObjective.loss:
        raise UserError(f"{type(objective).__name__} has no loss. Add loss(self, models, batch).")
