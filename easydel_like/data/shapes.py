"""Rows of each shape, turned into drafts."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial

from easydel_core.errors import UserError
from easydel_like.console import log
from easydel_like.data.chat.drafter import ChatDrafter
from easydel_like.data.chat.messages import ROLES, Chat, speaker_of
from easydel_like.data.draft import Draft, Piece, Span
from easydel_like.data.entry import LABEL_KEYS, TEXT_KEYS, Entry
from easydel_like.data.findings import other_fields
from easydel_like.data.pretokenized import pretokenized_example
from easydel_like.data.reading.columns import (
    CHAT_COLUMNS,
    CHAT_KEYS,
    declared_shape,
    matching_shapes,
)
from easydel_like.data.reading.prompts import Content, as_content, as_messages, content_of
from easydel_like.data.reading.row import Fields, Row
from easydel_like.data.reading.sources import as_row

# The Stanford Alpaca prompts, which models tuned on them expect byte for byte.
ALPACA = {
    "format": (
        "Below is an instruction that describes a task, paired with an input that provides further "
        "context. Write a response that appropriately completes the request.\n\n"
        "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n"
    ),
    "no_input_format": (
        "Below is an instruction that describes a task. "
        "Write a response that appropriately completes the request.\n\n"
        "### Instruction:\n{instruction}\n\n### Response:\n"
    ),
}
PAIRS_NEED_A_METHOD = (
    "it is a preference pair, which supervised fine-tuning cannot read. Set rl: dpo (or orpo, "
    "simpo or kto), or reward_model: true. In a TRL script, use DPOTrainer."
)


class Drafter:
    """Turns one entry's rows into drafts.

    The first row decides the shape, so that a later row with a column missing is an error.
    """

    def __init__(self, entry: Entry) -> None:
        spec = entry.spec
        config = entry.config
        if spec.is_for_preferences:
            raise UserError(
                f"type: {spec.type} is for preference data. Set rl (such as rl: dpo), or "
                "reward_model: true."
            )
        if spec.type == "last_answer":
            raise UserError("The objective has its own examples. Remove the entry's type.")
        entry.keys_used.update(LABEL_KEYS)
        self._entry = entry
        self._spec = spec
        self._vocabulary = entry.vocabulary
        self._findings = entry.findings
        on_inputs = config.train_on_inputs if spec.train_on_inputs is None else spec.train_on_inputs
        # A response template does its own masking afterwards.
        self._train_on_inputs = on_inputs or spec.response_template is not None
        self._shape_at: dict[int, str] = {}  # by the sequence's place in its group
        mapping = spec.type if isinstance(spec.type, dict) else {}
        self._readers: dict[str, Callable[[Row], Draft | Chat]] = {
            "chat_template": self._chat,
            "prompt_completion": self._prompt_completion,
            "question_answer": self._question_answer,
            "alpaca": partial(self._instruction, mapping=ALPACA),
            "mapping": partial(self._instruction, mapping=mapping),
            "input_output": self._segments,
            "completion": self._text,
            "pretokenized": self._tokens,
        }

    def drafts(self, given: Row, place: int = 0) -> Iterator[Draft]:
        """Yields the drafts of a row, which is the sequence at `place` in its group."""
        for row in self._formatted(given):
            read = self._read(row, place)
            weight = self._weight(given)
            self._entry.report_columns(row.fields.unused(), row.where)
            self._entry.check_special_tokens(read, row.where)
            if isinstance(read, Chat):
                drafts = self._entry.with_images(self._chat_drafter.drafts(read, row), read.images)
                yield from (draft._replace(weight=weight) for draft in drafts)
            else:
                yield read._replace(weight=weight)

    def _weight(self, row: Row) -> float:
        column = self._spec.field_weight
        return 1.0 if column is None else row.as_weight(column, row.required(column))

    def _read(self, row: Row, place: int) -> Draft | Chat:
        try:
            if place not in self._shape_at:
                self._shape_at[place] = declared_shape(self._spec) or _recognised_shape(row)
            return self._readers[self._shape_at[place]](row)
        except UserError:
            if self._spec.field_chosen in row.fields and self._spec.field_rejected in row.fields:
                raise row.error(PAIRS_NEED_A_METHOD) from None
            raise

    def _formatted(self, row: Row) -> list[Row]:
        """Returns what the entry's `formatting_func` makes of a row, or else the row."""
        if self._spec.formatting_func is None:
            return [row]
        try:
            result = self._spec.formatting_func(row.fields)
        except Exception as error:
            raise row.error(
                f"formatting_func raised {error!r}. It is given one row, as a dict."
            ) from error
        where = f"{row.where}, from formatting_func"
        if _is_list_of_messages(result):
            result = {self._spec.field_messages or "messages": result}
        items = result if isinstance(result, list | tuple) else [result]
        return [as_row(item, where) for item in items] or [Row(Fields(text=""), where)]

    def _text(self, row: Row) -> Draft:
        self._entry.keys_used.update(TEXT_KEYS)
        spec = self._spec
        text = row.text(spec.field if spec.field and not spec.formatting_func else "text")
        split = spec.type == "completion" if spec.split_long_text is None else spec.split_long_text
        return Draft(row.where, [Piece.whole(text, True)] if text.strip() else [], splittable=split)

    def _prompt_completion(self, row: Row) -> Draft | Chat:
        contents = self._pair_of(row, "prompt", "completion")
        if any(isinstance(content, list) for content in contents) or self._entry.has_images(row):
            return self._chat_pair(row, "prompt", "completion")
        prompt = row.text("prompt")
        text = prompt + self._answer(row, "completion")
        supervised = Span(0 if self._train_on_inputs else len(prompt), len(text))
        return Draft(row.where, [Piece(text, [supervised])] if text else [])

    def _question_answer(self, row: Row) -> Draft | Chat:
        if self._vocabulary.tokenizer.chat_template:
            return self._chat_pair(row, "question", "answer")
        return self._instruction(row, {"field_instruction": "question", "field_output": "answer"})

    def _instruction(self, row: Row, mapping: dict[str, str]) -> Draft:
        """Drafts a prompt and an output, which are tokenised apart, as axolotl does."""
        instruction = row.text(mapping.get("field_instruction", "instruction"))
        input_text = row.text(mapping.get("field_input", "input"), optional=True)
        output = self._answer(row, mapping.get("field_output", "output"))
        for key in ("field_input", "field_system"):
            if key in mapping and mapping[key] not in row.fields:
                note = f"{row.where} has no column {mapping[key]!r}, which {key} names."
                self._findings.note(key, note)
        prompt = self._prompt(row, mapping, instruction, input_text)
        pieces = [Piece.whole(prompt, self._train_on_inputs), Piece.whole(output, True)]
        return Draft(row.where, pieces if instruction or input_text or output else [])

    def _prompt(self, row: Row, mapping: dict[str, str], instruction: str, input_text: str) -> str:
        """Fills in the mapping's format, and reports whatever that has no place for."""
        layout = mapping.get("format", "{instruction} {input} ")
        if not input_text:
            default = "{instruction} " if "{input}" in layout else layout
            layout = mapping.get("no_input_format", default)
        elif "{input}" not in layout:
            self._findings.left_out("the input, since format has no {input}", row.where)
        if instruction and "{instruction" not in layout:
            self._findings.left_out("the instruction, since format has no {instruction}", row.where)
        system = row.text(mapping.get("field_system", "system"), optional=True)
        system = system or mapping.get("system_prompt", "")
        if system and mapping is ALPACA:
            self._findings.left_out("the system column, which alpaca prompts lack", row.where)
        elif system and "{system}" not in layout:
            layout = mapping.get("system_format", "{system}") + layout
            if "{system}" not in layout:
                self._findings.left_out("the system prompt, which system_format lacks", row.where)
        try:
            return layout.format(instruction=instruction, input=input_text, system=system)
        except (LookupError, ValueError, AttributeError) as error:
            raise UserError(
                f"The format {layout!r} cannot be filled in ({error!r}). It may hold "
                "{instruction}, {input} and {system}; double any other braces."
            ) from None

    def _answer(self, row: Row, column: str) -> str:
        self._entry.keys_used.add("append_eos")
        answer = row.text(column)
        if not answer:
            what = f"{column} is empty, which teaches the model to stop at once"
            self._findings.doubt(what, row.where)
        return answer

    def _segments(self, row: Row) -> Draft:
        segments = row.parsed("segments", row.required("segments"))
        if not isinstance(segments, list) or not all(map(_is_segment, segments)):
            raise row.error('segments must be a list of {"text": "...", "label": true or false}.')
        pieces = []
        for segment in segments:
            for what in other_fields(segment, ("text", "label"), "a segment"):
                self._findings.left_out(what, row.where)
            pieces.append(Piece.whole(segment["text"], segment["label"] or self._train_on_inputs))
        return Draft(row.where, pieces, framed=False)

    def _tokens(self, row: Row) -> Draft:
        example = pretokenized_example(row, self._train_on_inputs)
        return Draft(row.where, [], framed=False, tokens=example)

    @cached_property
    def _chat_drafter(self) -> ChatDrafter:
        self._entry.keys_used.update(CHAT_KEYS)
        return ChatDrafter(
            self._spec,
            self._vocabulary.template,
            masked=not self._train_on_inputs,
            findings=self._findings,
            data_version=self._entry.config.data_version,
        )

    def _chat(self, row: Row) -> Chat:
        column = self._spec.field_messages or row.first_of(CHAT_COLUMNS)
        for pair in (("prompt", "completion"), ("question", "answer")):
            if column is None and all(name in row.fields for name in pair):
                return self._chat_pair(row, *pair)
        column = column or "messages"
        turns = row.parsed(column, row.required(column)) or []
        if not isinstance(turns, list):
            raise row.error(f"{column} is {turns!r:.60}. Expected a list of messages.")
        return self._entry.chat_reader.read(row, [], turns)

    def _chat_pair(self, row: Row, prompt_column: str, answer_column: str) -> Chat:
        """Reads two columns as a chat, in which a text is one turn."""
        prompt, answer = self._pair_of(row, prompt_column, answer_column)
        turns = as_messages(answer, "assistant")
        return self._entry.chat_reader.read(row, as_messages(prompt, "user"), turns)

    def _pair_of(self, row: Row, prompt_column: str, answer_column: str) -> tuple[Content, Content]:
        prompt, answer = (
            as_content(row, x, row.required(x)) for x in (prompt_column, answer_column)
        )
        if self._entry.config.data_version == 1:
            return prompt, answer
        prompt = content_of(row, prompt_column)
        turns = content_of(row, answer_column)
        # After a text, an answer that spells out a whole chat is what the model is to write.
        is_reply = isinstance(turns, list) and turns and speaker_of(turns[0]) in ROLES["assistant"]
        return prompt, turns if is_reply or isinstance(prompt, list) else answer


def _recognised_shape(row: Row) -> str:
    shape, *others = matching_shapes(row)
    if others:
        log.info("%s is read as %s. For %s, set type.", row.where, shape, " or ".join(others))
    return shape


def _is_list_of_messages(value: object) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return isinstance(value[0], dict) and "role" in value[0]


def _is_segment(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    return isinstance(value.get("text"), str) and value.get("label") in (True, False)
