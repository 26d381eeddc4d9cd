"""`generate` and `sample`: answers from a stored model."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from easydel_like.assembly.assets import ModelAssets
from easydel_like.config import RunConfig
from easydel_like.config.online import OnlineKeys
from easydel_like.console import silenced
from easydel_like.data import PromptRow
from easydel_like.data.example import images_of
from easydel_like.outputs.opening import open_model
from easydel_like.planning.advice import advising
from easydel_like.runtime import hosts
from easydel_like.runtime.memory import releasing_arrays
from easydel_like.sampling.answers import Answer
from easydel_like.sampling.choosing import Sampling
from easydel_like.sampling.files import read_prompts
from easydel_like.sampling.sampler import refuse_reward_model
from easydel_like.sampling.text import (
    OPTIONS,
    PromptFormat,
    Prompts,
    Request,
    Tools,
    no_such_option,
)
from easydel_like.step.job import make_job

Method = TypeVar("Method", bound=Callable[..., Any])


def generate(
    source: str | os.PathLike[str],
    prompts: Prompts,
    *,
    base_model: str | None = None,
    max_new_tokens: int = 128,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    stop: str | Sequence[str] = (),
    seed: int = 0,
    chat: bool | None = None,
    tools: Tools | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    **keys: Any,
) -> str | list[str]:
    """Answers prompts, written as they were in training.

    Args:
      source: A model, an adapter, a checkpoint or a run's output folder.
      prompts: A text, a list of messages or a list of token ids, or a list of those.
      base_model: Where an adapter's base is, if it has moved.
      max_new_tokens: The longest answer.
      temperature: 0 is greedy. Above 0, tokens are sampled.
      top_k: Sample among so many of the likeliest tokens; 0 means all.
      top_p: Sample among the likeliest tokens that hold this share of the probability.
      min_p: Leave out tokens that are less likely than this share of the likeliest one.
      repetition_penalty: Above 1, it lowers the logits of tokens that have occurred.
      stop: Texts that end an answer, and are left out of it.
      seed: For sampling.
      chat: Whether a text is a user's turn. By default it is, unless training used plain text.
      tools: Functions that the model may call, or their `module.function` names. The answer is
        then its last turn. Bare schemas are only written into the prompt.
      chat_template_kwargs: Variables for the chat template, on top of those of training.
      **keys: Keys of the run configuration, such as `sharding_array`.

    Returns:
      The answer, or a list of answers to a list of prompts.

    Example:
      >>> easydel_like.generate("model-out", "What is the capital of Italy?")
    """
    sampling = Sampling(max_new_tokens, temperature, top_k, top_p, min_p, repetition_penalty, stop)
    form = PromptFormat(chat, tools, chat_template_kwargs)
    if base_model:
        keys["base_model"] = base_model
    request, answers = _answer(
        source, keys, lambda assets: Request.of(assets, prompts, form, sampling, seed)
    )
    return request.texts(answers)


def with_generate_options(method: Method) -> Method:
    """Shows `generate`'s options in the signature of a method that takes them as `**options`."""
    signature = inspect.signature(method)
    *own, _ = signature.parameters.values()
    options = [x for name, x in inspect.signature(generate).parameters.items() if name in OPTIONS]
    method.__signature__ = signature.replace(parameters=[*own, *options])  # type: ignore[attr-defined]
    return method


def sample(
    source: str | os.PathLike[str],
    prompts: Prompts,
    sampling: Sampling = Sampling(temperature=1.0),  # noqa: B008
    *,
    samples: int = 1,
    seed: int = 0,
    chat: bool | None = None,
    tools: Tools | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    **keys: Any,
) -> list[Answer]:
    """Is `generate` with several answers to a prompt, and with their ids and log-probabilities.

    Args:
      source: A model, an adapter, a checkpoint or a run's output folder.
      prompts: A text, a list of messages or a list of token ids, or a list of those.
      sampling: How answers are drawn.
      samples: The answers to each prompt. The prompt is read once for all of them.
      seed: With a prompt's tokens, it decides that prompt's answers.
      chat: As in `generate`.
      tools: As in `generate`.
      chat_template_kwargs: As in `generate`.
      **keys: Keys of the run configuration, such as `base_model` or `decode_batch_size`.

    Returns:
      The answers to the first prompt, then those to the second, and so on.

    Example:
      >>> answers = easydel_like.sample("model-out", "Name a colour.", samples=4)
      >>> max(answers, key=lambda answer: sum(answer.log_probs)).text
    """
    form = PromptFormat(chat, tools, chat_template_kwargs)
    _, answers = _answer(
        source, keys, lambda assets: Request.of(assets, prompts, form, sampling, seed, samples)
    )
    return answers


def answer_file(
    source: str,
    entry: Mapping[str, Any],
    form: PromptFormat,
    sampling: Sampling,
    *,
    seed: int,
    samples: int,
    keys: Mapping[str, Any],
) -> list[tuple[PromptRow, Answer]]:
    """Is `sample` for the rows of a data file, which `entry` names as one of `datasets` does."""
    rows: list[PromptRow] = []

    def request_for(assets: ModelAssets) -> Request:
        prompts = read_prompts(entry, assets, form)
        rows.extend(prompts.rows)
        return prompts.request(assets, form, sampling, seed, samples)

    _, answers = _answer(source, keys, request_for)
    return [(rows[number // samples], answer) for number, answer in enumerate(answers)]


@releasing_arrays()
def _answer(
    source: str | os.PathLike[str],
    keys: Mapping[str, Any],
    request_for: Callable[[ModelAssets], Request],
) -> tuple[Request, list[Answer]]:
    """Opens the model, and makes the request before it reads any weights."""
    known = RunConfig.model_fields.keys() - OnlineKeys.model_fields.keys()
    if unknown := sorted(keys.keys() - known):
        raise no_such_option(unknown[0])
    hosts.start_runtime()
    opened = open_model(source, for_inference=True, **keys)
    refuse_reward_model(opened.assembly.spec.model)
    request = request_for(opened.assembly.assets)
    if any(map(images_of, request.prompts)) and not opened.assembly.spec.arch.tower:
        with silenced():
            opened = open_model(source, for_inference=True, **{**keys, "load_vision_tower": True})
    assembly = opened.assembly
    with advising(make_job(assembly.config, assembly.spec)):
        params = opened.load().params
        return request, request.answers(assembly.spec, params, assembly.assets, assembly.config)
