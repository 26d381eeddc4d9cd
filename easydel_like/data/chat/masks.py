"""Which characters of a rendered chat are supervised."""

import itertools
import re

from easydel_like.config import DatasetSpec
from easydel_like.data.chat.messages import Chat
from easydel_like.data.chat.template import Template
from easydel_like.data.chat.turns import Turn
from easydel_like.data.draft import Span


class _Mask:
    """A flag for each character of a text."""

    def __init__(self, length: int) -> None:
        self._flags = bytearray(length)

    def __len__(self) -> int:
        return len(self._flags)

    def set(self, start: int, end: int, is_on: bool) -> None:
        self._flags[start:end] = bytes([is_on]) * (end - start)

    def any(self, start: int, end: int) -> bool:
        return self._flags.find(1, start, end) >= 0

    def spans(self) -> list[Span]:
        return [Span(*run.span()) for run in re.finditer(b"\x01+", self._flags)]


class Masker:
    """Applies the template's generation markers, the messages' flags and the entry's options."""

    def __init__(self, spec: DatasetSpec, template: Template) -> None:
        self._template = template
        self._on_eos = spec.train_on_eos
        self._on_eot = spec.train_on_eot or spec.train_on_eos

    def spans(
        self,
        chat: Chat,
        text: str,
        turns: list[Turn],
        trained: set[int],
        is_whole: bool,
    ) -> list[Span]:
        """Returns the spans of the `trained` messages of a whole chat, or of the start of one."""
        mask = _Mask(len(text))
        marked = self._template.generation_spans(chat.messages, chat.variables, text)
        if marked is not None:
            self._set_marked(mask, marked, chat, turns, trained)
        last_trained = None
        if is_whole:
            flagged = (index for index, flag in enumerate(chat.trained) if flag)
            last_trained = max(flagged, default=None)
        for turn in turns:
            role = chat.messages[turn.message]["role"]
            is_trained = turn.message in trained
            is_marked = marked is not None and role == "assistant"
            if is_trained and not is_marked:
                mask.set(turn.start, turn.end, True)
            elif role == "tool":
                mask.set(turn.places[0].start, turn.places[-1].end, False)

            eos = self._template.eos_token
            policy = self._on_eos if eos and text.endswith(eos, 0, turn.end) else self._on_eot
            if policy == "all" and is_whole and role != "system":
                mask.set(turn.body_end, turn.end, True)
            elif policy == "none" or (policy == "last" and turn.message != last_trained):
                mask.set(turn.body_end, turn.end, False)
            if is_trained and "tool_responses" in chat.messages[turn.message]:
                self._leave_out_results(mask, text, turn)
        return mask.spans()

    def all_but(self, text: str, turns: list[Turn], left_out: set[int]) -> list[Span]:
        """Returns the spans of everything but the messages in `left_out`."""
        mask = _Mask(len(text))
        mask.set(0, len(text), True)
        for turn in turns:
            if turn.message in left_out:
                mask.set(turn.start, turn.end, False)
        return mask.spans()

    def _set_marked(
        self,
        mask: _Mask,
        marked: list[Span],
        chat: Chat,
        turns: list[Turn],
        trained: set[int],
    ) -> None:
        """Sets the spans between generation markers, except those of untrained answers."""
        wanted = _Mask(len(mask))
        unwanted = []
        for turn in turns:
            if chat.messages[turn.message]["role"] != "assistant":
                continue
            if turn.message in trained:
                wanted.set(turn.start, turn.end, True)
            else:
                unwanted.append(turn)
        for start, end in marked:
            mask.set(start, end, wanted.any(start, end))
        for turn in unwanted:
            mask.set(turn.start, turn.end, False)

    def _leave_out_results(self, mask: _Mask, text: str, turn: Turn) -> None:
        """Unsets the results that an answer holds itself, as in Gemma's own form."""
        pattern = self._template.terminator_pattern(of_calls=True)
        for before, after in itertools.pairwise(turn.places):
            if found := pattern.search(text, before.end, after.start):
                mask.set(found.end(), after.start, False)
