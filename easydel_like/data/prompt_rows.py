"""Rows that hold a prompt for the model to answer. Their other columns are kept for its judge."""

from collections.abc import Mapping
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

from easydel_core.errors import some_of
from easydel_like.config import DatasetSpec
from easydel_like.data.chat.messages import Chat, ChatReader
from easydel_like.data.chat.omissions import OmissionCheck
from easydel_like.data.chat.prompts import encode_prompt
from easydel_like.data.chat.renderer import TemplateFault
from easydel_like.data.chat.template import Template
from easydel_like.data.findings import Findings
from easydel_like.data.reading.columns import CHAT_COLUMNS
from easydel_like.data.reading.prompts import PROMPT_COLUMNS, prompt_of, with_transcript_split
from easydel_like.data.reading.row import Fields, Row
from easydel_like.data.tokenizer import Tokenizer

MEDIA_COLUMNS = ("image", "images")


class PromptRow(NamedTuple):
    """A prompt, tokenised, and the row that it came from."""

    ids: list[int]
    prompt: str | list[Any]  # a text, or messages
    columns: Mapping[str, Any]  # all of the row's
    where: str
    answer: Any = None  # the content of the assistant's turns that ended the row's chat

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.prompt, str)


class PromptReader:
    """Reads the prompts of one entry. With `chat`, a text is a user's turn.

    Attributes:
      findings: What the chat template has left out of the rows so far.
    """

    def __init__(
        self,
        spec: DatasetSpec,
        tokenizer: Tokenizer,
        *,
        chat: bool,
        today: date | None = None,
        data_version: int = 2,
    ) -> None:
        self._today = today
        self._data_version = data_version
        self._spec = spec
        self._tokenizer = tokenizer
        self._chat = chat
        self.findings = Findings()

    def __call__(self, row: Row) -> PromptRow:
        if media := row.first_of(MEDIA_COLUMNS):
            raise row.error(f"it has {media}, but prompts are text alone here. Leave it out.")
        column = self._column(row)
        prompt = row.required(column)
        if column in CHAT_COLUMNS or column == self._spec.field_messages:
            prompt = row.parsed(column, prompt)
        elif self._data_version > 1:
            prompt = prompt_of(row, column)
            prompt = with_transcript_split(prompt) if self._chat else prompt
        if not isinstance(prompt, list):
            prompt = row.as_text(column, prompt)
            if not prompt.strip():
                raise row.error(f"{column} is empty. Fill it in, or remove the row.")
            if not self._chat:
                ids = encode_prompt(self._tokenizer, prompt, chat=False)
                return PromptRow(ids, prompt, Fields(row.fields), row.where)
            prompt = [{"role": "user", "content": prompt}]
        return self._of_chat(row, column, prompt)

    def _column(self, row: Row) -> str:
        column = self._spec.field or self._spec.field_messages or row.first_of(PROMPT_COLUMNS)
        if column is None:
            raise row.error(
                f"it has no prompt, only the columns {some_of(list(map(str, row.fields)), 8)}. "
                f"Call one {' or '.join(PROMPT_COLUMNS[:2])}, or name it with `field`."
            )
        return column

    def _of_chat(self, row: Row, column: str, given: list[Any]) -> PromptRow:
        if not self._tokenizer.chat_template:
            raise row.error(
                "it is a chat, and the tokenizer has no chat template. Set chat_template."
            )
        chat = self._chat_reader.read(row, given, [])
        messages = list(chat.messages)
        answer = None
        if messages and messages[-1]["role"] == "assistant":
            if column == "prompt":
                raise row.error(
                    "its prompt ends with the assistant's turn, which cannot be continued. End it "
                    "with the user's."
                )
            answer = messages.pop().get("content")
        if not messages:
            raise row.error("its prompt has no messages. Give at least one.")
        try:
            text = self._template.render(messages, chat.variables, prompt=True)
        except TemplateFault as fault:
            raise row.error(f"{fault}. Mend the row, or choose another chat_template.") from None
        self._check(chat._replace(messages=messages, trained=[False] * len(messages)), text, row)
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        return PromptRow(ids, messages, Fields(row.fields), row.where, answer)

    def _check(self, chat: Chat, text: str, row: Row) -> None:
        try:
            whole = self._template.render(chat.messages, chat.variables)
            self._omissions.check_chat(chat, whole, row.where, masked=True)
        except TemplateFault:  # it insists on an answer, so only the texts can be checked
            pass
        for message in chat.messages:
            if message["content"].strip() not in text:
                what = f"text of the role {message['role']}, which the chat template leaves out"
                self.findings.left_out(what, row.where)

    @cached_property
    def _omissions(self) -> OmissionCheck:
        return OmissionCheck(self._template, self.findings)

    @cached_property
    def _chat_reader(self) -> ChatReader:
        return ChatReader(self._spec)

    @cached_property
    def _template(self) -> Template:
        return Template(self._tokenizer, today=self._today)
