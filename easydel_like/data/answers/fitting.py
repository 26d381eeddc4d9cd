"""Tokenised answers made to fit `sequence_len`, with the tokens marked that each method scores."""

from typing import NamedTuple

import numpy as np

from easydel_core.errors import UserError
from easydel_like.config import RunConfig
from easydel_like.data import counts as reasons
from easydel_like.data.answers import layout
from easydel_like.data.counts import Counts
from easydel_like.data.draft import Notes
from easydel_like.data.examples import Example
from easydel_like.data.fitting import REMEDIES
from easydel_like.data.matching import common_prefix_length


class Answered(NamedTuple):
    """A prompt and one answer, as one sequence of tokens."""

    ids: list[int]
    prompt_length: int
    may_score: list[bool]  # false in a user's turn or a tool's result

    def without_start(self, count: int) -> "Answered":
        return Answered(
            self.ids[count:], max(self.prompt_length - count, 0), self.may_score[count:]
        )

    def example(self, length: int) -> Example:
        """Returns the first `length` tokens, with the answer's supervised."""
        ids = np.array(self.ids[:length], np.int64)
        is_answer = np.arange(len(ids)) >= max(self.prompt_length, 1)
        return Example(ids, is_answer & np.array(self.may_score[:length], bool))


class Fitted(NamedTuple):
    """An example that is ready to be stored."""

    sequences: list[Example]
    prompt_length: int  # of the start that all its sequences have, and that none is scored on
    numbers: dict[str, float]
    overflow: list[int]  # the end of a truncated answer, which may fit after a shorter prompt


class AnswerFitter:
    """Drops or truncates what does not fit, and records that in `counts` and `notes`."""

    def __init__(self, config: RunConfig, pad_id: int | None, counts: Counts, notes: Notes) -> None:
        self._config = config
        self._limit = config.sequence_len
        self._pad_id = pad_id
        self._counts = counts
        self._notes = notes

    def fit(
        self, prompt: list[int], sequences: list[Answered], numbers: dict[str, float], where: str
    ) -> list[Fitted]:
        """Returns the examples of a row, given its prompt alone and with each answer."""
        method = self._config.method
        if len(sequences) == 2 and sequences[0].ids == sequences[1].ids:
            return self._drop(reasons.SAME_ANSWERS, where)
        # Tokens may merge across the prompt's end, and differently for each answer.
        answers = [x._replace(prompt_length=common_prefix_length(prompt, x.ids)) for x in sequences]
        if method == "dpo":
            common = min(answer.prompt_length for answer in answers)
            answers = [answer._replace(prompt_length=common) for answer in answers]
        if method == "kto" and len(answers) == 2:
            self._counts.added += 1
            chosen, rejected = answers
            return [
                *self._fit([chosen], {layout.LABEL: 1.0}, where),
                *self._fit([rejected], {layout.LABEL: 0.0}, where),
            ]
        return self._fit(answers, numbers, where)

    def _fit(self, answers: list[Answered], numbers: dict[str, float], where: str) -> list[Fitted]:
        config = self._config
        strategy = config.excess_length_strategy
        whole_length = _longest(answers)
        if whole_length > self._limit and config.max_prompt_len and config.rl:
            prompt_length = min(answer.prompt_length for answer in answers)
            excess = max(prompt_length - config.max_prompt_len, 0)
            answers = [answer.without_start(excess) for answer in answers]
        if _longest(answers) > self._limit:
            size = f"{whole_length:,} tokens"
            if strategy == "drop":
                return self._drop(reasons.TOO_LONG, where, f", with {size} against {self._limit:,}")
            if strategy == "raise":
                raise UserError(
                    f"{where} has {size}, and sequence_len is {self._limit:,}. Raise it, or set "
                    "excess_length_strategy to drop or truncate."
                )
            if strategy == "truncate_start":
                answers = [x.without_start(max(len(x.ids) - self._limit, 0)) for x in answers]

        is_cut = whole_length > self._limit
        if config.method == "reward":
            answers = [self._from_scored_token(answer) for answer in answers]
        sequences = [answer.example(self._limit) for answer in answers]
        if not all(sequence.supervised.any() for sequence in sequences):
            return self._drop(reasons.LONG_PROMPT if is_cut else reasons.UNSUPERVISED, where)
        is_same = len(sequences) == 2 and np.array_equal(
            sequences[0].input_ids, sequences[1].input_ids
        )
        if is_same and config.data_version > 1:
            return self._drop(reasons.SAME_ANSWERS, where, ", once it is cut to sequence_len")
        if is_cut:
            self._counts.truncated += 1
            self._notes.setdefault("truncated", f"The first is {where}.")
        return [self._for_method(answers, sequences, numbers)]

    def _from_scored_token(self, answer: Answered) -> Answered:
        """Makes the answer start at the last token that is not the pad token.

        That is where transformers reads a reward model's score.
        """
        ids = answer.ids[: self._limit]
        positions = [position for position, token in enumerate(ids) if token != self._pad_id]
        return Answered(ids, positions[-1] if positions else 0, [True] * len(ids))

    def _for_method(
        self, answers: list[Answered], sequences: list[Example], numbers: dict[str, float]
    ) -> Fitted:
        method = self._config.method
        chosen = answers[0]
        rejected = answers[-1]
        if method == "orpo":  # its cross-entropy covers the prompt too
            sequences[0].supervised[1 : chosen.prompt_length] = True
            numbers = numbers | {layout.PROMPT_LENGTH: chosen.prompt_length}
        if method == "reward":
            for answer, sequence in zip(answers, sequences, strict=True):
                sequence.supervised[answer.prompt_length + 1 :] = False
            numbers = numbers | {
                layout.CHOSEN_POSITION: chosen.prompt_length,
                layout.REJECTED_POSITION: rejected.prompt_length,
            }
        common = common_prefix_length(chosen.ids, rejected.ids)
        prompt_length = min(common, chosen.prompt_length, rejected.prompt_length)
        overflow = chosen.ids[self._limit : prompt_length + self._limit] if method == "kto" else []
        return Fitted(sequences, prompt_length, numbers, overflow)

    def _drop(self, reason: str, where: str, detail: str = "") -> list[Fitted]:
        self._counts.drop(reason)
        self._notes.setdefault(reason, f"The first is {where}{detail}. {REMEDIES[reason]}")
        return []


def _longest(answers: list[Answered]) -> int:
    return max(len(answer.ids) for answer in answers)
