"""What a run computes, with no weights or data: all that `train` and `plan` share."""

import dataclasses
import math
from collections.abc import Hashable, Mapping
from functools import cached_property

import jax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from easydel_core.errors import UserError
from easydel_like.assembly.frozen_model import FrozenModel
from easydel_like.assembly.spec import ModelSpec
from easydel_like.batching.batch import BatchShape
from easydel_like.config.idle_keys import idle_keys
from easydel_like.config.program_keys import fixed_settings
from easydel_like.config.resolved import ResolvedConfig
from easydel_like.console import note_no_effect
from easydel_like.data import GroupLayout
from easydel_like.methods import method_of, reader_of
from easydel_like.models.architecture import (
    Architecture,
    allows_shared_prompts,
    attentions_of,
    aux_loss_of,
)
from easydel_like.models.execution import Execution
from easydel_like.models.model import LanguageModel
from easydel_like.objectives.protocol import (
    ComparesMismatches,
    Method,
    TrainingObjective,
    reads_rows,
)
from easydel_like.step.rounds import RoundSize


@dataclasses.dataclass(frozen=True)
class Job:
    """A model, an objective, and the settings of the run that trains one on the other."""

    config: ResolvedConfig
    spec: ModelSpec
    objective: TrainingObjective  # the user's, or else `method`
    method: Method  # what the keys choose
    layout: GroupLayout  # of its groups
    # By the key that names each: `ref_model` and `teacher_model`.
    frozen_models: Mapping[str, FrozenModel] = dataclasses.field(default_factory=dict)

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
    def architectures(self) -> list[Architecture]:
        """Those of all the models that read a batch."""
        return [self.arch, *(model.spec.arch for model in self.frozen_models.values())]

    @property
    def uses_reference(self) -> bool:
        return bool(self.objective.uses_reference)

    @property
    def objective_dials(self) -> dict[str, ArrayLike]:
        """The method's numbers that a program takes as arguments. A 0 turns a term off instead."""
        names = self.method.dials if self.objective is self.method else ()
        return {name: float(x) for name in names if (x := getattr(self.method, name))}

    def with_dials(self, values: Mapping[str, ArrayLike]) -> "Job":
        """Returns the job with other values of `objective_dials`, which may be traced."""
        if not values:
            return self
        method = dataclasses.replace(self.method, **values)  # type: ignore[type-var]
        return dataclasses.replace(self, objective=method, method=method)

    @cached_property
    def program_key(self) -> Hashable:
        """Jobs that are equal in this may run each other's compiled programs."""
        own_objective = None if self.objective is self.method else id(self.objective)
        return (
            fixed_settings(self.config, "lora_model_dir", "tokenizer_config"),
            bool(self.config.lora_model_dir),
            (self.arch, self.mesh, self.layout),
            (own_objective, self.uses_reference),
            tuple(self.spec.stacked),
        )

    @property
    def reader(self) -> TrainingObjective | None:
        """What reads and fits the rows, unless each is one example."""
        return reader_of(self.objective, self.method)

    @property
    def precomputes_reference(self) -> bool:
        is_asked = self.config.precompute_ref_log_probs and not self.config.is_online
        return self.uses_reference and is_asked

    @property
    def uses_mismatches(self) -> bool:
        return isinstance(self.objective, ComparesMismatches) and self.objective.uses_mismatches

    @property
    def has_dropout(self) -> bool:
        disabled = self.config.disable_dropout
        return self.method.has_dropout if disabled is None else not disabled

    @property
    def has_several_answers(self) -> bool:
        """Whether a prompt has more than one: a pair, or a group of completions."""
        return self.layout.has_several_answers or self.config.has_rewards

    @property
    def obstacle_to_sharing(self) -> str | None:
        """Why each answer needs its own copy of the prompt, if it does."""
        if not all(allows_shared_prompts(x, self.config.sequence_len) for x in self.architectures):
            return "the model's layers cannot share one"
        if self.aux_loss_coefficient:
            return "the routers' balance loss counts it for each"
        return None

    @property
    def shares_prompts(self) -> bool:
        return self.has_several_answers and self.obstacle_to_sharing is None

    @property
    def execution(self) -> Execution:
        """How the model runs on this job's batches. Flash stands in where splash cannot."""
        execution = self.model.config.execution
        with jax.set_mesh(self.mesh):
            is_splash = execution.attention_kernel().mechanism == "splash"
        is_two_way = any(attention.two_way for attention in attentions_of(self.arch))
        if is_splash and (self.shares_prompts or is_two_way):
            return dataclasses.replace(execution, attn_mechanism="flash", block_k_major=None)
        return execution

    def with_room_for_any_images(self, shape: BatchShape) -> BatchShape:
        """Returns the shape for rows that are not known yet, of which images may fill all."""
        tower = self.arch.tower
        return shape.with_room_for_images(tower, self.mesh) if tower else shape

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

    @property
    def round_size(self) -> RoundSize:
        """Of an online job, whose batch sizes count completions."""
        return RoundSize.of(self.config, self.rows_per_update)


def make_job(
    config: ResolvedConfig, spec: ModelSpec, objective: TrainingObjective | None = None
) -> Job:
    """Returns the job, with the objective that the configuration chooses unless one is given."""
    if spec.arch.gives_score and not config.reward_model:
        raise UserError(
            "The model is a reward model, which scores texts and predicts no tokens. To train or "
            "evaluate it on pairs, set reward_model: true."
        )
    idle = idle_keys(config, objective)
    method = method_of(config, spec.arch.vocab_size)
    if objective is not None and reads_rows(objective) and reads_rows(method):
        raise UserError(
            "The objective has its own examples, so the rows cannot also be read as a prompt and "
            "its answers. Remove rl or reward_model."
        )
    job = Job(config, spec, objective or method, method, method.layout)
    if config.router_aux_loss_coef and aux_loss_of(spec.arch) is None:
        idle.append("router_aux_loss_coef (the model has no balance loss)")
    if config.lora_dropout and not job.has_dropout:
        idle.append("lora_dropout (to use it, set disable_dropout: false)")
    note_no_effect(idle)
    if job.uses_mismatches and job.rows_per_update == 1 and not config.sample_packing:
        raise UserError(
            "KTO compares each prompt with another row's answer, and an update has one row. Raise "
            "the batch size or gradient_accumulation_steps."
        )
    if config.is_online:
        _ = job.round_size  # it refuses sizes that do not divide
    return dataclasses.replace(job, frozen_models=_frozen_models(job))


def _frozen_models(job: Job) -> dict[str, FrozenModel]:
    config = job.config
    bits: dict[str, int | None] = {}
    if config.ref_model and job.uses_reference:
        bits["ref_model"] = config.quantization_bits
    if config.teacher_model:
        in_8_bits = 8 if config.teacher_load_in_8bit else None
        bits["teacher_model"] = 4 if config.teacher_load_in_4bit else in_8_bits
    return {key: FrozenModel.beside(job.spec, config, key, bits[key]) for key in bits}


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
