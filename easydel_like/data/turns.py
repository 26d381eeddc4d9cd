"""Where each turn lies in a rendered chat.

Turns are found by rendering the whole chat again with holes in place of content, and comparing. Nothing is searched
for, so content may hold any text, and nothing assumes that a shorter chat renders as a prefix of a longer one.
"""

import contextlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from easydel_like.data.messages import Chat, Message
from easydel_like.data.rendering import HOLE, Template, TemplateFault, shared_length

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


class Turn(NamedTuple):
    """Positions in the text: the turn's body runs from `start` to `body_end`, and its terminator on to `end`."""

    start: int
    body_end: int
    end: int


class TurnFinder:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._skeleton = lru_cache(maxsize=256)(self._render_skeleton)

    def find(self, chat: Chat, text: str, wanted: Sequence[int]) -> dict[int, Turn]:
        """Raises `TemplateFault` rather than guess."""
        known = self._all_at_once(chat, text)
        turns = {index: known.get(index) or self._one(chat, text, index) for index in wanted}
        positions = [position for turn in turns.values() for position in turn]
        if positions != sorted(positions):
            raise TemplateFault("the chat template writes turns out of order, so they cannot be found")
        return turns

    def _render_skeleton(self, roles: tuple[str, ...]) -> list[str]:
        return self._template.render([{"role": role, "content": HOLE} for role in roles], {}).split(HOLE)

    def _all_at_once(self, chat: Chat, text: str) -> dict[int, Turn]:
        """The answers of a chat whose text is just its contents, set in the gaps of a skeleton. Most are."""
        if any("tool_calls" in message for message in chat.messages):
            return {}
        if chat.variables:
            holes = [message | {"content": HOLE} for message in chat.messages]
            gaps = self._template.render(holes, chat.variables).split(HOLE)
        else:
            gaps = self._skeleton(tuple(message["role"] for message in chat.messages))
        if len(gaps) != len(chat.messages) + 1:
            return {}
        for contents in ([m["content"] for m in chat.messages], [m["content"].strip() for m in chat.messages]):
            if text == gaps[0] + "".join(content + gap for content, gap in zip(contents, gaps[1:], strict=True)):
                break
        else:
            return {}
        turns, start = {}, len(gaps[0])
        for index, (message, content, gap) in enumerate(zip(chat.messages, contents, gaps[1:], strict=True)):
            end = start + len(content)
            closing = self._template.answer_closings[index == len(contents) - 1]
            if message["role"] == "assistant" and gap.startswith(closing):
                turns[index] = Turn(start, end, end + len(closing))
            start = end + len(gap)
        return turns

    def _one(self, chat: Chat, text: str, index: int) -> Turn:
        if HOLE in text:
            raise TemplateFault(f"the chat holds the private-use character U+{ord(HOLE):X}, which is reserved here")
        message, before, after = chat.messages[index], chat.messages[:index], chat.messages[index + 1 :]
        hollow = _hollowed(message)
        pieces = self._template.render([*before, hollow, *after], chat.variables).split(HOLE)
        lost = TemplateFault(
            f"message {index + 1} ({message['role']}) cannot be found in what the chat template writes"
        )
        is_plain = hollow.keys().isdisjoint({"tool_calls", *REASONING_KEYS})
        if len(pieces) < 2 or (is_plain and len(pieces) > 2):
            raise lost

        following = if_last = pieces[-1]
        if after:
            if_last = self._template.render([*before, hollow], chat.variables).rpartition(HOLE)[2]
        closing = self._template.closing(if_last, following)
        rest = following[len(closing) :]
        end = len(text) - len(rest)
        start = len(pieces[0]) if is_plain and text.startswith(pieces[0]) else self._start(chat, text, index)
        if start is None or not text.endswith(rest):
            raise lost
        terminator = self._template.last_token(closing)
        if "tool_calls" in message and terminator and self._template.terminators:
            self._template.call_terminators.add(terminator)
        ending = closing if is_plain else terminator
        if not text.endswith(ending, 0, end) or end - len(ending) < start:
            if message["content"].strip() or not is_plain:
                raise lost
            return Turn(*[min(start, end)] * 3)  # the template leaves an empty turn out
        return Turn(start, end - len(ending), end)

    def _start(self, chat: Chat, text: str, index: int) -> int | None:
        """Of a turn that opens with more than content, such as reasoning or a call: where its header ends."""
        role, before = chat.messages[index]["role"], chat.messages[:index]
        if role == "assistant" and before and self._template.invitation:
            with contextlib.suppress(TemplateFault):
                prompt = self._template.render(before, chat.variables, invite=True)
                if text.startswith(prompt):
                    return len(prompt)
        for after in (chat.messages[index + 1 :], []):
            with contextlib.suppress(TemplateFault):
                plain = self._template.render([*before, {"role": role, "content": HOLE}, *after], chat.variables)
                opening, hole, _ = plain.partition(HOLE)
                start = shared_length(opening, text)
                if hole and len(opening) - start <= self._template.header_length:
                    return start
        return None


def _hollowed(message: Message) -> Message:
    """The same kind of turn, with holes for whatever it says."""
    hollow: dict[str, Any] = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    hollow |= {key: HOLE for key in REASONING_KEYS if message.get(key)}
    if "tool_calls" not in message:
        return hollow | {"content": HOLE}
    calls = [call | {"function": call["function"] | {"arguments": {"key": HOLE}}} for call in message["tool_calls"]]
    return hollow | {"content": HOLE if message["content"] else "", "tool_calls": calls}
