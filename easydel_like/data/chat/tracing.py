"""Where a template writes each text of a chat, and which texts it leaves out.

The chat is rendered a second time with a numbered mark at both ends of every text. If taking the
marks out gives the real rendering, their places are exact, whatever the texts hold and however
many turns there are.
"""

import contextlib
import enum
import re
from typing import Any, NamedTuple

import xxhash

from easydel_like.data.chat.messages import Chat, Message
from easydel_like.data.chat.reasoning import REASONING_KEYS, Tags, split_reasoning
from easydel_like.data.chat.renderer import TemplateFault
from easydel_like.data.chat.template import Template
from easydel_like.data.images.parts import IMAGE


class Kind(enum.Enum):
    """What a text is to its message."""

    CONTENT = enum.auto()
    REASONING = enum.auto()
    CALL = enum.auto()  # the function's name
    ARGUMENT = enum.auto()


class Text(NamedTuple):
    """One text of a chat, without the space around it."""

    message: int
    kind: Kind
    value: str


class Place(NamedTuple):
    """The characters of the rendering that hold a text."""

    start: int
    end: int
    text: Text


class Trace(NamedTuple):
    """The texts of a chat that a rendering holds, and those that it lacks or has shortened."""

    places: list[Place]  # in the order of the rendering
    lost: list[Text]


class _Detail(enum.IntEnum):
    """Which texts are marked. A template that inspects a text may act differently on a mark."""

    ANSWERS = 1
    TURNS = 2
    ARGUMENTS = 3
    BLANKS = 4


def trace(template: Template, chat: Chat, rendering: str) -> Trace:
    """Finds the texts of a chat in its rendering. Raises `TemplateFault` rather than guess."""
    if plain := _trace_plain(template, chat, rendering):
        return plain
    for detail in sorted(_Detail, reverse=True):
        marker = _Marker(rendering, detail, template.reasoning_tags)
        messages = [marker.message(index, message) for index, message in enumerate(chat.messages)]
        with contextlib.suppress(TemplateFault):
            if found := marker.read(template.render(messages, chat.variables)):
                return found
    raise TemplateFault("the turns cannot be found in what the chat template writes")


def _trace_plain(template: Template, chat: Chat, rendering: str) -> Trace | None:
    """Traces a rendering that is just the contents in a skeleton's gaps, as most are."""
    if chat.variables or any(len(message) > 2 for message in chat.messages):
        return None
    gaps = template.skeleton(tuple(message["role"] for message in chat.messages))
    if len(gaps) != len(chat.messages) + 1 or not rendering.startswith(gaps[0]):
        return None
    places = []
    position = len(gaps[0])
    for index, (message, gap) in enumerate(zip(chat.messages, gaps[1:], strict=True)):
        content = message["content"]
        value = content.strip()
        written = content if rendering.startswith(content + gap, position) else value
        if not rendering.startswith(written + gap, position):
            return None
        start = position + len(written) - len(written.lstrip())
        places.append(Place(start, start + len(value), Text(index, Kind.CONTENT, value)))
        position += len(written) + len(gap)
    return Trace(places, []) if position == len(rendering) else None


class _Marker:
    """Marks the texts of one chat, and reads the marks back."""

    def __init__(self, rendering: str, detail: _Detail, tags: Tags | None) -> None:
        self._tags = tags
        self._rendering = rendering
        self._detail = detail
        # Digits survive escaping and changes of case, and a text does not hold its own hash.
        self._stem = f"~{xxhash.xxh3_64_intdigest(rendering.encode(errors='replace'))}~"
        self._marked: list[Text] = []
        self._unmarked: list[Text] = []

    def message(self, index: int, message: Message) -> Message:
        """Returns a copy of a message with its texts marked."""
        content = message["content"]
        if IMAGE in content:  # a template may treat each of its parts in a way of its own
            return message
        if message["role"] != "assistant":
            marked = self._mark(content, index, Kind.CONTENT, _Detail.TURNS)
            return message | {"content": marked}

        result = dict(message)
        if isinstance(reasoning := message.get(REASONING_KEYS[0]), str) and reasoning.strip():
            result |= dict.fromkeys(REASONING_KEYS, self._mark(reasoning, index, Kind.REASONING))
        opening, reasoning, closing, answer = split_reasoning(content, self._tags)
        if reasoning.strip():
            reasoning = self._mark(reasoning, index, Kind.REASONING)
        if answer.strip() or "tool_calls" not in message:
            answer = self._mark(answer, index, Kind.CONTENT)
        result["content"] = opening + reasoning + closing + answer
        if "tool_calls" in message:
            result["tool_calls"] = [self._call(call, index) for call in message["tool_calls"]]
        return result

    def _call(self, call: dict[str, Any], index: int) -> dict[str, Any]:
        name = self._mark(call["function"]["name"], index, Kind.CALL)
        arguments = self._argument(call["function"]["arguments"], index)
        return call | {"function": {"name": name, "arguments": arguments}}

    def _argument(self, value: Any, index: int) -> Any:
        if isinstance(value, dict):
            return {key: self._argument(item, index) for key, item in value.items()}
        if isinstance(value, list):
            return [self._argument(item, index) for item in value]
        if isinstance(value, str) and value.strip():
            return self._mark(value, index, Kind.ARGUMENT, _Detail.ARGUMENTS)
        return value

    def _mark(self, given: str, index: int, kind: Kind, least: _Detail = _Detail.ANSWERS) -> str:
        """Marks a text inside the space around it, so that it is trimmed as before."""
        text = Text(index, kind, given.strip())
        detail_needed = least if text.value else _Detail.BLANKS
        if self._detail < detail_needed:
            self._unmarked.append(text)
            return given
        number = 2 * len(self._marked)
        self._marked.append(text)
        start = len(given) - len(given.lstrip())
        inside = f"{self._stem}{number}~{text.value}{self._stem}{number + 1}~"
        return given[:start] + inside + given[start + len(text.value) :]

    def read(self, marked: str) -> Trace | None:
        """Reads the marks in a rendering. Returns None if they changed anything else."""
        pieces = re.split(self._stem + r"(\d+)~", marked)
        if "".join(pieces[::2]) != self._rendering:
            return None
        positions: dict[int, int] = {}
        position = 0
        for piece, number in zip(pieces[::2], pieces[1::2], strict=False):
            position += len(piece)
            positions.setdefault(int(number), position)  # a result's header may repeat a name
        places = []
        lost = [text for text in self._unmarked if not _seems_written(text, self._rendering)]
        for number, text in enumerate(self._marked):
            ends = [positions[mark] for mark in (2 * number, 2 * number + 1) if mark in positions]
            written = self._rendering[ends[0] : ends[-1]] if ends else ""
            if ends:
                places.append(Place(min(ends), max(ends), text))
            if written != text.value and _visible_length(written) < _visible_length(text.value):
                lost.append(text)
        return Trace(sorted(places, key=lambda place: place.start), lost)


def _seems_written(text: Text, rendering: str) -> bool:
    """Whether an unmarked text's first word, which escaping leaves alone, is in the rendering."""
    word = re.search(r"[A-Za-z0-9]+", text.value)
    return word is None or word[0] in rendering


def _visible_length(text: str) -> int:
    """Counts characters other than space. Escaping only adds some, so fewer means a loss."""
    return sum(map(len, text.split()))
