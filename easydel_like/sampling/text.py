"""Generation in text: prompts are written as in training, and answers are decoded."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

from easydel_core.errors import UserError
from easydel_core.lora import Tree
from easydel_like.assembly.assets import ModelAssets
from easydel_like.assembly.spec import ModelSpec
from easydel_like.data import encode_prompt
from easydel_like.sampling.decoding import Sampling, generate_ids

Prompt = str | Sequence[Mapping[str, Any]]  # a text, or a list of messages
Prompts = Prompt | Sequence[Prompt]
Tools = Sequence[Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class PromptFormat:
    """How a prompt is written. What is None is as it was in training."""

    chat: bool | None = None
    tools: Tools | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None


class Answer(NamedTuple):
    text: str
    has_stopped: bool  # at a stop token, and not at the length limit


def prompt_ids(assets: ModelAssets, prompt: Prompt, form: PromptFormat | None = None) -> list[int]:
    """Returns the tokens that the model is to continue."""
    tokenizer = assets.tokenizer
    if tokenizer is None:
        raise UserError(
            "Generating text needs a tokenizer, and the model has none. Set tokenizer_config."
        )
    form = form or PromptFormat()
    is_chat = assets.is_chat if form.chat is None else form.chat
    if is_chat is None:
        is_chat = bool(tokenizer.chat_template)
    if form.chat_template_kwargs and isinstance(prompt, str) and not is_chat:
        raise UserError("chat_template_kwargs are for the chat template. Turn chat on.")
    variables = {**assets.chat_template_kwargs, **(form.chat_template_kwargs or {})}
    return encode_prompt(
        tokenizer, prompt, chat=is_chat, tools=form.tools, chat_template_kwargs=variables
    )


def continue_ids(
    spec: ModelSpec,
    params: Tree,
    assets: ModelAssets,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    seed: int = 0,
) -> list[Answer]:
    """Returns the answer to each tokenised prompt."""
    assert assets.tokenizer is not None
    continuations = generate_ids(spec.model, params, prompts, sampling, assets.stop_ids, seed)
    return [
        Answer(
            text=assets.tokenizer.decode(ids, skip_special_tokens=True),
            has_stopped=len(ids) < sampling.max_new_tokens,
        )
        for ids in continuations
    ]


@dataclasses.dataclass(frozen=True)
class Request:
    """Tokenised prompts, and how to answer them. Making one needs no weights."""

    prompts: list[list[int]]
    is_single: bool  # whether one prompt was given, and not a list of them
    sampling: Sampling
    seed: int

    @classmethod
    def of(
        cls,
        assets: ModelAssets,
        prompts: Prompts,
        form: PromptFormat,
        sampling: Sampling,
        seed: int,
    ) -> "Request":
        is_single = isinstance(prompts, str) or (
            len(prompts) > 0 and isinstance(prompts[0], Mapping)
        )
        listed = cast(Sequence[Prompt], [prompts] if is_single else prompts)
        return cls([prompt_ids(assets, each, form) for each in listed], is_single, sampling, seed)

    def answer(self, spec: ModelSpec, params: Tree, assets: ModelAssets) -> str | list[str]:
        answers = continue_ids(spec, params, assets, self.prompts, self.sampling, self.seed)
        texts = [answer.text for answer in answers]
        return texts[0] if self.is_single else texts
