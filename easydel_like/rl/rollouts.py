"""From prompts and the current weights to a round, and from a round to its updates."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from easydel_core.errors import UserError
from easydel_like.batching.rows import Update, packed
from easydel_like.batching.streamed import StreamFailed
from easydel_like.config import RunConfig
from easydel_like.console import log
from easydel_like.data import Example, ExampleGroup, Examples, PromptRow
from easydel_like.objectives.advantages import RewardMethod, total_rewards
from easydel_like.objectives.ratios import ADVANTAGE, MEAN_LENGTH, OLD_LOG_PROB
from easydel_like.rl import metrics
from easydel_like.rl.players import Player, Prompt
from easydel_like.rl.reward_functions import Sample, TrainerState
from easydel_like.rl.rewards import Rewards
from easydel_like.rl.round import Round
from easydel_like.rl.shape import shape_for
from easydel_like.sampling.answers import Answer
from easydel_like.sampling.choosing import Sampling
from easydel_like.sampling.sampler import SamplerSize
from easydel_like.sampling.text import sampler_for
from easydel_like.step.job import Job
from easydel_like.step.rounds import RoundSize
from easydel_like.step.scoring import Model, Scorer
from easydel_like.step.source import Policy

HELD_OUT_ROUND = 2**32 - 1  # a number that no round of training has
NO_WEIGHTS = (
    "The data has weights, which the student's own answers would not get. Remove field_weight and "
    "the messages' weights, or set kd_on_policy: 0."
)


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


class Rollouts:
    """Draws rounds from one set of prompts. Every host calls it together.

    With `is_held_out`, all the prompts make one round, which is drawn alike each time. With
    `is_streamed`, they are only the first, and later ones may be as long as the keys allow.
    """

    def __init__(
        self,
        job: Job,
        player: Player,
        rewards: Rewards,
        prompts: Examples,
        column_names: Sequence[str],
        *,
        is_held_out: bool = False,
        is_streamed: bool = False,
    ) -> None:
        config = job.config
        if prompts.has_weights:
            raise UserError(NO_WEIGHTS)
        size = job.round_size
        self._prompts_in_a_round = size.prompts
        if is_held_out:
            samples = (config.has_rewards and config.num_generations_eval) or size.samples
            size = RoundSize(samples, size.per_update)
            most = math.ceil((config.max_eval_steps or 0) * size.per_update / samples)
            self._prompts_in_a_round = min(len(prompts), most or len(prompts))
        self.size = size
        self._job = job
        self._player = player
        self._rewards = rewards
        self._no_columns = dict.fromkeys(column_names)
        self._examples = prompts
        self._has_warned = False
        longest_prompt = int(prompts.lengths.max())
        if is_streamed:
            room_for_answer = config.max_completion_length if config.reads_prompts else 0
            longest_prompt = config.sequence_len - room_for_answer
        elif not config.reads_prompts:
            longest_prompt = max(len(_as_episode(example).prompt) for example in prompts)
        if not is_streamed:
            longest_prompt = _with_room_to_grow(longest_prompt, player.added_tokens, config)
        longest = max(longest_prompt + config.max_completion_length, int(prompts.lengths.max()))
        self.shape = shape_for(job, size, longest_prompt, longest)
        rows = config.decode_batch_size
        has_turns = config.has_tools and config.reads_prompts
        image_tokens = int(prompts.image_tokens.max())
        if is_streamed and job.arch.tower:
            image_tokens = longest_prompt
        sampler_size = SamplerSize(
            self._prompts_in_a_round,
            longest_prompt,
            size.samples,
            rows,
            image_tokens,
            has_turns,
        )
        self.sampler = sampler_for(job.spec, player.assets, sampling_of(config), sampler_size)
        if not config.rollout_func:  # it may add columns
            rewards.functions.check_columns(column_names)
        for index in range(len(prompts) if has_turns else 0):
            player.check(self._prompt_of(prompts.group(index)))
        models: tuple[Model, ...] = ("policy", "reference")
        self._scorers = {model: Scorer(job, model, config.temperature) for model in models}

    @property
    def metric_names(self) -> list[str]:
        """Those of a round, but for any that the reward functions log."""
        return [*metrics.metric_names(self._rewards.names), *self._player.metric_names]

    def draw_all(self, policy: Policy, state: TrainerState) -> Round:
        """Returns the one round of held-out prompts."""
        groups = [self._examples.group(index) for index in range(self._prompts_in_a_round)]
        return self.draw(groups, HELD_OUT_ROUND, policy, state)

    def draw(
        self, groups: Sequence[ExampleGroup], number: int, policy: Policy, state: TrainerState
    ) -> Round:
        """Returns the round of these prompts. Its `number` seeds it, with the run's seed."""
        config = self._job.config
        given = [_as_episode(group.examples[0]) for group in groups]
        if any(example.per_token for example in given):  # a late row of a stream
            raise StreamFailed(NO_WEIGHTS)
        coin = np.random.RandomState([config.seed, number, 0]).random_sample()
        takes_given = number == HELD_OUT_ROUND or coin >= config.kd_on_policy
        if takes_given and not config.reads_prompts:
            return Round([ExampleGroup([example]) for example in given], {})

        prompts = [x for x in map(self._prompt_of, groups) for _ in range(self.size.samples)]
        samples, of_turns = self._player(
            self.sampler, policy.params, prompts, [config.seed, number]
        )
        is_truncated = np.array([self._is_truncated(sample.answer) for sample in samples])
        is_masked = is_truncated & config.mask_truncated_completions & config.has_rewards
        episodes = list(map(_episode, samples, is_masked))
        lengths = np.array([sum(x.answer.sampled) or len(x.answer.ids) for x in samples])
        drawn = Round(episodes, metrics.length_metrics(lengths, is_truncated) | of_turns)
        if not config.has_rewards:
            return drawn
        return self._rewarded(drawn, samples, policy, state)

    def updates_in(self, drawn: Round) -> int:
        return math.ceil(len(drawn.episodes) / self.size.per_update)

    def update(self, drawn: Round, number: int) -> Update:
        """Returns one update's share of a round."""
        first = number * self.size.per_update
        episodes = drawn.episodes[first : first + self.size.per_update]
        update = packed(episodes, self.shape.length, self.shape.shares_prompts)
        return update._replace(metrics=drawn.metrics)

    def _rewarded(
        self, drawn: Round, samples: list[Sample], policy: Policy, state: TrainerState
    ) -> Round:
        """Scores the completions, and gives each its advantage."""
        config = self._job.config
        method = self._job.method
        assert isinstance(method, RewardMethod)
        scores = self._rewards(samples, state, self.size.samples)
        rewards = scores.values.reshape(len(samples) // self.size.samples, self.size.samples, -1)
        totals = total_rewards(rewards, config)
        self._warn_of_unscored(samples, totals)

        examples = [episode.examples[0] for episode in drawn.episodes]
        of_round = drawn.metrics
        tokens = max(sum(int(example.supervised.sum()) for example in examples), 1)
        kl = np.zeros_like(totals)
        penalises_kl = method.penalises_kl and self._job.uses_reference
        if self.size.steps > 1 or penalises_kl:
            old = self._log_probs("policy", drawn, policy)
        if self.size.steps > 1:
            pairs = zip(examples, old, strict=True)
            examples = [example._replace(per_token={OLD_LOG_PROB: own}) for example, own in pairs]
        if penalises_kl:
            reference = self._log_probs("reference", drawn, policy)
            kl = np.reshape([(a - b).sum() for a, b in zip(old, reference, strict=True)], kl.shape)
            of_round = of_round | {"kl": float(kl.sum()) / tokens}

        advantages = method.advantages(rewards, kl, config)
        episodes = [
            ExampleGroup([example], {ADVANTAGE: float(value), MEAN_LENGTH: tokens / len(examples)})
            for example, value in zip(examples, advantages.values.flat, strict=True)
        ]
        names = self._rewards.names
        of_rewards = metrics.reward_metrics(names, scores, totals, advantages.deviations)
        shown = metrics.shown_completions(samples, totals[0], scores.extras)
        return Round(episodes, of_rewards | of_round, shown, totals)

    def _prompt_of(self, group: ExampleGroup) -> Prompt:
        """Its row has all the data's columns."""
        example = _as_episode(group.examples[0])
        row = group.row or PromptRow("", {}, "an example")
        row = row._replace(columns=self._no_columns | dict(row.columns))
        return Prompt(row, example.start(example.prompt_length))

    def _is_truncated(self, answer: Answer) -> bool:
        """As in TRL, a single turn that ends with padding has ended."""
        tokenizer = self._player.assets.tokenizer
        ends_in_padding = tokenizer is not None and answer.ids[-1] == tokenizer.pad_token_id
        return not answer.has_stopped and not (ends_in_padding and not answer.messages)

    def _warn_of_unscored(self, samples: Sequence[Sample], totals: np.ndarray) -> None:
        unscored = np.flatnonzero(np.isnan(totals))
        if len(unscored) and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Every reward function gave None for %s. Such a sample has an advantage of 0.",
                samples[unscored[0]],
            )

    def _log_probs(self, model: Model, drawn: Round, policy: Policy) -> list[np.ndarray]:
        """Returns each episode's log-probabilities.

        The sampler's own are rounded otherwise, so their ratio to the step's would not start at 1.
        """
        shape = dataclasses.replace(self.shape, extra_names=())
        each = []
        for number in range(self.updates_in(drawn)):
            update = self.update(drawn, number)
            scores = self._scorers[model](policy.params, policy.others.weights, update, shape)
            each += [scores[index][0] for index in sorted(scores)]
        return each


def _as_episode(example: Example) -> Example:
    """The prompt is what comes before the first supervised token, or else all of the example."""
    return example._replace(
        prompt_length=int(example.supervised.argmax()) or len(example.input_ids)
    )


def _with_room_to_grow(longest: int, added: int, config: RunConfig) -> int:
    """Returns the longest prompt with the tools' schemas, and what an environment may add."""
    most = config.sequence_len - config.max_completion_length
    if added and longest + added > most:
        raise UserError(
            f"With the tools' schemas, a prompt may have {longest + added:,} tokens, and with its "
            f"completion would pass sequence_len. Raise that by {longest + added - most:,}."
        )
    if not config.has_own_prompts:
        return longest + added
    return min(longest + added + config.max_observation_length, most)


def _episode(sample: Sample, is_masked: bool) -> ExampleGroup:
    """A masked completion still counts as one, and its first token is enough for that."""
    answer = sample.answer
    example = Example.of_answer(sample.prompt_ids, answer.ids[:1] if is_masked else answer.ids)
    if is_masked or answer.sampled:
        example.supervised[len(example.prompt) :] = False if is_masked else answer.sampled
    return ExampleGroup([example])
