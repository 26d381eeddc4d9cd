"""All that a trainer works out before it reads any weights."""

import dataclasses
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Self

import jax

from easydel_core.errors import UserError, did_you_mean
from easydel_core.lora import Tree, merge
from easydel_like.assembly.assembly import Assembly, assemble
from easydel_like.assembly.assets import ModelAssets
from easydel_like.batching.batches import Batches
from easydel_like.config import RunConfig
from easydel_like.console import note_no_effect, stage
from easydel_like.data import Counts, Examples, PreparedData, prepare
from easydel_like.data.tokenizer import Tokenizer
from easydel_like.evaluation.answer_tasks import AnswerTask, load_answer_task
from easydel_like.evaluation.best import followed_metric, follows_best
from easydel_like.evaluation.evaluator import Evaluator
from easydel_like.evaluation.tasks import Task, load_task
from easydel_like.learner.building import agreed
from easydel_like.models.config import PretrainedConfig
from easydel_like.objectives.protocol import TrainingObjective
from easydel_like.outputs.exporting import export_bytes
from easydel_like.outputs.manifest import objective_name
from easydel_like.outputs.run_folder import RoomNeeded
from easydel_like.rl.environments import Environments
from easydel_like.rl.own_rollouts import OwnRollouts
from easydel_like.rl.players import Player, SingleTurn, WithTools
from easydel_like.rl.rewards import Rewards
from easydel_like.rl.rollouts import Rollouts
from easydel_like.runtime.hosts import together
from easydel_like.runtime.reuse import reused
from easydel_like.step.job import Job, make_job
from easydel_like.step.length import batches_of
from easydel_like.step.source import StoredSource
from easydel_like.step.streaming import StreamedBatches, StreamedSource
from easydel_like.step.train_step import TrainStep
from easydel_like.training import agreement
from easydel_like.training.timeline import Timeline
from easydel_like.training.tower_choice import with_tower_for_images


@dataclasses.dataclass(frozen=True)
class Setup:
    """A run's model, job and data."""

    assembly: Assembly
    job: Job
    data: PreparedData
    tasks: list[Task | AnswerTask]
    has_chosen_tokens: bool = False  # a sweep chooses them before any trial starts

    @cached_property
    def evaluator(self) -> Evaluator:
        return self.evaluator_for(self.data, self.tasks)

    def evaluator_for(
        self, data: PreparedData, tasks: Sequence[Task | AnswerTask] = ()
    ) -> Evaluator:
        rollouts = self._rollouts_of(data.eval, data.eval_column_names, is_held_out=True)
        return Evaluator(self.job, data.eval, tasks, rollouts)

    @cached_property
    def rollouts(self) -> Rollouts | None:
        """What draws an online run's updates."""
        return self._rollouts_of(self.data.train, self.data.column_names, is_held_out=False)

    def _rollouts_of(
        self, prompts: Examples | None, column_names: Sequence[str], *, is_held_out: bool
    ) -> Rollouts | None:
        if not prompts or not self.job.config.is_online:
            return None
        _ = self.batches  # they refuse too few prompts
        is_streamed = self.data.stream is not None and not is_held_out
        return Rollouts(
            self.job,
            self._player,
            self._rewards,
            prompts,
            column_names,
            is_held_out=is_held_out,
            is_streamed=is_streamed,
        )

    @cached_property
    def _rewards(self) -> Rewards:
        return Rewards(self.job, self._environments)

    @cached_property
    def _environments(self) -> Environments | None:
        config = self.job.config
        return Environments(config) if config.environment_factory else None

    @cached_property
    def _player(self) -> Player:
        config, assets = self.job.config, self.assembly.assets
        if config.rollout_func:
            return OwnRollouts(config, assets)
        if config.has_tools and config.reads_prompts:
            return WithTools(config, assets, self._environments)
        return SingleTurn(config, assets)

    @cached_property
    def batches(self) -> Batches | StreamedBatches:
        if self.data.stream:
            return StreamedBatches(self.job, self.data.stream)
        return batches_of(self.job, self.data.train)

    @cached_property
    def offline(self) -> StoredSource | StreamedSource:
        """The updates of a run that is not online."""
        if isinstance(self.batches, StreamedBatches):
            return StreamedSource(self.job, self.batches)
        return StoredSource(self.job, self.batches, self.total_steps, self.job.rows_per_micro_batch)

    @property
    def total_steps(self) -> int:
        return Timeline(self.job.config, self.batches.steps_per_epoch).total_steps

    @cached_property
    def step(self) -> TrainStep:
        return TrainStep(self.job, (self.rollouts or self.offline).shape, self.total_steps)

    def compile(self) -> int:
        """Compiles the step, and returns the bytes of its temporaries."""
        memory = reused(("compiled", self.step.program_key), self._compile).memory_analysis()
        return memory.temp_size_in_bytes if memory else 0

    @stage("Compiling the step")
    def _compile(self) -> jax.stages.Compiled:
        """Any sampler compiles beside it, since XLA leaves most cores idle."""
        if self.rollouts is None:
            return self.step.compile()
        with ThreadPoolExecutor(1) as thread:
            sampler = thread.submit(self.rollouts.sampler.compile, merge(*self.job.spec.abstract))
            compiled = self.step.compile()
            sampler.result()
        return compiled

    def with_assembly(self, assembly: Assembly) -> Self:
        job = dataclasses.replace(self.job, config=assembly.config, spec=assembly.spec)
        return dataclasses.replace(self, assembly=assembly, job=job)

    def room_needed(self) -> RoomNeeded:
        """Returns what the run writes."""
        return RoomNeeded(
            export_bytes=export_bytes(self.assembly),
            state=self.step.stored_state,
            checkpoints=Timeline(self.job.config, self.batches.steps_per_epoch).most_checkpoints,
        )

    def check_for_training(self) -> None:
        """Refuses what cannot be trained. It touches neither the weights nor the output folder."""
        config = self.job.config
        if not len(self.data.train):
            raise UserError("There is no training data. Add datasets: [{path: FILE}].")
        _ = self.rollouts or self.offline  # it refuses what a stream cannot serve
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
    config, data = with_tower_for_images(agreed(config), model, tokenizer, objective)
    assembly = together(assemble, config, model, params, tokenizer).servable()
    job = together(make_job, assembly.config, assembly.spec, objective)
    return set_up_job(assembly, job, data)


def set_up_job(assembly: Assembly, job: Job, data: PreparedData | None = None) -> Setup:
    """Prepares the data of a model that is described already. All hosts call it together."""
    setup = together(_with_data, assembly, job, data)
    agreement.require_same_inputs(setup.assembly, setup.job, setup.data, setup.tasks)
    return setup


def _with_data(assembly: Assembly, job: Job, data: PreparedData | None) -> Setup:
    config = job.config
    tokenizer = assembly.assets.tokenizer
    for model in job.frozen_models.values():
        model.check_tokenizer(tokenizer)
    if config.eval_tasks and not config.datasets and not config.test_datasets:
        data = PreparedData(Examples([]), None, Counts(), None, [])
    elif data is None:
        data = prepare(
            config,
            tokenizer,
            job.arch.vocab_size,
            rows_needed=config.max_steps and config.max_steps * job.rows_per_update,
            reader=job.reader,
            is_multimodal=assembly.spec.model.config.is_multimodal,
            is_on_all_hosts=jax.process_count() > 1,
        )
    if examples := data.train or data.eval:  # only they show how an objective of one's own groups
        job = dataclasses.replace(job, layout=examples.layout)
    assets = _assets_for(assembly, data)
    tasks = [
        load_task(spec, tokenizer, config.sequence_len)
        if spec.is_multiple_choice
        else load_answer_task(spec, assets, job.arch.learned_positions, config.tools)
        for spec in config.eval_tasks
    ]
    assembly = assembly.to_be_trained(objective_name(job.objective), data.fingerprint)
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
        is_chat = data.has_chats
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
