"""Generation in text: prompts are written as in training, and answers are decoded."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np
import xxhash

from easydel_core.errors import UserError, did_you_mean
from easydel_core.lora import Tree
from easydel_like.assembly.assets import ModelAssets
from easydel_like.assembly.spec import ModelSpec
from easydel_like.batching.packing import power_of_two_above
from easydel_like.config import RunConfig
from easydel_like.config.online import Function
from easydel_like.config.section import MOST_ROWS
from easydel_like.data import Tokenizer, encode_prompt
from easydel_like.data.example import PromptIds, images_of
from easydel_like.sampling.answers import Answer, AnswerDecoder
from easydel_like.sampling.choosing import Sampling
from easydel_like.sampling.sampler import SHORTEST_BUCKET, Sampler, SamplerSize
from easydel_like.sampling.tools.conversations import Conversation, converse
from easydel_like.sampling.tools.dialect import Dialect
from easydel_like.sampling.tools.toolbox import Toolbox

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]  # a text, messages, or token ids
Prompts = Prompt | Sequence[Prompt]
Tools = Sequence[Mapping[str, Any] | Function]  # schemas to show, or functions to run


@dataclasses.dataclass(frozen=True)
class PromptFormat:
    """How a prompt is written. What is None is as it was in training."""

    chat: bool | None = None
    tools: Tools | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None

    def is_chat(self, assets: ModelAssets) -> bool:
        """Whether a text is a user's turn."""
        if self.chat is None and self.toolbox:
            return True
        known = assets.is_chat if self.chat is None else self.chat
        return bool(tokenizer_of(assets).chat_template) if known is None else known

    @cached_property
    def toolbox(self) -> Toolbox | None:
        """The tools, if they are functions and not bare schemas."""
        tools: Any = self.tools
        if not tools or isinstance(tools, str) or all(isinstance(x, Mapping) for x in tools):
            return None
        return Toolbox.of(tools)

    def variables(self, assets: ModelAssets) -> dict[str, Any]:
        return {**assets.chat_template_kwargs, **(self.chat_template_kwargs or {})}


FORMAT_OPTIONS = tuple(field.name for field in dataclasses.fields(PromptFormat))
OPTIONS = (*(field.name for field in dataclasses.fields(Sampling)), "seed", *FORMAT_OPTIONS)


def no_such_option(name: str) -> UserError:
    return UserError(
        f"{name} is no option of generate.{did_you_mean(name, OPTIONS)} It has "
        f"{', '.join(OPTIONS)}. `sample` takes the first seven in a Sampling."
    )


def tokenizer_of(assets: ModelAssets) -> Tokenizer:
    if assets.tokenizer is None:
        raise UserError(
            "Generating text needs a tokenizer, and the model has none. Set tokenizer_config."
        )
    return assets.tokenizer


def prompt_ids(assets: ModelAssets, prompt: Prompt, form: PromptFormat | None = None) -> list[int]:
    """Returns the tokens that the model is to continue."""
    if _holds_ids(prompt):
        return PromptIds(map(int, cast(Sequence[int], prompt)), images_of(prompt))
    tokenizer = tokenizer_of(assets)
    form = form or PromptFormat()
    is_chat = form.is_chat(assets)
    if form.chat_template_kwargs and isinstance(prompt, str) and not is_chat:
        raise UserError("chat_template_kwargs are for the chat template. Turn chat on.")
    variables = form.variables(assets)
    return encode_prompt(
        tokenizer,
        cast(str | Sequence[Mapping[str, Any]], prompt),
        chat=is_chat,
        tools=form.toolbox.schemas if form.toolbox else form.tools,
        chat_template_kwargs=variables,
        today=assets.today,
    )


def _holds_ids(prompt: Prompts) -> bool:
    return len(prompt) > 0 and isinstance(prompt[0], int | np.integer)


def sampler_for(
    spec: ModelSpec, assets: ModelAssets, sampling: Sampling, size: SamplerSize
) -> Sampler:
    """Returns a sampler that stops where the model's answers end."""
    decode = assets.tokenizer.decode if assets.tokenizer else None
    return Sampler.of(spec.model, spec.mesh, sampling, size, assets.stop_ids, decode)


@dataclasses.dataclass(frozen=True)
class Request:
    """Tokenised prompts, and how to answer them. Making one needs no weights."""

    prompts: Sequence[Sequence[int]]
    sampling: Sampling
    seed: int = 0
    samples: int = 1  # of each prompt
    is_single: bool = False  # whether one prompt was given, and not a list of them
    toolbox: Toolbox | None = dataclasses.field(default=None, repr=False)
    dialect: Dialect | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not self.prompts:
            raise UserError("There is no prompt. Give at least one.")
        if not 1 <= self.samples <= MOST_ROWS or (
            self.samples > 1 and not self.sampling.temperature
        ):
            raise UserError(
                f"samples is {self.samples}: expected 1, or up to {MOST_ROWS:,} with a "
                "temperature above 0."
            )

    @classmethod
    def of(
        cls,
        assets: ModelAssets,
        prompts: Prompts,
        form: PromptFormat,
        sampling: Sampling,
        seed: int,
        samples: int = 1,
    ) -> "Request":
        is_single = (
            isinstance(prompts, str)
            or _holds_ids(prompts)
            or (len(prompts) > 0 and isinstance(prompts[0], Mapping))
        )
        listed = cast(Sequence[Prompt], [prompts] if is_single else prompts)
        dialect = Dialect.of(assets, form.variables(assets)) if form.toolbox else None
        ids = [prompt_ids(assets, each, form) for each in listed]
        return cls(ids, sampling, seed, samples, is_single, form.toolbox, dialect)

    @classmethod
    def of_options(cls, assets: ModelAssets, prompts: Prompts, **options: Any) -> "Request":
        """Returns the request that the keywords of `easydel_like.generate` describe."""
        if unknown := sorted(options.keys() - set(OPTIONS)):
            raise no_such_option(unknown[0])
        form = PromptFormat(
            **{name: options.pop(name) for name in FORMAT_OPTIONS if name in options}
        )
        seed = options.pop("seed", 0)
        return cls.of(assets, prompts, form, Sampling(**options), seed)

    def answers(
        self,
        spec: ModelSpec,
        params: Tree,
        assets: ModelAssets,
        config: RunConfig,
        call: int | None = None,
    ) -> list[Answer]:
        """Returns each prompt's samples in turn.

        `call` numbers a request among many. It then joins the seed, and sizes are rounded up to
        powers of two, so that the requests share a few programs.
        """
        prompts = len(self.prompts)
        longest = max(map(len, self.prompts))
        image_tokens = max(sum(x.tokens for x in images_of(each)) for each in self.prompts)
        seed = [self.seed]
        if call is not None:
            prompts = power_of_two_above(prompts)
            longest = max(power_of_two_above(longest), SHORTEST_BUCKET)
            image_tokens = image_tokens and power_of_two_above(image_tokens)
            seed.append(call)
        rows = config.decode_batch_size
        size = SamplerSize(prompts, longest, self.samples, rows, image_tokens, bool(self.toolbox))
        if self.toolbox and self.dialect:
            assets = assets.with_stop_ids(self.dialect.stop_ids)
            sampler = sampler_for(spec, assets, self.sampling, size)
            each = [
                Conversation(x, self.toolbox) for x in self.prompts for _ in range(self.samples)
            ]
            return converse(sampler, params, seed, self.dialect, each, config).answers
        completions = sampler_for(spec, assets, self.sampling, size)(params, self.prompts, seed)
        decode = AnswerDecoder(assets.tokenizer, assets.stop_ids)
        return [
            decode(self.prompts[place // self.samples], completion, self.sampling.stop)
            for place, completion in enumerate(completions)
        ]

    @property
    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(repr(self).encode())

    def texts(self, answers: Sequence[Answer]) -> str | list[str]:
        """Returns the answers' texts as the prompts were given: one, or a list."""
        texts = [answer.text for answer in answers]
        return texts[0] if self.is_single else texts
