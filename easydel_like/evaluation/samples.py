"""Answers to a few prompts before and after training, for the report."""

from collections.abc import Sequence
from typing import NamedTuple

from easydel_core.errors import UserError
from easydel_like.assembly.assets import ModelAssets
from easydel_like.config import RunConfig
from easydel_like.console import log
from easydel_like.data import Example, PreparedData
from easydel_like.data.display import with_short_placeholders
from easydel_like.data.example import images_of
from easydel_like.data.images.files import thumbnail
from easydel_like.sampling.answers import Answer
from easydel_like.sampling.text import prompt_ids


class SamplePrompt(NamedTuple):
    text: str
    ids: list[int]

    def thumbnails(self) -> list[str]:
        return [thumbnail(picture.file) for picture in images_of(self.ids)]


def sample_prompts(
    config: RunConfig, assets: ModelAssets, data: PreparedData
) -> list[SamplePrompt]:
    """Returns `sample_prompts`, and the prompts of the first `eval_table_size` examples."""
    if config.eval_table_size and assets.tokenizer is None:
        raise UserError(
            "eval_table_size needs a tokenizer, and the model has none. Set tokenizer_config."
        )
    prompts = [SamplePrompt(text, prompt_ids(assets, text)) for text in config.sample_prompts]
    examples = data.train if data.eval is None else data.eval
    for index in range(min(config.eval_table_size, len(examples))):
        last = examples.group(index).examples[-1]
        ids = last.start() if config.reads_prompts else _prompt_of(last)
        text = assets.tokenizer.decode(ids)  # type: ignore[union-attr]
        for number, picture in enumerate(images_of(ids), start=1):
            text += f"\n[Image {number}: {picture.name}]"
        if last.images:
            text = with_short_placeholders(text, last.images[0].imager.tokens[0])
        prompts.append(SamplePrompt(text, ids))
    return prompts


def _prompt_of(example: Example) -> list[int]:
    """Returns what comes before the first supervised token, or else the example's first half."""
    length = int(example.supervised.argmax())
    if length <= 1:
        length = max(len(example.input_ids) // 2, 1)
    return example.start(length)


def warn_of_endless_answers(answers: Sequence[Answer], config: RunConfig) -> None:
    """Warns if the trained model's answers reach the length limit without a stop token."""
    if endless := sum(not answer.has_stopped for answer in answers):
        log.warning(
            "%d of %d sample answers did not stop within eval_max_new_tokens (%d). If your answers "
            "are longer than that, raise it. Otherwise the model has not learnt to stop: see "
            "docs/start/troubleshooting.md.",
            endless,
            len(answers),
            config.eval_max_new_tokens,
        )
