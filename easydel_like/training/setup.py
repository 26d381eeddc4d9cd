"""All that a trainer works out before it reads any weights."""

import dataclasses
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from functools import cached_property
from typing import Self

import jax

from easydel_core.errors import UserError, did_you_mean
from easydel_core.lora import Tree, merge
from easydel_like.assembly.assembly import Assembly, assemble
from easydel_like.assembly.assets import ModelAssets
from easydel_like.config import RunConfig
from easydel_like.config.axolotl import note_no_effect
from easydel_like.data import Batches, Counts, Examples, PreparedData, prepare
from easydel_like.data.tokenizer import Tokenizer
from easydel_like.evaluation.answer_tasks import AnswerTask, load_answer_task
from easydel_like.evaluation.best import followed_metric, follows_best
from easydel_like.evaluation.evaluator import Evaluator
from easydel_like.evaluation.tasks import Task, load_task
from easydel_like.models.config import PretrainedConfig
from easydel_like.objectives.protocol import TrainingObjective
from easydel_like.online.judges import Judges
from easydel_like.online.rollouts import Rollouts
from easydel_like.outputs.exporting import export_bytes
from easydel_like.outputs.run_folder import RoomNeeded
from easydel_like.runtime.hosts import from_all_hosts, together
from easydel_like.step.feed import Feed
from easydel_like.step.job import Job, make_job
from easydel_like.step.length import batches_of
from easydel_like.step.train_step import TrainStep
from easydel_like.training import agreement
from easydel_like.training.timeline import Timeline


@dataclasses.dataclass(frozen=True)
class Setup:
    """A run's model, job and data."""

    assembly: Assembly
    job: Job
    data: PreparedData
    tasks: list[Task | AnswerTask]

    @cached_property
    def evaluator(self) -> Evaluator:
        return self.evaluator_for(self.data.eval, self.tasks)

    def evaluator_for(
        self, examples: Examples | None, tasks: Sequence[Task | AnswerTask] = ()
    ) -> Evaluator:
        return Evaluator(self.job, examples, tasks, self._rollouts_of(examples, is_held_out=True))

    @cached_property
    def rollouts(self) -> Rollouts | None:
        """What draws an online run's batches."""
        return self._rollouts_of(self.data.train, is_held_out=False)

    def _rollouts_of(self, prompts: Examples | None, *, is_held_out: bool) -> Rollouts | None:
        if not prompts or not self.job.config.is_online:
            return None
        _ = self.batches  # they refuse too few prompts
        assets = self.assembly.assets
        return Rollouts(self.job, assets, self._judges, prompts, is_held_out=is_held_out)

    @cached_property
    def _judges(self) -> Judges:
        return Judges(self.job)

    @cached_property
    def batches(self) -> Batches:
        return batches_of(self.job, self.data.train)

    @cached_property
    def feed(self) -> Feed:
        """The batches of a run that is not online."""
        return Feed.of(self.job, self.batches, self._total_steps, self.job.rows_per_micro_batch)

    @property
    def _total_steps(self) -> int:
        return Timeline(self.job.config, self.batches.steps_per_epoch).total_steps

    @cached_property
    def step(self) -> TrainStep:
        return TrainStep(self.job, (self.rollouts or self.feed).shape, self._total_steps)

    def compile(self) -> None:
        """Compiles the step, and any sampler beside it, since XLA leaves most cores idle."""
        if self.rollouts is None:
            self.step.compile()
            return
        with ThreadPoolExecutor(1) as thread:
            sampler = thread.submit(self.rollouts.sampler.compile, merge(*self.job.spec.abstract))
            self.step.compile()
            sampler.result()

    def with_assembly(self, assembly: Assembly) -> Self:
        job = dataclasses.replace(self.job, config=assembly.config, spec=assembly.spec)
        return dataclasses.replace(self, assembly=assembly, job=job)

    def room_needed(self, config: RunConfig) -> RoomNeeded:
        """Returns what the run writes. `config` has the checkpoints that its folder allows."""
        arrays = jax.tree.leaves(self.step.abstract_state)
        return RoomNeeded(
            export_bytes=export_bytes(self.assembly),
            checkpoint_bytes=sum(array.size * array.dtype.itemsize for array in arrays),
            checkpoints=Timeline(config, self.batches.steps_per_epoch).most_checkpoints,
        )

    def check_for_training(self) -> None:
        """Refuses what cannot be trained. It touches neither the weights nor the output folder."""
        config = self.job.config
        if not len(self.data.train):
            raise UserError("There is no training data. Add datasets: [{path: FILE}].")
        metric = followed_metric(config)
        evaluates = config.eval_strategy != "no"
        if follows_best(config) and not (evaluates and self.evaluator.measures(metric)):
            hint = did_you_mean(metric, self.evaluator.metric_names) if evaluates else ""
            raise UserError(
                f"early_stopping_patience and load_best_model_at_end follow {metric}, which this "
                f"run does not measure.{hint} Check metric_for_best_model, val_set_size and "
                "eval_strategy."
            )
        is_scheduled = config.eval_steps or config.evals_per_epoch or config.eval_on_start
        if is_scheduled and not self.evaluator.has_data:
            note_no_effect(
                ["the evaluation schedule (there is no val_set_size, test_datasets or eval_tasks)"]
            )
        together(self.assembly.source.base_weights, self.assembly.spec)  # checks names and shapes
        for model in self.job.frozen_models.values():
            together(model.source.base_weights, model.spec)


def set_up(
    config: RunConfig,
    model: PretrainedConfig | None,
    params: Tree,
    tokenizer: Tokenizer | None,
    objective: TrainingObjective | None,
) -> Setup:
    """Describes the model and prepares the data. Every host must call this together."""
    assembly = together(assemble, agreed(config), model, params, tokenizer).servable()
    job = together(make_job, assembly.config, assembly.spec, objective)
    return set_up_job(assembly, job, objective)


def agreed(config: RunConfig) -> RunConfig:
    """Returns the configuration with the run's date, or refuses if the hosts' settings differ."""
    if config.chat_template_date is None:  # hosts may lie on either side of midnight
        today = date.fromordinal(from_all_hosts(date.today().toordinal())[0])
        config = config.replace(chat_template_date=today)
    agreement.require_same_settings(config)
    return config


def set_up_job(assembly: Assembly, job: Job, objective: TrainingObjective | None) -> Setup:
    """Prepares the data of a model that is described already. All hosts call it together."""
    setup = together(_with_data, assembly, job, objective)
    agreement.require_same_inputs(setup.assembly, job, setup.data, setup.tasks)
    return setup


def _with_data(assembly: Assembly, job: Job, objective: TrainingObjective | None) -> Setup:
    config = job.config
    tokenizer = assembly.assets.tokenizer
    for model in job.frozen_models.values():
        model.check_tokenizer(tokenizer)
    if config.eval_tasks and not config.datasets and not config.test_datasets:
        data = PreparedData(Examples([]), None, Counts(), None, [])
    else:
        # Rows that are examples as they stand can be cached. A user's function may change unseen.
        reads_rows = (
            objective is not None and type(objective).examples is not TrainingObjective.examples
        )
        data = prepare(
            config,
            tokenizer,
            job.arch.vocab_size,
            rows_needed=config.max_steps and config.max_steps * job.rows_per_update,
            group_of=job.objective.examples if reads_rows else None,
            is_multimodal=assembly.spec.model.config.is_multimodal,
        )
    assets = _assets_for(assembly, data)
    tasks = [
        load_task(spec, tokenizer, config.sequence_len)
        if spec.is_multiple_choice
        else load_answer_task(spec, assets, job.arch.learned_positions)
        for spec in config.eval_tasks
    ]
    setup = Setup(dataclasses.replace(assembly, assets=assets), job, data, tasks)
    _ = setup.evaluator  # it refuses two tasks of one name
    _ = setup.rollouts  # and this, reward functions that cannot be called
    return setup


def _assets_for(assembly: Assembly, data: PreparedData) -> ModelAssets:
    """Prompts are written as the training data is or, with none, as the model's own was."""
    assets = assembly.assets.with_stop_ids(data.end_of_turn_ids)
    variables = assets.chat_template_kwargs
    examples = data.train
    is_chat: bool | None
    if not len(examples):
        is_chat = assets.is_chat
    elif assembly.config.reads_prompts:
        is_chat = any(examples.prompt_row(index).is_chat for index in range(len(examples)))
    else:
        is_chat = _is_in_chat_template(examples, assets.tokenizer)
    variables = data.chat_template_kwargs or variables
    return dataclasses.replace(
        assets,
        is_chat=is_chat,
        chat_template_kwargs=variables,
        today=assembly.config.chat_template_date,
    )


def _is_in_chat_template(examples: Examples, tokenizer: Tokenizer | None) -> bool | None:
    """Whether the examples hold what the tokenizer's template puts after a user's words."""
    if tokenizer is None:
        return None
    words = "\ue000"
    turns = [{"role": "user", "content": words}, {"role": "assistant", "content": words}]
    try:
        between = tokenizer.apply_chat_template(turns, tokenize=False).split(words)[1].split()
    except Exception:  # there is no template, or one that raises what it likes
        return False
    probed = {0, len(examples) // 2, len(examples) - 1}
    texts = (tokenizer.decode(examples[index].input_ids) for index in probed)
    return bool(between) and any(all(part in text for part in between[:2]) for text in texts)
