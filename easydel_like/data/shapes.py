"""Rows of each shape, turned into drafts."""

import re
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from easydel_core.errors import UserError
from easydel_like.config import DatasetSpec, RunConfig
from easydel_like.console import log
from easydel_like.data.batches import IGNORED
from easydel_like.data.chat.drafter import ChatDrafter
from easydel_like.data.chat.messages import Chat, ChatReader
from easydel_like.data.draft import Draft, Notes, Piece
from easydel_like.data.encoding import Encoder
from easydel_like.data.examples import Example
from easydel_like.data.findings import Findings, holds_something, other_fields
from easydel_like.data.reading.columns import CHAT_COLUMNS, CHAT_KEYS, declared_shape, matching_shapes
from easydel_like.data.reading.row import Fields, Row, folded
from easydel_like.data.reading.sources import as_row

# The Stanford Alpaca prompts, which models tuned on them expect byte for byte.
ALPACA = {
    "format": (
        "Below is an instruction that describes a task, paired with an input that provides further context. "
        "Write a response that appropriately completes the request.\n\n"
        "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n"
    ),
    "no_input_format": (
        "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"
        "### Instruction:\n{instruction}\n\n### Response:\n"
    ),
}
PROMPT_MASKS = ("completion_mask", "assistant_masks")
COLUMN_HINTS = {
    "label": " (rows are trained as good examples, whatever their label)",
    "images": " (only text is trained)",
}


class Drafter:
    """Reads one entry's rows. The first row decides the shape, so that a row with a column missing is an error."""

    def __init__(
        self,
        spec: DatasetSpec,
        config: RunConfig,
        encoder: Encoder,
        notes: Notes,
        findings: Findings,
    ) -> None:
        self._spec = spec
        self._encoder = encoder
        self._notes = notes
        self._findings = findings
        on_inputs = config.train_on_inputs if spec.train_on_inputs is None else spec.train_on_inputs
        # A response template does its own masking afterwards.
        self._on_inputs = on_inputs or spec.response_template is not None
        self._shape_at: dict[int, str] = {}  # by the sequence's place in its group
        self._reader = ChatReader(spec)
        self._keys_used: set[str] = set()
        self._first_typed: str | None = None
        self._shapes: dict[str, Callable[[Row], Draft | Chat]] = {
            "chat_template": self._chat,
            "prompt_completion": self._prompt_completion,
            "alpaca": lambda row: self._instruction(row, ALPACA),
            "mapping": lambda row: self._instruction(row, spec.type if isinstance(spec.type, dict) else {}),
            "input_output": self._segments,
            "completion": self._text,
            "pretokenized": self._tokens,
        }

    def drafts(self, given: Row, place: int = 0) -> Iterator[Draft]:
        for row in self._formatted(given) if self._spec.formatting_func else [given]:
            if place not in self._shape_at:
                self._shape_at[place] = declared_shape(self._spec) or _recognised_shape(row)
            read = self._shapes[self._shape_at[place]](row)
            self.report_columns(row.fields.unused(), row.where)
            self._check_special_tokens(read, row)
            if isinstance(read, Chat):
                yield from self._chats.drafts(read, row)
            else:
                yield read

    def report_columns(self, unused: dict[str, Any], where: str) -> None:
        """Records the columns of a row that hold something and are not trained."""
        for name, value in unused.items():
            if holds_something(value):
                hint = COLUMN_HINTS.get(folded(name), "")
                self._findings.left_out(f"the column {name!r:.60}{hint}", where)

    def _check_special_tokens(self, read: Draft | Chat, row: Row) -> None:
        if isinstance(read, Chat):
            texts = [message["content"] for message in read.messages]
            texts += [message.get("reasoning_content") for message in read.messages]
            typed = self._encoder.special_token_in("\n".join(map(str, texts)))
        elif read.framed and read.pieces:  # segments are meant to hold them
            typed = self._encoder.stray_token_in("".join(piece.text for piece in read.pieces))
        else:
            return
        if typed:
            self._first_typed = self._first_typed or typed
            what = (
                f"text holds a special token such as {self._first_typed!r}, which is read as that token and not as text"
            )
            self._findings.doubt(what, row.where)

    def unused_keys(self) -> list[str]:
        optional = (*CHAT_KEYS, "field", "split_long_text", "append_eos", "memmap_dtype", "label_mask_paths")
        return [key for key in self._spec.changed(*optional) if key not in self._keys_used]

    def _formatted(self, row: Row) -> list[Row]:
        try:
            result = self._spec.formatting_func(row.fields)  # type: ignore[misc]
        except Exception as error:
            raise row.error(f"formatting_func raised {error!r}. It is given one row, as a dict.") from error
        where = f"{row.where}, from formatting_func"
        if isinstance(result, list) and result and isinstance(result[0], dict) and "role" in result[0]:
            result = {self._spec.field_messages or "messages": result}
        items = result if isinstance(result, list | tuple) else [result]
        return [as_row(item, where) for item in items] or [Row(Fields(text=""), where)]

    def _text(self, row: Row) -> Draft:
        self._keys_used |= {"field", "split_long_text", "append_eos"}
        spec = self._spec
        text = row.text(spec.field if spec.field and not spec.formatting_func else "text")
        split = spec.type == "completion" if spec.split_long_text is None else spec.split_long_text
        return Draft(row.where, [Piece.whole(text, True)] if text.strip() else [], splittable=split)

    def _prompt_completion(self, row: Row) -> Draft | Chat:
        if any(isinstance(row.required(name), list) for name in ("prompt", "completion")):
            return self._chat_pair(row)
        prompt, completion = row.text("prompt"), self._answer(row, "completion")
        text = prompt + completion
        return Draft(row.where, [Piece(text, [(0 if self._on_inputs else len(prompt), len(text))])] if text else [])

    def _instruction(self, row: Row, mapping: dict[str, str]) -> Draft:
        """Prompt and output are tokenised apart, as axolotl does."""
        instruction = row.text(mapping.get("field_instruction", "instruction"))
        given = row.text(mapping.get("field_input", "input"), optional=True)
        output = self._answer(row, mapping.get("field_output", "output"))
        for key in ("field_input", "field_system"):
            if key in mapping and mapping[key] not in row.fields:
                self._notes.setdefault(key, f"{row.where} has no column {mapping[key]!r}, which {key} names.")
        layout = mapping.get("format", "{instruction} {input} ")
        if not given:
            layout = mapping.get("no_input_format", "{instruction} " if "{input}" in layout else layout)
        elif "{input}" not in layout:
            self._findings.left_out("the input, since format has no {input}", row.where)
        if instruction and "{instruction" not in layout:
            self._findings.left_out("the instruction, since format has no {instruction}", row.where)
        system = row.text(mapping.get("field_system", "system"), optional=True) or mapping.get("system_prompt", "")
        if system and mapping is ALPACA:
            self._findings.left_out("the system column, which alpaca prompts lack", row.where)
        elif system and "{system}" not in layout:
            layout = mapping.get("system_format", "{system}") + layout
            if "{system}" not in layout:
                self._findings.left_out("the system prompt, which system_format lacks", row.where)
        try:
            prompt = layout.format(instruction=instruction, input=given, system=system)
        except (LookupError, ValueError, AttributeError) as error:
            raise UserError(
                f"The format {layout!r} cannot be filled in ({error!r}). It may hold {{instruction}}, {{input}} and "
                "{system}; double any other braces."
            ) from None
        pieces = [Piece.whole(prompt, self._on_inputs), Piece.whole(output, True)]
        return Draft(row.where, pieces if instruction or given or output else [])

    def _answer(self, row: Row, column: str) -> str:
        self._keys_used.add("append_eos")
        if not (answer := row.text(column)):
            what = f"{column} is empty, which teaches the model to stop at once"
            self._findings.doubt(what, row.where)
        return answer

    def _segments(self, row: Row) -> Draft:
        segments = row.parsed("segments", row.required("segments"))
        if not isinstance(segments, list) or not all(
            isinstance(part, dict) and isinstance(part.get("text"), str) and part.get("label") in (True, False)
            for part in segments
        ):
            raise row.error('segments must be a list of {"text": "...", "label": true or false}.')
        for part in segments:
            for what in other_fields(part, ("text", "label"), "a segment"):
                self._findings.left_out(what, row.where)
        pieces = [Piece.whole(part["text"], part["label"] or self._on_inputs) for part in segments]
        return Draft(row.where, pieces, framed=False)

    @cached_property
    def _chats(self) -> ChatDrafter:
        self._keys_used |= set(CHAT_KEYS)
        template = self._encoder.template
        return ChatDrafter(self._spec, template, not self._on_inputs, self._notes, self._findings)

    def _chat(self, row: Row) -> Chat:
        column = self._spec.field_messages or row.first_of(CHAT_COLUMNS)
        if column is None and "prompt" in row.fields and "completion" in row.fields:
            return self._chat_pair(row)
        column = column or CHAT_COLUMNS[0]
        turns = row.parsed(column, row.required(column)) or []
        if not isinstance(turns, list):
            raise row.error(f"{column} is {turns!r:.60}. Expected a list of messages.")
        return self._reader.read(row, [], turns)

    def _chat_pair(self, row: Row) -> Chat:
        def turns(column: str, role: str) -> list[Any]:
            value = row.required(column)
            return value if isinstance(value, list) else [{"role": role, "content": value}]

        return self._reader.read(row, turns("prompt", "user"), turns("completion", "assistant"))

    def _tokens(self, row: Row) -> Draft:
        ids = _integers(row, "input_ids")
        supervised, real = np.ones(len(ids), bool), np.ones(len(ids), bool)
        for column in filter(
            lambda name: row.fields.get(name) is not None, ("attention_mask", "labels", *PROMPT_MASKS)
        ):
            values = _integers(row, column)
            if len(values) != len(ids):
                raise row.error(f"{column} has {len(values)} items, and input_ids has {len(ids)}. Make them equal.")
            if column == "labels":
                supervised &= values != IGNORED
                if len(wrong := np.flatnonzero(supervised & real & (values != ids))):
                    raise row.error(
                        f"labels[{wrong[0]}] is {values[wrong[0]]}, and input_ids[{wrong[0]}] is {ids[wrong[0]]}. "
                        f"Labels are the ids themselves, not shifted, or {IGNORED}."
                    )
            elif ((values != 0) & (values != 1)).any():
                raise row.error(
                    f"{column} holds values other than 0 and 1. Give one example a row; packing comes later."
                )
            elif column == "attention_mask":
                real = values == 1
            elif not self._on_inputs:
                supervised &= values == 1
        if re.search(b"\x01\x00+\x01", real.tobytes()):
            raise row.error("attention_mask has zeros between its ones. Pad only at the start or the end.")
        return Draft(row.where, [], framed=False, tokens=Example(ids[real], supervised[real]))


def _recognised_shape(row: Row) -> str:
    shape, *others = matching_shapes(row)
    if others:
        log.info("%s is read as %s. For %s, set type.", row.where, shape, " or ".join(others))
    return shape


def _integers(row: Row, column: str) -> np.ndarray:
    given = row.parsed(column, row.required(column))
    try:
        values = np.asarray(given)
    except ValueError:
        values = np.asarray(None)
    if values.ndim == 2 and len(values) == 1:  # as a tokenizer returns tensors
        values = values[0]
    if values.ndim != 1 or (values.size and values.dtype.kind not in "iub"):
        raise row.error(f"{column} is {given!r:.60}. Expected a list of whole numbers.")
    return values.astype(np.int64)
