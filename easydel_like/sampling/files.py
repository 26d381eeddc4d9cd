"""The prompts of a data file, written as the model's prompts were in training."""

from collections.abc import Mapping
from typing import Any

from easydel_core.errors import UserError
from easydel_like.assembly.assets import ModelAssets
from easydel_like.config import DatasetSpec
from easydel_like.console import log
from easydel_like.data import read_rows
from easydel_like.data.prompt_rows import PromptReader, PromptRow
from easydel_like.data.terminal import printable
from easydel_like.sampling.text import PromptFormat, tokenizer_of


def read_prompts(
    entry: Mapping[str, Any], assets: ModelAssets, form: PromptFormat
) -> list[PromptRow]:
    """Reads every row of what `entry`, with the keys of an entry of `datasets`, names."""
    spec = DatasetSpec(**entry, chat_template_kwargs=form.variables(assets))
    read = PromptReader(spec, tokenizer_of(assets), chat=form.is_chat(assets), today=assets.today)
    rows = [read(row) for row in read_rows(spec, evaluation=True)]
    if not rows:
        raise UserError(f"{spec.path} has no rows. Check the file, and split.")
    for warning in read.findings.warnings(str(spec.path)).values():
        log.warning("%s", printable(warning))
    return rows
