"""Examples made to fit the model: its vocabulary, and the length of a row."""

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
    reasons.UNSUPERVISED: "Check roles_to_train, the labels, and that chats have an answer.",
    reasons.NO_RESPONSE: "Check its spelling and spaces; as text it is found more surely than as ids.",
    reasons.EMPTY: "Check that the right column is read.",
}


class Fitter:
    def __init__(self, config: RunConfig, vocab_size: int, counts: Counts, notes: Notes) -> None:
        self._config, self._vocab_size, self._counts, self._notes = config, vocab_size, counts, notes

    def fit(self, example: Example | None, draft: Draft) -> list[Example]:
        """What is kept of an example: nothing, some or all of it, or several pieces."""
        if example is None:
            return self._drop(reasons.NO_RESPONSE if draft.pieces or draft.tokens else reasons.EMPTY, draft)
        ids, supervised = example
        if not len(ids):
            return self._drop(reasons.EMPTY, draft)
        self._check_ids(ids, draft)
        if self._config.ignore_token_zero:
            supervised &= ids != 0
        supervised[0] = False
        if not supervised.any():
            return self._drop(reasons.UNSUPERVISED, draft)
        return [example] if len(ids) <= self._config.sequence_len else self._shortened(example, draft)

    def _check_ids(self, ids: np.ndarray, draft: Draft) -> None:
        if ids.min() < 0 or ids.max() >= self._vocab_size:
            wrong = ids[(ids < 0) | (ids >= self._vocab_size)][0]
            raise UserError(
                f"{draft.where}: token id {wrong} is outside the model's vocabulary of {self._vocab_size}. "
                "Use the model's own tokenizer."
            )

    def _shortened(self, example: Example, draft: Draft) -> list[Example]:
        length, limit, strategy = len(example.input_ids), self._config.sequence_len, self._config.excess_length_strategy
        if draft.splittable:
            starts = list(range(0, length, limit))
        elif strategy == "drop":
            return self._drop(reasons.TOO_LONG, draft, f", with {length:,} tokens against {limit:,}")
        elif strategy == "raise":
            raise UserError(
                f"{draft.where} has {length:,} tokens, and sequence_len is {limit:,}. Raise it, or set "
                "excess_length_strategy to drop or truncate."
            )
        else:
            starts = [0 if strategy == "truncate" else length - limit]
        example.supervised[starts] = False
        pieces = [Example(*(array[start : start + limit] for array in example)) for start in starts]
        if not (kept := [piece for piece in pieces if piece.supervised.any()]):
            return self._drop(reasons.CUT_OFF, draft)
        self._counts.split += draft.splittable
        if not draft.splittable:
            self._counts.truncated += 1
            self._notes.setdefault("truncated", f"The first is {draft.where}.")
        return kept

    def _drop(self, reason: str, draft: Draft, detail: str = "") -> list[Example]:
        self._counts.drop(reason)
        self._notes.setdefault(reason, f"The first is {draft.where}{detail}. {REMEDIES[reason]}")
        return []
