"""What turns a round's prompts into samples: one turn each, or several with tools between."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Protocol

from easydel_core.errors import UserError
from easydel_core.lora import Tree
from easydel_like.assembly.assets import ModelAssets
from easydel_like.config import RunConfig
from easydel_like.data import PromptRow
from easydel_like.data.example import images_of
from easydel_like.reporting.callback import Record
from easydel_like.rl.environments import Environments, Start
from easydel_like.rl.reward_functions import Sample
from easydel_like.sampling.answers import Answer, AnswerDecoder
from easydel_like.sampling.sampler import Sampler
from easydel_like.sampling.scheduler import Completion
from easydel_like.sampling.text import PromptFormat, prompt_ids, tokenizer_of
from easydel_like.sampling.tools.conversations import METRICS, Conversation, converse
from easydel_like.sampling.tools.dialect import Dialect
from easydel_like.sampling.tools.toolbox import Toolbox


class Prompt(NamedTuple):
    row: PromptRow
    ids: list[int]  # as the data has them


class Played(NamedTuple):
    samples: list[Sample]
    metrics: Record


class Player(Protocol):
    """Every host calls it together.

    Attributes:
      assets: The model's, with any more tokens that end a turn.
      added_tokens: The most by which it surely lengthens a prompt of the data.
      metric_names: Those of `Played`.
    """

    assets: ModelAssets
    added_tokens: int = 0
    metric_names: Sequence[str] = ()

    def __call__(
        self, sampler: Sampler, params: Tree, prompts: Sequence[Prompt], seed: Sequence[int]
    ) -> Played:
        """Returns a sample for each prompt. Those of a group come side by side."""

    def check(self, prompt: Prompt) -> None:
        """Refuses a prompt of the data that it could not play."""


@dataclasses.dataclass
class SingleTurn(Player):
    config: RunConfig
    assets: ModelAssets

    def __call__(
        self, sampler: Sampler, params: Tree, prompts: Sequence[Prompt], seed: Sequence[int]
    ) -> Played:
        completions = sampler.complete(params, [prompt.ids for prompt in prompts], seed)
        pairs = zip(prompts, completions, strict=True)
        return Played([Sample(row, self.answer(ids, each), ids) for (row, ids), each in pairs], {})

    def check(self, prompt: Prompt) -> None:
        pass

    def answer(self, prompt: Sequence[int], completion: Completion) -> Answer:
        """As in TRL, its text keeps any stop string."""
        answer = self._decoder(prompt, completion)
        if self.config.data_version == 1 and self.config.has_rewards:
            # Its rewards were given the reasoning too, with no marks.
            ids = [token for token in answer.ids if token not in self.assets.stop_ids]
            text = tokenizer_of(self.assets).decode(ids, skip_special_tokens=True)
            return answer._replace(text=text, content=text, reasoning="")
        if self.config.keep_reasoning_in_content and self._decoder.has_plain_marks:
            return answer._replace(content=answer.text, reasoning="")
        return answer

    @cached_property
    def _decoder(self) -> AnswerDecoder:
        return AnswerDecoder(self.assets.tokenizer, self.assets.stop_ids)


class WithTools(Player):
    metric_names = METRICS

    def __init__(
        self, config: RunConfig, assets: ModelAssets, environments: Environments | None
    ) -> None:
        self._config = config
        self._environments = environments
        self._toolbox = Toolbox.of(config.tools)
        self._dialect = Dialect.of(assets, assets.chat_template_kwargs)
        self.assets = assets.with_stop_ids(self._dialect.stop_ids)
        samples = environments.samples.values() if environments else ()
        toolboxes = [each.toolbox for each in samples] or [self._toolbox]
        # A whole short prompt is more than its schemas add.
        question = PromptRow([{"role": "user", "content": "?"}], {}, "")
        self.added_tokens = max(len(self._ids(Start(question, each))) for each in toolboxes)

    def check(self, prompt: Prompt) -> None:
        row = prompt.row
        if images_of(prompt.ids):
            raise UserError(f"{row.where}: a prompt for tools has no images. Leave it out.")
        for column in ("tools", "chat_template_kwargs"):
            if row.columns.get(column):
                raise UserError(f"{row.where}: the run sets {column}, so remove that column.")
        if self._environments:
            self._environments.check(row)

    def __call__(
        self, sampler: Sampler, params: Tree, prompts: Sequence[Prompt], seed: Sequence[int]
    ) -> Played:
        for prompt in prompts[:: sampler.size.samples]:
            self.check(prompt)
        rows = [prompt.row for prompt in prompts]
        if self._environments:
            starts = self._environments.start(rows, sampler.size.samples)
        else:
            starts = [Start(row, self._toolbox) for row in rows]
        each: list[Conversation] = []
        for number, start in enumerate(starts):
            is_repeat = number % sampler.size.samples and start.row == starts[number - 1].row
            each.append(
                Conversation(each[-1].prompt if is_repeat else self._ids(start), start.toolbox)
            )
            require_room(each[-1].prompt, start.row, sampler)
        answers, metrics = converse(sampler, params, seed, self._dialect, each, self._config)

        samples = []
        for (row, _, environment), own, answer in zip(starts, each, answers, strict=True):
            samples.append(Sample(row, answer, own.prompt, environment and environment.instance))
            is_in_use = any(outcome.has_timed_out for outcome in own.outcomes)
            if self._environments and environment and not is_in_use:
                self._environments.give_back(environment)
        return Played(samples, metrics)

    def _ids(self, start: Start) -> list[int]:
        form = PromptFormat(True, start.toolbox.schemas or None)
        return prompt_ids(self.assets, start.row.prompt, form)


def require_room(ids: Sequence[int], row: PromptRow, sampler: Sampler) -> None:
    if len(ids) > sampler.size.longest_prompt:
        raise UserError(
            f"The prompt of {row.where} has grown to {len(ids):,} tokens, and there is room for "
            f"{sampler.size.longest_prompt:,}. Raise max_observation_length and sequence_len."
        )
