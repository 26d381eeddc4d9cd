"""`generate`: answers from a stored model."""

import os
from collections.abc import Mapping
from typing import Any

from easydel_core.errors import UserError, did_you_mean
from easydel_like.config import RunConfig
from easydel_like.outputs.opening import open_model
from easydel_like.planning.advice import advising
from easydel_like.runtime import hosts
from easydel_like.runtime.memory import releasing_arrays
from easydel_like.sampling.decoding import Sampling, refuse_reward_model
from easydel_like.sampling.text import PromptFormat, Prompts, Request, Tools
from easydel_like.step.job import make_job

OPTIONS = (
    "max_new_tokens",
    "temperature",
    "top_k",
    "top_p",
    "seed",
    "chat",
    "tools",
    "chat_template_kwargs",
)


@releasing_arrays()
def generate(
    source: str | os.PathLike[str],
    prompts: Prompts,
    *,
    base_model: str | None = None,
    max_new_tokens: int = 128,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    seed: int = 0,
    chat: bool | None = None,
    tools: Tools | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    **keys: Any,
) -> str | list[str]:
    """Answers prompts, written as they were in training. It is for checking a result.

    Args:
      source: A model, an adapter, a checkpoint or a run's output folder.
      prompts: A text or a list of messages, or a list of those.
      base_model: Where an adapter's base is, if it has moved.
      max_new_tokens: The longest answer.
      temperature: 0 is greedy. Above 0, tokens are sampled.
      top_k: Sample among so many of the likeliest tokens; 0 means all.
      top_p: Sample among the likeliest tokens that hold this share of the probability.
      seed: For sampling.
      chat: Whether a text is a user's turn. By default it is, unless training used plain text.
      tools: Tool schemas for the chat template.
      chat_template_kwargs: Variables for the chat template, on top of those of training.
      **keys: Keys of the run configuration, such as `sharding_array`.

    Returns:
      The answer, or a list of answers to a list of prompts.

    Example:
      >>> easydel_like.generate("model-out", "What is the capital of Italy?")
    """
    if unknown := sorted(keys.keys() - RunConfig.model_fields.keys()):
        raise UserError(
            f"{unknown[0]} is no option of generate.{did_you_mean(unknown[0], OPTIONS)} It has "
            f"{', '.join(OPTIONS)}."
        )
    sampling = Sampling(max_new_tokens, temperature, top_k, top_p)
    if base_model:
        keys["base_model"] = base_model
    hosts.start_runtime()
    opened = open_model(source, for_inference=True, **keys)
    assembly = opened.assembly
    refuse_reward_model(assembly.spec.model)
    form = PromptFormat(chat, tools, chat_template_kwargs)
    request = Request.of(assembly.assets, prompts, form, sampling, seed)
    with advising(make_job(assembly.config, assembly.spec)):
        return request.answer(assembly.spec, opened.load().params, assembly.assets)
