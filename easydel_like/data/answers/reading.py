"""A row's prompt and answers, from TRL's columns or from one of axolotl's types."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from easydel_core.errors import UserError, some_of
from easydel_like.config import DatasetSpec, RunConfig
from easydel_like.config.dataset import (
    PREFERENCE_CHAT_TYPES,
    PREFERENCE_MAPPING_KEYS,
    PREFERENCE_TYPES,
    PROMPT_COLUMNS,
)
from easydel_like.config.objectives import Method
from easydel_like.data.answers.layout import LABEL, LAYOUTS, MARGIN
from easydel_like.data.chat.messages import ChatReader, speaker_of
from easydel_like.data.findings import Findings
from easydel_like.data.matching import common_prefix_length
from easydel_like.data.reading import prompts
from easydel_like.data.reading.columns import CHAT_COLUMNS
from easydel_like.data.reading.prompts import Content, as_messages
from easydel_like.data.reading.row import Fields, Row

LABEL_COLUMNS = (LABEL, "kto_tag")
OPENAI_ANSWERS = {"preferred_output": "chosen", "non_preferred_output": "rejected"}
LABELS = {"true": 1.0, "1": 1.0, "1.0": 1.0, "false": 0.0, "0": 0.0, "0.0": 0.0}


class Markup(NamedTuple):
    """How one of axolotl's fixed formats writes a turn."""

    header: str
    end: str
    separator: str

    def prompt(self, system: str, question: str) -> str:
        turns = {"system": system, "user": question} if system else {"user": question}
        written = (self.header.format(role) + text + self.end for role, text in turns.items())
        return self.separator.join([*written, self.header.format("assistant")])


MARKUPS = {
    "chatml": Markup("<|im_start|>{}\n", "<|im_end|>", "\n"),
    "llama3": Markup("<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>", ""),
}


class Exchange(NamedTuple):
    """A prompt and its answers, the chosen one first. All are text, or all are messages."""

    prompt: Content
    answers: list[Content]
    numbers: dict[str, float]


def with_usual_columns(row: Row) -> Row:
    """Returns a row of OpenAI's preference format as `prompt`, `chosen` and `rejected`."""
    if "preferred_output" not in row.fields:
        return row
    request = row.parsed("input", row.required("input"))
    if not isinstance(request, dict) or "messages" not in request:
        raise row.error(f'input is {request!r:.60}. Expected {{"messages": [...]}}.')
    columns = {name: row.required(given) for given, name in OPENAI_ANSWERS.items()}
    columns |= {"prompt" if name == "messages" else name: x for name, x in request.items()}
    return Row(Fields(row.fields.unused() | columns), row.where)


def reads_answers(spec: DatasetSpec, method: Method) -> bool:
    """Returns whether an entry's rows are read here. Refuses a type that the method cannot use."""
    if isinstance(spec.type, dict):
        is_for_preferences = bool(
            spec.type.keys() & (set(PREFERENCE_MAPPING_KEYS) - {"field_system"})
        )
        suits_preferences = spec.type.keys() <= set(PREFERENCE_MAPPING_KEYS)
    else:
        is_for_preferences = spec.type in PREFERENCE_TYPES
        suits_preferences = is_for_preferences or spec.type in (None, "chat_template")
    if method not in LAYOUTS:
        if is_for_preferences:
            raise UserError(
                f"type: {spec.type} is for preference data. Set rl (such as rl: dpo), or "
                "reward_model: true."
            )
        return spec.type == "last_answer"
    if not suits_preferences:
        raise UserError(
            f"type: {spec.type} is for supervised fine-tuning. Remove it, or choose one of the "
            "types in docs/preferences.md."
        )
    return True


class AnswerReader:
    """Reads the rows of one entry for one method."""

    def __init__(
        self, spec: DatasetSpec, config: RunConfig, findings: Findings, *, has_template: bool
    ) -> None:
        self._spec = spec
        self._method = config.method
        self._is_first_version = config.data_version == 1
        self._has_template = has_template
        self._findings = findings
        self._chat_reader = ChatReader(spec)
        self._mapping = spec.type if isinstance(spec.type, dict) else {}
        self._type = spec.type if isinstance(spec.type, str) else ""

    def read(self, row: Row) -> Exchange:
        if self._type == "last_answer":
            return self._last_answer(row)
        columns = self._answer_columns(row)
        numbers = self._numbers(row, is_pair=len(columns) == 2)
        if self._mapping:
            return self._mapped(row, columns, numbers)
        if not columns:
            return self._last_answer(row)._replace(numbers=numbers)
        answers = [self._content(row, column) for column in columns.values()]
        if self._type.partition(".")[0] in MARKUPS:
            return self._marked_up(row, answers, numbers)
        exchange = self._exchange(row, answers, numbers)
        if not exchange.prompt and not self._is_first_version:
            self._refuse_lost_prompt(row)
        return exchange

    def _exchange(self, row: Row, answers: list[Content], numbers: dict[str, float]) -> Exchange:
        prompt = self._prompt(row, answers)
        if self._type or any(isinstance(content, list) for content in (prompt, *answers)):
            return self._chat(row, prompt, answers, numbers)
        if prompt is None:
            return _with_implicit_prompt(answers, numbers)
        return Exchange(prompt, answers, numbers)

    def _content(self, row: Row, column: str) -> Content:
        if self._is_first_version:
            return prompts.as_content(row, column, row.required(column))
        content = prompts.content_of(row, column)
        is_for_template = self._type.startswith("chat_template")
        return prompts.with_transcript_split(content) if is_for_template else content

    def _refuse_lost_prompt(self, row: Row) -> None:
        """Refuses a row with no prompt, if one of its other columns may be that."""
        unused = row.fields.unused().items()
        if names := [name for name, value in unused if isinstance(value, str | list) and value]:
            raise row.error(
                f"it has no prompt, and its answers share no start. If {some_of(names, 4)} holds "
                f"the prompt, call that column prompt, or set type: {{field_prompt: {names[0]}}}."
            )

    def _answer_columns(self, row: Row) -> dict[str, str]:
        """Returns the column of each answer, by its role. A rated chat has none."""
        pair = {
            "chosen": self._mapping.get("field_chosen", self._spec.field_chosen),
            "rejected": self._mapping.get("field_rejected", self._spec.field_rejected),
        }
        if self._type.endswith(".argilla") and "chosen_response" in row.fields:
            return {role: f"{role}_response" for role in pair}
        completion = self._mapping.get("field_completion", "completion")
        has_pair = any(column in row.fields for column in pair.values())
        is_rated = not has_pair and row.first_of(LABEL_COLUMNS)
        is_rated_chat = is_rated and completion not in row.fields and self._chat_column(row)
        if self._method == "kto" and is_rated_chat and not self._mapping:
            return {}
        if self._method == "kto" and (completion in row.fields or not has_pair):
            return {"completion": completion}
        if is_rated_chat or (is_rated and completion in row.fields):
            raise row.error("it has one answer and a label, where a pair is needed. Set rl: kto.")
        return pair

    def _chat_column(self, row: Row) -> str | None:
        return self._spec.field_messages or row.first_of(CHAT_COLUMNS)

    def _numbers(self, row: Row, *, is_pair: bool) -> dict[str, float]:
        if self._method == "reward":
            return {MARGIN: _margin(row)}
        if is_pair:
            return {}
        column = self._mapping.get("field_label") or row.first_of(LABEL_COLUMNS) or LABEL
        label = row.required(column)
        if (number := LABELS.get(str(label).strip().lower())) is None:
            raise row.error(f"{column} is {label!r:.60}. Expected true or false.")
        return {LABEL: number}

    def _prompt(self, row: Row, answers: list[Content]) -> Content | None:
        """Returns the row's prompt, or None if it is left within the answers."""
        if column := self._spec.field_messages:
            return self._before_answer(row, row.parsed(column, row.required(column)), answers)
        if self._type == "bradley_terry.chat_template":
            return row.text("input")
        if self._type.startswith("chat_template.argilla"):
            return None
        # Where there is a `prompt`, `messages` is often a copy of the chosen chat.
        column = row.first_of(("prompt", *CHAT_COLUMNS))
        if self._type == "chat_template.default":
            column = row.first_of(CHAT_COLUMNS) or column
        are_whole_chats = len(answers) == 2 and _are_whole_chats(answers)
        if column in CHAT_COLUMNS and not are_whole_chats:
            return self._before_answer(row, prompts.prompt_of(row, column), answers)
        prompt = self._content(row, "prompt") if row.first_of(["prompt"]) else None
        if are_whole_chats or self._is_first_version:
            return prompt
        return prompt or self._question(row, answers)

    def _question(self, row: Row, answers: list[Content]) -> Content | None:
        """Returns what a user asks in another column: as a turn, if there is a chat template."""
        column = next(filter(row.fields.get, prompts.QUESTION_COLUMNS), None)
        if column is None:
            present = [name for name in prompts.PROMPT_COLUMNS if name in row.fields]
            if present and not _are_whole_chats(answers):
                raise row.error(f"{present[0]} is empty. Fill it in, or remove the row.")
            return None
        question = prompts.prompt_of(row, column)
        if not isinstance(question, str):
            return question
        if len(answers) == 2 and question.strip() in _with_implicit_prompt(answers, {}).prompt:
            return None
        if self._has_template or any(isinstance(answer, list) for answer in answers):
            return as_messages(question, "user")
        system = row.text(self._spec.field_system, optional=True)
        return "".join(f"{text}\n\n" for text in (system, question) if text)

    def _before_answer(self, row: Row, chat: Any, answers: list[Content]) -> Any:
        """Returns a chat without its last turn, if that is a copy of one of the answers."""
        if self._is_first_version or not isinstance(chat, list):
            return chat
        last = self._chat_reader.read(row, [], chat).messages[-1:]
        if not last or last[0]["role"] != "assistant":
            return chat
        for answer in answers:
            first = self._chat_reader.read(row, [], as_messages(answer, "assistant")).messages[-1:]
            if first and first[0]["content"].strip() == last[0]["content"].strip():
                return chat[:-1]
        raise row.error(
            "its chat ends with a turn of the assistant's that is none of its answers. End the "
            "chat with the user's turn."
        )

    def _chat(
        self, row: Row, prompt: Content | None, answers: list[Content], numbers: dict[str, float]
    ) -> Exchange:
        turns = [as_messages(answer, "assistant") for answer in answers]
        context = as_messages(prompt or [], "user")
        if context and all(each[: len(context)] == context for each in turns):
            return Exchange(context, [each[len(context) :] for each in turns], numbers)
        if not context or _are_whole_chats(turns):
            if context and isinstance(prompt, list):
                self._findings.left_out("the prompt, since the answers hold their own", row.where)
            return _with_implicit_prompt(list(turns), numbers)
        return Exchange(context, list(turns), numbers)

    def _mapped(self, row: Row, columns: dict[str, str], numbers: dict[str, float]) -> Exchange:
        mapping = self._mapping
        values = {role: row.text(column) for role, column in columns.items()}
        values["prompt"] = row.text(mapping.get("field_prompt", "prompt"))
        values["system"] = row.text(mapping.get("field_system", "system"), optional=True)
        formats = {part: mapping.get(f"{part}_format", f"{{{part}}}") for part in values}
        del formats["system"]
        for part, value in values.items():
            if value and not any(f"{{{part}" in layout for layout in formats.values()):
                self._findings.left_out(
                    f"the {part} text, since no format has {{{part}}}", row.where
                )
        try:
            prompt, *answers = (formats[part].format(**values) for part in ("prompt", *columns))
        except (LookupError, ValueError, AttributeError) as error:
            names = ", ".join(f"{{{part}}}" for part in values)
            raise UserError(
                f"A format of the entry's type cannot be filled in ({error!r}). It may hold "
                f"{names}; double any other braces."
            ) from None
        return Exchange(prompt, list(answers), numbers)

    def _marked_up(self, row: Row, answers: list[Content], numbers: dict[str, float]) -> Exchange:
        name, _, columns = self._type.partition(".")
        markup = MARKUPS[name]
        column = PROMPT_COLUMNS[columns]
        question = row.text(column) if column else _message_text(row, answers[0], 0)
        if any(isinstance(answer, list) and len(answer) > 2 for answer in answers):
            self._findings.left_out("the turns after a chat's first answer", row.where)
        texts = (x if isinstance(x, str) else _message_text(row, x, 1) for x in answers)
        prompt = markup.prompt(row.text("system", optional=True), question)
        return Exchange(prompt, [text + markup.end for text in texts], numbers)

    def _last_answer(self, row: Row) -> Exchange:
        column = self._chat_column(row) or "messages"
        turns = row.parsed(column, row.required(column))
        if not isinstance(turns, list):
            raise row.error(f"{column} is {turns!r:.60}. Expected a list of messages.")
        return Exchange(turns[:-1], [turns[-1:]], {})


def is_axolotls_chat(spec: DatasetSpec) -> bool:
    """Whether the entry's answers end with their last token, without the spaces after it."""
    return spec.type in PREFERENCE_CHAT_TYPES and spec.type != "bradley_terry.chat_template"


def _message_text(row: Row, chat: Content, number: int) -> str:
    message = chat[number] if isinstance(chat, list) and len(chat) > number else None
    if not isinstance(message, dict) or "content" not in message:
        raise row.error(
            f"an answer is {chat!r:.60}. This type expects a list of two messages with content."
        )
    return row.as_text("content", message["content"])


def _are_whole_chats(answers: Sequence[Content]) -> bool:
    """Whether the answers are chats that start alike, with a turn that is not the assistant's."""
    if not all(isinstance(x, list) and len(x) > 1 and x[0] == answers[0][0] for x in answers):
        return False
    return speaker_of(answers[0][0]) in ("system", "developer", "user", "human")


def _with_implicit_prompt(answers: list[Content], numbers: dict[str, float]) -> Exchange:
    """Takes the prompt to be the start that the answers share, and leaves none of them empty."""
    first = answers[0]
    shortest = min(map(len, answers))
    length = min(common_prefix_length(first, answers[-1]), max(shortest - 1, 0))
    parts_there = first[length : length + 1] != answers[-1][length : length + 1]
    if parts_there and length and first[length - 1] == " ":  # a word's token holds its space
        length -= 1
    return Exchange(first[:length], [answer[length:] for answer in answers], numbers)


def _margin(row: Row) -> float:
    given = row.use(MARGIN)
    try:
        margin = float(given or 0)
    except (TypeError, ValueError):
        margin = math.nan
    if not math.isfinite(margin):
        raise row.error(f"{MARGIN} is {given!r:.60}. Expected a finite number.")
    return margin
