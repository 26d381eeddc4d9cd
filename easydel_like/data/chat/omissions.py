"""The check that a chat template writes all that a chat holds."""

import contextlib
from typing import Any

from easydel_like.data.chat.messages import Chat, Message
from easydel_like.data.chat.reasoning import REASONING_KEYS
from easydel_like.data.chat.renderer import TemplateFault
from easydel_like.data.chat.template import Template
from easydel_like.data.chat.tracing import Kind, Text
from easydel_like.data.findings import Findings, holds_something
from easydel_like.data.images.parts import IMAGE

# Their texts are traced, or they only pair a result with its call.
MESSAGE_KEYS = {"role", "content", "tool_call_id"}
ANSWER_KEYS = {*MESSAGE_KEYS, "tool_calls", *REASONING_KEYS}
ARGUMENT = "an argument of a tool call"


class OmissionCheck:
    """Counts, in `findings`, whatever a template leaves out of an entry's chats."""

    def __init__(self, template: Template, findings: Findings) -> None:
        self._template = template
        self._findings = findings
        self._writes_field: dict[tuple[str, str], bool] = {}
        self._writes_tools: bool | None = None

    def report(self, lost: Text, chat: Chat, where: str) -> None:
        """Counts a text that the template left out. Without its call, an answer would be wrong."""
        message = chat.messages[lost.message]
        if lost.kind is Kind.CALL:
            raise TemplateFault(f"the chat template leaves out the call of {lost.value}")
        if lost.kind is Kind.ARGUMENT:
            what = ARGUMENT
        elif lost.kind is Kind.REASONING:
            what = "reasoning (reasoning_content, or between tags)"
        elif "tool_calls" in message:
            what = "text beside a tool call"
        else:
            article = "an" if message["role"] == "assistant" else "a"
            what = f"the text of {article} {message['role']} turn"
        self._findings.left_out(f"{what}, which the chat template leaves out", where)

    def check_chat(self, chat: Chat, text: str, where: str, masked: bool) -> None:
        """Checks what a trace does not follow: other fields, variables, and empty turns."""
        for what in chat.unread:
            self._findings.left_out(what, where)
        if chat.has_flags and not masked:
            self._findings.left_out("a message's loss flag, under train_on_inputs", where)
        calls = [call for message in chat.messages for call in message.get("tool_calls", [])]
        called = [call["function"]["name"] for call in calls]
        if any(call["function"]["arguments"] for call in calls) and self._template.drops_arguments:
            self._findings.left_out(f"{ARGUMENT}, which the chat template leaves out", where)
        for message, is_trained in zip(chat.messages, chat.trained, strict=True):
            self._check_empty(message, is_trained, where)
            if len(message) == 2:  # only a role and content
                continue
            for key in _other_keys(message):
                role = message["role"]
                names_its_call = role == "tool" and key == "name" and message[key] in called
                if not names_its_call and not self._is_field_written(chat, text, role, key):
                    self._findings.left_out(f"the message field {key!r:.60}", where)
        for name in chat.variables:
            if name == "tools":
                self._check_tools(chat, text, where)
            elif name not in self._template.source:
                what = f"the variable {name!r:.60}, which the chat template does not read"
                self._findings.left_out(what, where)

    def check_prompt(self, chat: Chat, text: str, where: str) -> None:
        """Checks a chat that has no answer yet, whose prompt is `text`."""
        # A template that insists on an answer leaves only the texts to check.
        with contextlib.suppress(TemplateFault):
            whole = self._template.render(chat.messages, chat.variables)
            self.check_chat(chat, whole, where, masked=True)
        for message in chat.messages:
            if any(part.strip() not in text for part in message["content"].split(IMAGE)):
                what = f"text of the role {message['role']}, which the chat template leaves out"
                self._findings.left_out(what, where)

    def _check_empty(self, message: Message, is_trained: bool, where: str) -> None:
        if message["content"].strip() or "tool_calls" in message:
            return
        if message["role"] == "user":
            self._findings.doubt("a user turn has no content", where)
        elif is_trained:
            self._findings.doubt("a turn is empty, which teaches the model to stop at once", where)

    def _check_tools(self, chat: Chat, text: str, where: str) -> None:
        if self._writes_tools is None:
            others = _without(chat.variables, "tools")
            self._writes_tools = self._differs(chat._replace(variables=others), text)
        if not self._writes_tools:
            what = "tool schemas, since the chat template does not write tools"
            self._findings.left_out(what, where)

    def _is_field_written(self, chat: Chat, text: str, role: str, key: str) -> bool:
        """Whether the template reads a field. The first chat that has it decides."""
        if (role, key) not in self._writes_field:
            messages = [
                _without(message, key) if message["role"] == role else message
                for message in chat.messages
            ]
            self._writes_field[role, key] = self._differs(chat._replace(messages=messages), text)
        return self._writes_field[role, key]

    def _differs(self, chat: Chat, text: str) -> bool:
        """Whether a chat renders as anything but `text`."""
        try:
            return self._template.render(chat.messages, chat.variables) != text
        except TemplateFault:
            return True


def _other_keys(message: Message) -> list[str]:
    known = ANSWER_KEYS if message["role"] == "assistant" else MESSAGE_KEYS
    return [key for key, value in message.items() if key not in known and holds_something(value)]


def _without(fields: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name != key}
