"""An entry's prompts as examples, for the methods that train on the model's own answers."""

import dataclasses
import inspect
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xxhash

from easydel_core.errors import UserError
from easydel_like.config import DatasetSpec, RunConfig
from easydel_like.data.counts import Counts
from easydel_like.data.examples import Part, TokenSummarizer, origin_of, starts_of
from easydel_like.data.prompt_rows import PromptReader, PromptRow
from easydel_like.data.reading.columns import CHAT_KEYS
from easydel_like.data.reading.row import Fields, Row
from easydel_like.data.reading.sources import Source, as_row
from easydel_like.data.store import Report, Stored
from easydel_like.data.tokenizer import Tokenizer
from easydel_like.data.vocabulary import Vocabulary
from easydel_like.runtime.importing import import_function

NO_ROOM = "with no room for max_completion_length"
ALL_COLUMNS = "__all__"  # as axolotl spells it in `remove_columns`
CHAT_TYPES = ("chat_template", "sharegpt", "last_answer")
# The keys of an entry that choose labels, which only the model's own tokens get.
LABEL_KEYS = (
    "train_on_inputs",
    "response_template",
    "append_eos",
    "split_long_text",
    "roles_to_train",
    "train_on_eos",
    "train_on_eot",
    "message_field_training",
    "field_weight",
)


def read_prompt_set(
    spec: DatasetSpec,
    source: Source,
    config: RunConfig,
    tokenizer: Tokenizer | None,
    vocab_size: int,
    rows_needed: int | None,
) -> Stored:
    """Reads an entry into memory. A prompt is never cut: one that is too long is dropped."""
    if source.holds_tokens or spec.type not in (None, "completion", *CHAT_TYPES):
        raise UserError(
            f"{source.name} must hold prompts for the model to answer, so its type is unset or "
            "chat_template. Name the prompts' column with `field`, or make them with `transform`."
        )
    vocabulary = Vocabulary(spec, config, tokenizer)
    read = PromptReader(
        spec,
        vocabulary.tokenizer,
        chat=spec.type in CHAT_TYPES,
        today=config.chat_template_date,
        data_version=config.data_version,
    )
    transform = _transform(spec, config, vocabulary.tokenizer)
    room = config.sequence_len - config.max_completion_length
    report = Report(Counts(), {}, [], spec.changed(*LABEL_KEYS))
    rows: list[PromptRow] = []
    for row in source.rows():
        report.counts.read += 1
        prompt = read(transform(row))
        if max(prompt.ids) >= vocab_size:
            raise row.error("it has a token that the model lacks. Use the model's own tokenizer.")
        if len(prompt.ids) <= room:
            rows.append(prompt)
        elif config.excess_length_strategy == "raise":
            raise row.error(f"it has {len(prompt.ids):,} tokens, {NO_ROOM}. Raise sequence_len.")
        else:
            report.counts.drop(NO_ROOM)
            example = f"{row.where} has {len(prompt.ids):,} tokens. Raise sequence_len."
            report.notes.setdefault(NO_ROOM, example)
        if source.is_stream and rows_needed and len(rows) >= rows_needed:
            break
    report.counts.kept = len(rows)
    report.notes |= read.findings.warnings(source.name)
    if not rows:
        return Stored([], report)

    if any(row.is_chat for row in rows):
        report.terminator_ids = sorted(vocabulary.terminator_ids())
    else:
        report.unused_keys += spec.changed(*(key for key in CHAT_KEYS if key not in LABEL_KEYS))
        if vocabulary.tokenizer.eos_token_id is not None:
            report.terminator_ids = [vocabulary.tokenizer.eos_token_id]
    return Stored([_part_of(rows, vocab_size, report.terminator_ids)], report)


def _part_of(rows: list[PromptRow], vocab_size: int, terminator_ids: list[int]) -> Part:
    tokens = np.concatenate([np.array(row.ids, np.int32) for row in rows])
    lengths = np.array([len(row.ids) for row in rows], np.int32)
    mask = np.zeros(len(tokens), bool)
    summarizer = TokenSummarizer(vocab_size)
    summarizer.add(tokens, mask, lengths)
    summary = summarizer.summary()
    # The columns decide the rewards, so a resumed run must have the same.
    digest = xxhash.xxh3_128(summary["digest"].encode())
    for row in rows:
        digest.update(json.dumps(row.columns, default=lambda x: type(x).__name__).encode())
    summary["digest"] = digest.hexdigest()
    summary["trained_ids"] = terminator_ids  # the completions will end with them
    origins = np.array([origin_of([row.ids]) for row in rows], np.uint64)
    part = Part(tokens, mask, starts_of(lengths), lengths, np.zeros_like(lengths), origins, summary)
    return dataclasses.replace(part, prompt_rows=rows)


def _transform(spec: DatasetSpec, config: RunConfig, tokenizer: Tokenizer) -> Callable[[Row], Row]:
    """Returns what the entry's `transform` or `formatting_func` does to a row."""
    removed: list[str] = []
    if spec.transform:
        function, removed = _row_function(spec.transform, config, tokenizer)
    elif spec.formatting_func:
        function = spec.formatting_func
    else:
        return lambda row: row

    def transformed(row: Row) -> Row:
        try:
            result = function(Fields(row.fields))
        except Exception as error:
            raise row.error(f"the entry's function raised {error!r}. Mend either.") from error
        changes = as_row({"prompt": result} if isinstance(result, str) else result, row.where)
        gone = row.fields if ALL_COLUMNS in removed else removed
        kept = {name: value for name, value in row.fields.items() if name not in gone}
        return as_row(kept | changes.fields, row.where)

    return transformed


def _row_function(
    name: str, config: RunConfig, tokenizer: Tokenizer
) -> tuple[Callable[..., Any], list[str]]:
    """Calls a transform as axolotl does. Returns its function of a row, and the columns to drop."""
    make = import_function(name, "A data set's transform")
    remedy = (
        "A transform takes the configuration, and returns a function of a row, or that function "
        "and {'remove_columns': [...]}."
    )
    try:
        made = make(config)
    except Exception as error:
        raise UserError(f"The transform {name} raised {error!r}. {remedy}") from error
    match made:
        case (function, dict(options)) if callable(function):
            pass
        case function if callable(function):
            options = {}
        case _:
            raise UserError(f"The transform {name} returned {made!r:.80}. {remedy}")
    if others := [key for key in options if key != "remove_columns"]:
        raise UserError(f"The transform {name} sets {others[0]}, which is not supported. {remedy}")
    if "tokenizer" in inspect.signature(function).parameters:
        function = partial(function, tokenizer=tokenizer)
    removed = options.get("remove_columns") or []
    return function, [removed] if isinstance(removed, str) else list(removed)
