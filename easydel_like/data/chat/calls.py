"""Tool calls in the forms that different templates take."""

import collections
import json
from typing import Any, NamedTuple

import xxhash

from easydel_like.data.chat.messages import Message

SHORT_ID_LENGTH = 9


class CallForm(NamedTuple):
    """How a template wants a message with calls."""

    as_text: bool  # arguments are JSON text
    null_content: bool  # no content is null, not empty

    def of(self, message: Message) -> Message:
        calls = message["tool_calls"]
        if self.as_text:
            calls = [call | {"function": _with_json_arguments(call["function"])} for call in calls]
        content = message["content"] or (None if self.null_content else "")
        return message | {"tool_calls": calls, "content": content}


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


def _with_json_arguments(function: dict[str, Any]) -> dict[str, Any]:
    text = json.dumps(function["arguments"], ensure_ascii=False, default=str)
    return function | {"arguments": text}
