"""Examples made to fit the model: its vocabulary, and the length of a row."""

from collections.abc import Sequence

import numpy as np

from easydel_core.errors import UserError
from easydel_like.config import RunConfig
from easydel_like.data import counts as reasons
from easydel_like.data.counts import Counts
from easydel_like.data.draft import Draft, Notes
from easydel_like.data.examples import Example

REMEDIES = {
    reasons.TOO_LONG: "Raise sequence_len, or set excess_length_strategy: truncate.",
    reasons.CUT_OFF: "Raise sequence_len, or set excess_length_strategy: truncate_start.",
    reasons.UNSUPERVISED: "Check roles_to_train, labels, weights, and that chats have an answer.",
    reasons.NO_RESPONSE: (
        "Check its spelling and spaces; as text it is found more surely than as ids."
    ),
    reasons.EMPTY: "Check that the right column is read.",
    reasons.SAME_ANSWERS: "Such a pair holds no preference.",
    reasons.LONG_PROMPT: "Raise sequence_len, or set max_prompt_len.",
}

# The sequences of one group. Without an objective's groups, there is one.
Sequences = list[Example]


class Fitter:
    """Drops, truncates or splits what does not fit, and records that in `counts` and `notes`."""

    def __init__(self, config: RunConfig, vocab_size: int, counts: Counts, notes: Notes) -> None:
        self._limit = config.sequence_len
        self._strategy = config.excess_length_strategy
        self._ignore_token_zero = config.ignore_token_zero
        self._vocab_size = vocab_size
        self._counts = counts
        self._notes = notes

    def fit(self, encoded: Sequence[Example | None], drafts: Sequence[Draft]) -> list[Sequences]:
        """Returns what is kept of a group: nothing, the group, or one for each piece of a text."""
        where = drafts[0].where
        sequences = []
        for example, draft in zip(encoded, drafts, strict=True):
            if example is None:
                has_content = draft.pieces or draft.tokens
                return self._drop(reasons.NO_RESPONSE if has_content else reasons.EMPTY, where)
            if not len(example.input_ids):
                return self._drop(reasons.EMPTY, where)
            self.check_ids(example.input_ids, where)
            if self._ignore_token_zero:
                example.supervised[example.input_ids == 0] = False
            example.supervised[0] = False
            if not example.supervised.any():
                return self._drop(reasons.UNSUPERVISED, where)
            sequences.append(example)
        length = sum(len(sequence.input_ids) for sequence in sequences)
        if length <= self._limit:
            return [sequences]
        for sequence, draft in zip(sequences, drafts, strict=True):
            if draft.splittable and len(sequence.input_ids) > self._limit:
                return self._split(sequences, where)
        return self._shortened(sequences, length, where)

    def check_ids(self, ids: np.ndarray, where: str) -> None:
        """Refuses an id that the model has no embedding for."""
        if ids.min() < 0 or ids.max() >= self._vocab_size:
            wrong = ids[(ids < 0) | (ids >= self._vocab_size)][0]
            raise UserError(
                f"{where}: token id {wrong} is outside the model's vocabulary of "
                f"{self._vocab_size}. Use the model's own tokenizer."
            )

    def _split(self, sequences: Sequences, where: str) -> list[Sequences]:
        """Cuts a long text into pieces that each fill a row."""
        if len(sequences) > 1:
            raise UserError(
                f"{where}: a text of its group is longer than sequence_len, and a group cannot be "
                "split. Raise sequence_len, or set split_long_text: false."
            )
        [text] = sequences
        starts = range(0, len(text.input_ids), self._limit)
        pieces = [self._window(text, start) for start in starts]
        kept = [[piece] for piece in pieces if piece.supervised.any()]
        if not kept:
            return self._drop(reasons.CUT_OFF, where)
        self._counts.split += 1
        return kept

    def _shortened(self, sequences: Sequences, length: int, where: str) -> list[Sequences]:
        """Applies `excess_length_strategy` to a group of `length` tokens in all."""
        is_group = len(sequences) > 1
        size = f"{length:,} tokens"
        if is_group:
            size += f" in its {len(sequences)} sequences"
        if self._strategy == "drop":
            return self._drop(reasons.TOO_LONG, where, f", with {size} against {self._limit:,}")
        problem = f"{where} has {size}, and sequence_len is {self._limit:,}."
        remedy = "Raise it, or set excess_length_strategy to drop or truncate."
        if self._strategy == "raise":
            raise UserError(f"{problem} {remedy}")
        if self._strategy == "truncate":
            lengths = [len(sequence.input_ids) for sequence in sequences]
            longest = _longest_that_fits(lengths, self._limit)
            kept = [sequence.cut(0, longest) for sequence in sequences]
        elif is_group:
            why = "truncate_start would leave the sequences with different prompts."
            raise UserError(f"{problem} {remedy} {why}")
        else:
            kept = [self._window(sequences[0], length - self._limit)]
        if not all(sequence.supervised.any() for sequence in kept):
            remedy = "Raise sequence_len." if is_group else REMEDIES[reasons.CUT_OFF]
            return self._drop(reasons.CUT_OFF, where, remedy=remedy)
        self._counts.truncated += 1
        self._notes.setdefault("truncated", f"The first is {where}.")
        return [kept]

    def _window(self, example: Example, start: int) -> Example:
        """Returns a row's worth of tokens from `start`, whose first is then no target."""
        window = example.cut(start, start + self._limit)
        window.supervised[0] = False
        return window

    def _drop(self, reason: str, where: str, detail: str = "", remedy: str = "") -> list[Sequences]:
        self._counts.drop(reason)
        note = f"The first is {where}{detail}. {remedy or REMEDIES[reason]}"
        self._notes.setdefault(reason, note)
        return []


def _longest_that_fits(lengths: list[int], limit: int) -> int:
    """Returns the greatest length to which the longer sequences can be cut so that all fit."""
    room = limit
    uncut = sorted(lengths)
    while len(uncut) > 1 and uncut[0] * len(uncut) <= room:
        room -= uncut.pop(0)
    return room // len(uncut)
