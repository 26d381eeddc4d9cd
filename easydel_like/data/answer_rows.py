"""A row's prompt and answers, from the usual columns or from one of axolotl's types."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from easydel_core.errors import UserError, some_of
from easydel_like.config.dataset import PREFERENCE_MAPPING_KEYS, PROMPT_COLUMNS
from easydel_like.data.chat.messages import speaker_of
from easydel_like.data.entry import PAIR_KEYS
from easydel_like.data.groups import Columns, Group
from easydel_like.data.matching import common_prefix_length
from easydel_like.data.reading import prompts
from easydel_like.data.reading.columns import CHAT_COLUMNS
from easydel_like.data.reading.prompts import Content, as_messages
from easydel_like.data.reading.row import Row

LABEL_COLUMNS = ("label", "kto_tag")
OPENAI_ANSWERS = {"preferred_output": "chosen", "non_preferred_output": "rejected"}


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


def read_pair(columns: Columns) -> Group:
    """Returns a row's prompt, with its chosen and its rejected answer."""
    reader = _AnswerReader(columns)
    if reader.is_rated and not reader.has_pair:
        raise columns.row.error(
            "it has one answer and a label, where a pair is needed. Set rl: kto."
        )
    return reader.read(reader.pair_columns)


def read_rated(columns: Columns) -> Group:
    """Returns a row's prompt with its one answer or, if the row has a pair instead, with both."""
    reader = _AnswerReader(columns)
    if reader.is_rated_chat:
        return read_last_answer(columns)
    if reader.has_pair and reader.completion_column not in columns:
        return reader.read(reader.pair_columns)
    return reader.read({"completion": reader.completion_column})


def read_last_answer(columns: Columns) -> Group:
    """Returns a chat's last message as the answer, and the others as its prompt."""
    row = columns.row
    column = columns.entry.spec.field_messages or row.first_of(CHAT_COLUMNS) or "messages"
    turns = row.parsed(column, row.required(column))
    if not isinstance(turns, list):
        raise row.error(f"{column} is {turns!r:.60}. Expected a list of messages.")
    return Group([turns[-1:]], prompt=turns[:-1])


class _AnswerReader:
    """Reads one row."""

    def __init__(self, columns: Columns) -> None:
        self._entry = columns.entry
        self._spec = spec = columns.entry.spec
        self._row = row = columns.row
        self._mapping = spec.type if isinstance(spec.type, dict) else {}
        self._type = spec.type if isinstance(spec.type, str) else ""
        self._is_first_version = columns.entry.config.data_version == 1
        is_known = spec.is_for_preferences or self._type in ("", "chat_template")
        if not is_known or self._mapping.keys() - set(PREFERENCE_MAPPING_KEYS):
            raise UserError(
                f"type: {spec.type} is for supervised fine-tuning. Remove it, or choose one of the "
                "types in docs/guides/preferences.md."
            )
        self._entry.keys_used.update(PAIR_KEYS)
        if "preferred_output" in row.fields:
            self._rename_openais_columns()
        self.pair_columns = {
            "chosen": self._mapping.get("field_chosen", spec.field_chosen),
            "rejected": self._mapping.get("field_rejected", spec.field_rejected),
        }
        if self._type.endswith(".argilla") and "chosen_response" in row.fields:
            self.pair_columns = {role: f"{role}_response" for role in self.pair_columns}
        self.has_pair = any(column in row.fields for column in self.pair_columns.values())
        self.completion_column = self._mapping.get("field_completion", "completion")
        has_label = row.first_of(LABEL_COLUMNS) is not None
        has_completion = self.completion_column in row.fields
        has_chat = bool(spec.field_messages or row.first_of(CHAT_COLUMNS)) and not self._mapping
        self.is_rated_chat = has_label and has_chat and not (has_completion or self.has_pair)
        self.is_rated = self.is_rated_chat or (has_label and has_completion)

    def read(self, columns: dict[str, str]) -> Group:
        """Returns the prompt and the answers in these columns, which are given by their role."""
        if self._mapping:
            return self._mapped(columns)
        answers = [self._content(column) for column in columns.values()]
        if self._type.partition(".")[0] in MARKUPS:
            return self._marked_up(answers)
        prompt = self._prompt(answers)
        if self._type or any(isinstance(content, list) for content in (prompt, *answers)):
            group = self._chat(prompt, answers)
        elif prompt is None:
            group = _with_implicit_prompt(answers)
        else:
            group = Group(answers, prompt=prompt)
        if not group.prompt and not self._is_first_version:
            self._refuse_lost_prompt()
        return group

    def _rename_openais_columns(self) -> None:
        row = self._row
        request = row.parsed("input", row.required("input"))
        if not isinstance(request, dict) or "messages" not in request:
            raise row.error(f'input is {request!r:.60}. Expected {{"messages": [...]}}.')
        row.fields.update({name: row.required(given) for given, name in OPENAI_ANSWERS.items()})
        row.fields.update(
            {"prompt" if name == "messages" else name: x for name, x in request.items()}
        )

    def _content(self, column: str) -> Content:
        row = self._row
        if self._is_first_version:
            return prompts.as_content(row, column, row.required(column))
        content = prompts.content_of(row, column)
        is_for_template = self._type.startswith("chat_template")
        return prompts.with_transcript_split(content) if is_for_template else content

    def _refuse_lost_prompt(self) -> None:
        """Refuses a row with no prompt, if one of its other columns may be that."""
        unused = self._row.fields.unused().items()
        if names := [name for name, value in unused if isinstance(value, str | list) and value]:
            raise self._row.error(
                f"it has no prompt, and its answers share no start. If {some_of(names, 4)} holds "
                f"the prompt, call that column prompt, or set type: {{field_prompt: {names[0]}}}."
            )

    def _prompt(self, answers: list[Content]) -> Content | None:
        """Returns the row's prompt, or None if it is left within the answers."""
        row = self._row
        if column := self._spec.field_messages:
            return self._before_answer(row.parsed(column, row.required(column)), answers)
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
            return self._before_answer(prompts.prompt_of(row, column), answers)
        prompt = self._content("prompt") if row.first_of(["prompt"]) else None
        if are_whole_chats or self._is_first_version:
            return prompt
        return prompt or self._question(answers)

    def _question(self, answers: list[Content]) -> Content | None:
        """Returns what a user asks in another column: as a turn, if there is a chat template."""
        row = self._row
        column = next(filter(row.fields.get, prompts.QUESTION_COLUMNS), None)
        if column is None:
            present = [name for name in prompts.PROMPT_COLUMNS if name in row.fields]
            if present and not _are_whole_chats(answers):
                raise row.error(f"{present[0]} is empty. Fill it in, or remove the row.")
            return None
        question = prompts.prompt_of(row, column)
        if not isinstance(question, str):
            return question
        if len(answers) == 2 and question.strip() in (_with_implicit_prompt(answers).prompt or ""):
            return None
        has_template = self._entry.vocabulary.tokenizer.chat_template
        if has_template or any(isinstance(answer, list) for answer in answers):
            return as_messages(question, "user")
        system = row.text(self._spec.field_system, optional=True)
        return "".join(f"{text}\n\n" for text in (system, question) if text)

    def _before_answer(self, chat: Any, answers: list[Content]) -> Any:
        """Returns a chat without its last turn, if that is a copy of one of the answers."""
        if self._is_first_version or not isinstance(chat, list):
            return chat

        def last_message(turns: list[Any]) -> dict[str, Any]:
            messages = self._entry.chat_reader.read(self._row, [], turns).messages
            return messages[-1] if messages else {"role": None, "content": ""}

        last = last_message(chat)
        if last["role"] != "assistant":
            return chat
        endings = (last_message(as_messages(answer, "assistant")) for answer in answers)
        if any(ending["content"].strip() == last["content"].strip() for ending in endings):
            return chat[:-1]
        raise self._row.error(
            "its chat ends with a turn of the assistant's that is none of its answers. End the "
            "chat with the user's turn."
        )

    def _chat(self, prompt: Content | None, answers: list[Content]) -> Group:
        turns = [as_messages(answer, "assistant") for answer in answers]
        context = as_messages(prompt or [], "user")
        if context and all(each[: len(context)] == context for each in turns):
            return Group([each[len(context) :] for each in turns], prompt=context)
        if not context or _are_whole_chats(turns):
            if context and isinstance(prompt, list):
                what = "the prompt, since the answers hold their own"
                self._entry.findings.left_out(what, self._row.where)
            return _with_implicit_prompt(list(turns))
        return Group(turns, prompt=context)

    def _mapped(self, columns: dict[str, str]) -> Group:
        row = self._row
        mapping = self._mapping
        values = {role: row.text(column) for role, column in columns.items()}
        values["prompt"] = row.text(mapping.get("field_prompt", "prompt"))
        values["system"] = row.text(mapping.get("field_system", "system"), optional=True)
        formats = {part: mapping.get(f"{part}_format", f"{{{part}}}") for part in values}
        del formats["system"]
        for part, value in values.items():
            if value and not any(f"{{{part}" in layout for layout in formats.values()):
                what = f"the {part} text, since no format has {{{part}}}"
                self._entry.findings.left_out(what, row.where)
        try:
            prompt, *answers = (formats[part].format(**values) for part in ("prompt", *columns))
        except (LookupError, ValueError, AttributeError) as error:
            names = ", ".join(f"{{{part}}}" for part in values)
            raise UserError(
                f"A format of the entry's type cannot be filled in ({error!r}). It may hold "
                f"{names}; double any other braces."
            ) from None
        return Group(answers, prompt=prompt)

    def _marked_up(self, answers: list[Content]) -> Group:
        row = self._row
        name, _, columns = self._type.partition(".")
        markup = MARKUPS[name]
        column = PROMPT_COLUMNS[columns]
        question = row.text(column) if column else _message_text(row, answers[0], 0)
        if any(isinstance(answer, list) and len(answer) > 2 for answer in answers):
            self._entry.findings.left_out("the turns after a chat's first answer", row.where)
        texts = (x if isinstance(x, str) else _message_text(row, x, 1) for x in answers)
        prompt = markup.prompt(row.text("system", optional=True), question)
        return Group([text + markup.end for text in texts], prompt=prompt)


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


def _with_implicit_prompt(answers: list[Content]) -> Group:
    """Takes the prompt to be the start that the answers share, and leaves none of them empty."""
    first = answers[0]
    shortest = min(map(len, answers))
    length = min(common_prefix_length(first, answers[-1]), max(shortest - 1, 0))
    parts_there = first[length : length + 1] != answers[-1][length : length + 1]
    if parts_there and length and first[length - 1] == " ":  # a word's token holds its space
        length -= 1
    return Group([answer[length:] for answer in answers], prompt=first[:length])
