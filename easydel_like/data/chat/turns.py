"""Where each turn lies in a rendered chat.

A trace says where the chat's own texts are, so all between them is the template's. An answer
reaches back from its first text to the generation prompt, and on from its last to its terminator.
"""

import itertools
import re
from typing import NamedTuple

from easydel_like.data.chat.messages import Chat
from easydel_like.data.chat.template import Header, Template
from easydel_like.data.chat.tracing import Kind, Place
from easydel_like.data.draft import Span
from easydel_like.data.matching import common_prefix_length

# A tag, a word or any other character: the units in which a template's own text is compared.
UNIT = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|\w+|.", re.DOTALL)


class Turn(NamedTuple):
    """A message's body runs from `start` to `body_end`, and its terminator on to `end`.

    A template that writes a tool's result inside an answer gives that message two turns.
    """

    message: int
    start: int
    body_end: int
    end: int
    places: list[Place]


def find_turns(template: Template, chat: Chat, text: str, places: list[Place]) -> list[Turn]:
    """Returns the turns in the order of the text."""
    runs = [list(run) for _, run in itertools.groupby(places, lambda place: place.text.message)]
    limits = [run[0].start for run in runs[1:]] + [len(text)]
    finder = _TurnFinder(template, chat, text)
    return [finder.next_turn(run, limit) for run, limit in zip(runs, limits, strict=False)]


class _TurnFinder:
    """Walks through one rendering, from turn to turn."""

    def __init__(self, template: Template, chat: Chat, text: str) -> None:
        self._template = template
        self._messages = chat.messages
        self._text = text
        self._headers = template.headers(chat.variables)
        self._previous: Turn | None = None
        self._seen: set[int] = set()

    def next_turn(self, run: list[Place], limit: int) -> Turn:
        """Returns the turn around a run of one message's texts. The next starts at `limit`."""
        index = run[0].text.message
        terminator = self._terminator(run[-1], limit)
        self._previous = Turn(index, self._start(run[0]), terminator.start, terminator.end, run)
        self._seen.add(index)
        return self._previous

    def _start(self, first: Place) -> int:
        """Returns where a turn's body starts: an answer's, right after its header."""
        index = first.text.message
        message = self._messages[index]
        if message["role"] != "assistant" or index in self._seen:
            space = message["content"].removesuffix(message["content"].lstrip())
            is_written = self._text.endswith(space, 0, first.start)
            return first.start - len(space) if is_written else first.start

        previous = self._previous
        floor = previous.places[-1].end if previous else 0
        gap = self._text[floor : first.start]
        follows_result = index > 0 and self._messages[index - 1]["role"] == "tool"
        header = self._headers.after_result if follows_result else self._headers.after_question
        is_adjacent = previous is not None and previous.message == index - 1
        length = _header_length(gap, header, is_adjacent)
        if length is None:
            is_bare_call = is_adjacent and first.text.kind is Kind.CALL
            length = _shared_units(header.common, gap) if is_bare_call else len(gap)
        start = floor + length
        if previous and self._messages[previous.message]["role"] == "assistant":
            return max(start, previous.end)
        return start

    def _terminator(self, last: Place, limit: int) -> Span:
        """Returns the span that closes a turn. With no terminator, it is empty."""
        template = self._template
        gap = self._text[last.end : limit]
        is_call = last.text.kind in (Kind.CALL, Kind.ARGUMENT)
        message = self._messages[last.text.message]
        closings = template.answer_closings
        closing = closings.last if limit == len(self._text) else closings.earlier

        own_space = message["content"].removeprefix(message["content"].rstrip())
        if "tool_calls" not in message:
            for space in (own_space, ""):
                if gap.startswith(space + closing):
                    return Span(last.end + len(space), last.end + len(space + closing))
        if found := template.terminator_pattern("tool_calls" in message).search(gap):
            return Span(last.end + found.start(), last.end + found.end())
        if is_call:
            end = last.end + _call_length(gap, template)
            return Span(end, end)
        if closing and closing in gap:
            start = last.end + gap.index(closing)
            return Span(start, start + len(closing))
        end = last.end + common_prefix_length(own_space, gap)
        return Span(end, end)


def _header_length(gap: str, header: Header, is_adjacent: bool) -> int | None:
    """Returns how much of the text before an answer is its header, or None if there is none."""
    if is_adjacent and gap.startswith(header.common):
        end = len(header.common)
    else:
        # The start of a header may vary, with a call's id for one, so its longest end is sought.
        for unit in UNIT.finditer(header.common):
            ending = header.common[unit.start() :]
            if ending in gap and re.search(r"\w", ending):
                end = (gap.index(ending) if is_adjacent else gap.rindex(ending)) + len(ending)
                break
        else:
            return None
    rest = gap[end:]
    if header.prompt is not None and rest.startswith(header.prompt):
        return end + len(header.prompt)
    # No prompt opens an answer as this one opens, so the template's usual opening is its header.
    openings = [header.prompt or "", *header.openings]
    return end + max(_shared_units(opening, rest) for opening in openings)


def _call_length(gap: str, template: Template) -> int:
    """Returns how much of the gap after a call is the call's, where no token ends it."""
    closing, following = template.call_ending
    if following and gap.endswith(following):
        return len(gap) - len(following)
    for unit in UNIT.finditer(closing):
        ending = closing[unit.start() :]
        if ending in gap:
            return gap.rindex(ending) + len(ending)
    return len(gap)


def _shared_units(first: str, second: str) -> int:
    """Returns the length of the start that two texts share, cut back to a whole tag or word."""
    shared = common_prefix_length(first, second)
    if shared == len(first):
        return shared
    return next(unit.start() for unit in UNIT.finditer(first) if unit.end() > shared)
