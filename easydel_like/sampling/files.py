"""The prompts of a data file, written as the model's prompts were in training."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from easydel_core.errors import UserError
from easydel_like.assembly.assets import ModelAssets
from easydel_like.config import DatasetSpec, RunConfig
from easydel_like.console import log
from easydel_like.data import ExampleGroup, Group, PromptRow, read_rows
from easydel_like.data.entry import Entry
from easydel_like.data.fitting import Fitter
from easydel_like.data.groups import Columns
from easydel_like.data.prompt_rows import read_prompt
from easydel_like.data.terminal import printable
from easydel_like.data.tokenizing import Tokenizing
from easydel_like.sampling.choosing import Sampling
from easydel_like.sampling.text import PromptFormat, Request, tokenizer_of


class FilePrompts(NamedTuple):
    ids: Sequence[list[int]]
    rows: list[PromptRow]

    def request(
        self, assets: ModelAssets, form: PromptFormat, sampling: Sampling, seed: int, samples: int
    ) -> Request:
        """With tools to run, the prompts are written again, with their schemas."""
        if form.toolbox is None:
            return Request(self.ids, sampling, seed, samples)
        return Request.of(assets, [row.prompt for row in self.rows], form, sampling, seed, samples)


class _EveryPrompt:
    """Reads prompts of any length."""

    adds_bos = False

    def examples(self, row: Columns) -> Group:
        return read_prompt(row)

    def fit(self, group: ExampleGroup, fitter: Fitter) -> Sequence[ExampleGroup]:
        return [group]


def read_prompts(keys: Mapping[str, Any], assets: ModelAssets, form: PromptFormat) -> FilePrompts:
    """Reads every row of what `keys`, which are those of an entry of `datasets`, name."""
    shape = "chat_template" if form.is_chat(assets) else None
    spec = DatasetSpec(**keys, type=shape, chat_template_kwargs=form.variables(assets))
    tokenizer = tokenizer_of(assets)
    entry = Entry(spec, RunConfig(base_model="", chat_template_date=assets.today), tokenizer)
    tokenizing = Tokenizing(
        entry, _EveryPrompt(), vocab_size=max(tokenizer.get_vocab().values()) + 1
    )
    groups = [x for row in read_rows(spec, evaluation=True) for x in tokenizing.groups_of(row)]
    if not groups:
        raise UserError(f"{spec.path} has no rows. Check the file, and split.")
    for warning in entry.findings.warnings(str(spec.path)).values():
        log.warning("%s", printable(warning))
    ids = [group.examples[0].start() for group in groups]
    return FilePrompts(ids, [group.row for group in groups if group.row])
