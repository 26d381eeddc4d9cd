"""From prompts and the current weights to a round, and from a round to its batches."""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from easydel_core.errors import UserError
from easydel_core.lora import Tree
from easydel_core.precision import precision_for
from easydel_like.assembly.assets import ModelAssets
from easydel_like.config import RunConfig
from easydel_like.console import log
from easydel_like.data import Batch, Examples
from easydel_like.objectives.batch import TokenBatch
from easydel_like.objectives.ratios import ADVANTAGE, MEAN_LENGTH
from easydel_like.online import advantages, figures
from easydel_like.online.judges import Judges
from easydel_like.online.rewards import Sample, TrainerState
from easydel_like.online.round import Round
from easydel_like.online.rows import Episode, EpisodeRows, shape_for
from easydel_like.runtime.chips import compiler_options
from easydel_like.runtime.interruption import heed_signals
from easydel_like.sampling.answers import AnswerDecoder
from easydel_like.sampling.choosing import Sampling
from easydel_like.sampling.sampler import Completion, Demand
from easydel_like.sampling.text import decoder_for, sampler_for, tokenizer_of
from easydel_like.step.feed import device_batch
from easydel_like.step.forward import token_batch
from easydel_like.step.job import Job
from easydel_like.step.other_weights import OtherWeights, bind
from easydel_like.step.rounds import RoundSize

HELD_OUT_ROUND = 2**32 - 1  # a number that no round of training has


def sampling_of(config: RunConfig) -> Sampling:
    return Sampling(
        max_new_tokens=config.max_completion_length,
        temperature=config.temperature,
        top_k=config.top_k,
        top_p=config.top_p,
        min_p=config.min_p,
        repetition_penalty=config.repetition_penalty,
        stop=config.stop_strings,
    )


class Current(NamedTuple):
    """The run as it is when a round is drawn."""

    params: Tree
    others: OtherWeights
    state: TrainerState


class Rollouts:
    """Draws rounds from one set of prompts. Every host calls it together.

    With `is_held_out`, all the prompts make one round, which is drawn alike each time.
    """

    def __init__(
        self,
        job: Job,
        assets: ModelAssets,
        judges: Judges,
        prompts: Examples,
        *,
        is_held_out: bool = False,
    ) -> None:
        config = job.config
        if prompts.has_weights:
            raise UserError(
                "The data has weights, which the student's own answers would not get. Remove "
                "field_weight and the messages' weights, or set kd_on_policy: 0."
            )
        size = job.round_size
        self._prompts_in_a_round = size.prompts
        if is_held_out:
            samples = (config.rl and config.num_generations_eval) or size.samples
            size = RoundSize(samples, size.per_update)
            most = math.ceil((config.max_eval_steps or 0) * size.per_update / samples)
            self._prompts_in_a_round = min(len(prompts), most or len(prompts))
        self.size = size
        self._job = job
        self._assets = assets
        self._judges = judges
        self._examples = prompts
        self._has_warned = False
        longest_prompt = max(len(self._prompt(index)) for index in range(len(prompts)))
        longest = max(longest_prompt + config.max_completion_length, int(prompts.lengths.max()))
        self.shape = shape_for(job, size, longest_prompt, longest)
        rows = config.decode_batch_size
        demand = Demand(self._prompts_in_a_round, longest_prompt, size.samples, rows)
        self.sampler = sampler_for(job.spec, assets, sampling_of(config), demand)
        if config.rl:
            every_row = [prompts.prompt_row(index) for index in range(len(prompts))]
            judges.functions.check_columns(every_row)
            self._no_columns = dict.fromkeys(name for row in every_row for name in row.columns)

    @property
    def metric_names(self) -> list[str]:
        """Those of a round, but for any that the reward functions log."""
        return figures.metric_names(self._judges.names)

    def draw_all(self, current: Current) -> Round:
        """Returns the one round of held-out prompts."""
        return self.draw(range(self._prompts_in_a_round), HELD_OUT_ROUND, current)

    def draw(
        self,
        indices: Sequence[int],
        number: int,
        current: Current,
    ) -> Round:
        """Returns the round of these prompts. Its `number` seeds it, with the run's seed."""
        config = self._job.config
        coin = np.random.RandomState([config.seed, number, 0]).random_sample()
        takes_given = number == HELD_OUT_ROUND or coin >= config.kd_on_policy
        if takes_given and not config.reads_prompts:
            return Round([self._given_episode(index) for index in indices], {})

        prompts = [self._prompt(index) for index in indices]
        completions = self.sampler(current.params, prompts, [config.seed, number])
        pad_id = self._assets.tokenizer.pad_token_id if self._assets.tokenizer else None
        is_truncated = np.array([not x.has_stopped and x.ids[-1] != pad_id for x in completions])
        is_masked = is_truncated & config.mask_truncated_completions & bool(config.rl)
        episodes = [
            _episode(prompts[place // self.size.samples], completion.ids, is_masked[place])
            for place, completion in enumerate(completions)
        ]
        lengths = np.array([len(completion.ids) for completion in completions])
        drawn = Round(episodes, figures.length_metrics(lengths, is_truncated))
        return self._rewarded(drawn, indices, completions, current) if config.rl else drawn

    def updates_in(self, drawn: Round) -> int:
        return math.ceil(len(drawn.episodes) / self.size.per_update)

    def batch(self, drawn: Round, update: int) -> Batch:
        """Returns one update's share of a round, in its shards."""
        return device_batch(self._rows(drawn, update), update, self.shape, self._job.mesh)

    def _rows(self, drawn: Round, update: int) -> EpisodeRows:
        first = update * self.size.per_update
        return EpisodeRows(drawn.episodes[first : first + self.size.per_update], self.shape)

    def _prompt(self, index: int) -> list[int]:
        """Returns what comes before an example's first supervised token, or else all of it."""
        ids, supervised = self._examples[index]
        return ids[: supervised.argmax() or None].tolist()

    def _given_episode(self, index: int) -> Episode:
        ids, supervised = self._examples[index]
        prompt = self._prompt(index)
        return Episode(prompt, ids[len(prompt) :].tolist(), supervised[len(prompt) :].tolist(), {})

    def _rewarded(
        self, drawn: Round, indices: Sequence[int], completions: list[Completion], current: Current
    ) -> Round:
        """Scores the completions, and gives each its advantage."""
        config = self._job.config
        group = self.size.samples
        samples = [
            self._sample(index, each)
            for index, each in zip(np.repeat(indices, group), completions, strict=True)
        ]
        scores = self._judges(samples, current.state, group)
        rewards = scores.values.reshape(len(indices), group, -1)
        totals = advantages.total_rewards(rewards, config)
        self._warn_of_unscored(samples, totals)

        episodes = drawn.episodes
        metrics = drawn.metrics
        tokens = max(sum(sum(each.supervised) for each in episodes), 1)
        kl = np.zeros_like(totals)
        if self.size.steps > 1 or self._penalises_kl:
            old, *reference = self._log_probs(drawn, current)
            if self.size.steps > 1:
                pairs = zip(episodes, old, strict=True)
                episodes = [each._replace(old_log_probs=own.tolist()) for each, own in pairs]
            if reference:
                gaps = [(a - b).sum() for a, b in zip(old, reference[0], strict=True)]
                kl = np.reshape(gaps, totals.shape)
                metrics = metrics | {"kl": float(kl.sum()) / tokens}

        if config.method == "rloo":
            result = advantages.leave_one_out(rewards, kl, config)
        else:
            result = advantages.group_relative(rewards, config)
        episodes = [
            each._replace(numbers={ADVANTAGE: float(value), MEAN_LENGTH: tokens / len(episodes)})
            for each, value in zip(episodes, result.values.flat, strict=True)
        ]
        of_rewards = figures.reward_metrics(self._judges.names, scores, totals, result.deviations)
        shown = figures.shown_completions(samples, totals[0], scores.extras)
        return Round(episodes, of_rewards | metrics, shown)

    def _sample(self, index: int, completion: Completion) -> Sample:
        """Its row has all the data's columns, and as in TRL its text keeps any stop string."""
        row = self._examples.prompt_row(index)
        row = row._replace(columns=self._no_columns | dict(row.columns))
        answer = self._decoder(row.ids, completion)
        config = self._job.config
        if config.data_version == 1:  # its rewards were given the reasoning too, with no marks
            ids = [token for token in answer.ids if token not in self._assets.stop_ids]
            text = tokenizer_of(self._assets).decode(ids, skip_special_tokens=True)
            answer = answer._replace(text=text, content=text, reasoning="")
        elif config.keep_reasoning_in_content and self._decoder.has_plain_marks:
            answer = answer._replace(content=answer.text, reasoning="")
        return Sample(row, answer)

    @cached_property
    def _decoder(self) -> AnswerDecoder:
        return decoder_for(self._assets)

    @property
    def _penalises_kl(self) -> bool:
        return self._job.config.method == "rloo" and self._job.uses_reference

    def _warn_of_unscored(self, samples: Sequence[Sample], totals: np.ndarray) -> None:
        unscored = np.flatnonzero(np.isnan(totals))
        if len(unscored) and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Every reward function gave None for %s. Such a sample has an advantage of 0.",
                samples[unscored[0]],
            )

    def _log_probs(self, drawn: Round, current: Current) -> list[list[np.ndarray]]:
        """Returns the completions' log-probabilities under the policy, and under any reference.

        The sampler's own are rounded otherwise, so their ratio to the step's would not start at 1.
        """
        by_model: list[list[np.ndarray]] = [[], []] if self._penalises_kl else [[]]
        for update in range(self.updates_in(drawn)):
            heed_signals()
            batch = self.batch(drawn, update)
            with jax.set_mesh(self._job.mesh):
                scores = jax.device_get(self._score(current.params, current.others, batch))
            for of_model, values in zip(by_model, scores, strict=True):
                of_model += self._rows(drawn, update).by_episode(values)
        return by_model

    @cached_property
    def _score(self) -> jax.stages.Wrapped:
        mesh = self._job.mesh
        return jax.jit(
            partial(_score_batch, self._job, self._penalises_kl),
            out_shardings=NamedSharding(mesh, PartitionSpec()),
            compiler_options=compiler_options(mesh),
        )


def _episode(prompt: list[int], ids: list[int], is_masked: bool) -> Episode:
    """A masked completion still counts as one, and its first token is enough for that."""
    if is_masked:
        return Episode(prompt, ids[:1], [False], {})
    return Episode(prompt, ids, [True] * len(ids), {})


def _score_batch(
    job: Job, with_reference: bool, params: Tree, others: OtherWeights, batch: Batch
) -> list[Float[Array, "micro_batches rows length"]]:
    def score(rows: TokenBatch) -> list[Float[Array, "rows length"]]:
        models = bind(job, params, others)
        predictions = [models.policy(rows), *([models.reference(rows)] if with_reference else [])]
        order = jnp.argsort(rows.tokens.index)  # ring attention reorders the tokens
        scores = [each.at_temperature(job.config.temperature).log_probs() for each in predictions]
        return [jnp.take_along_axis(each, order, axis=1) for each in scores]

    with precision_for(job.model.dtype):
        return jax.lax.map(score, token_batch(job, batch, group_size=1))
