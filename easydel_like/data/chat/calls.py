"""Tool calls in the forms that different templates take."""

import collections
import enum
import json
from typing import Any, NamedTuple

import xxhash

from easydel_like.data.chat.messages import Message

SHORT_ID_LENGTH = 9


class NoContent(enum.Enum):
    """How a message with calls says that it has no text."""

    EMPTY = enum.auto()
    ABSENT = enum.auto()
    NULL = enum.auto()


class CallFormat(NamedTuple):
    """How a template wants a message with calls."""

    no_content: NoContent
    arguments_as_json: bool

    def apply(self, message: Message) -> Message:
        """Returns a copy of the message in this format."""
        result = dict(message)
        if self.arguments_as_json:
            result["tool_calls"] = [_with_json_arguments(call) for call in message["tool_calls"]]
        if not message["content"] and self.no_content is NoContent.NULL:
            result["content"] = None
        elif not message["content"] and self.no_content is NoContent.ABSENT:
            del result["content"]
        return result


# The most usual first.
CALL_FORMATS = [CallFormat(empty, as_json) for empty in NoContent for as_json in (False, True)]


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Gives each call and its result an id of nine characters. Results without one go in order."""
    result = []
    unanswered: collections.deque[str] = collections.deque()
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [
                call | {"id": _short_id(call.get("id") or f"{index}.{number}")}
                for number, call in enumerate(message["tool_calls"])
            ]
            unanswered = collections.deque(call["id"] for call in calls)
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            in_order = unanswered.popleft() if unanswered else index
            message = message | {"tool_call_id": _short_id(message.get("tool_call_id") or in_order)}
        result.append(message)
    return result


def _short_id(given: object) -> str:
    text = str(given)
    if len(text) == SHORT_ID_LENGTH:
        return text
    return xxhash.xxh3_64_hexdigest(text.encode(errors="replace"))[:SHORT_ID_LENGTH]


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    text = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": text}}
