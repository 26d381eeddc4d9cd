"""Groups made to fit the length of a row."""

import dataclasses

import numpy as np

from easydel_core.errors import UserError
from easydel_like.data import counts as reasons
from easydel_like.data.counts import Counts
from easydel_like.data.entry import Entry
from easydel_like.data.example import ExampleGroup
from easydel_like.data.tokenizer import Tokenizer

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
    reasons.NO_ROOM: "Raise sequence_len.",
}
LENGTH_REMEDY = "Raise it, or set excess_length_strategy to drop or truncate."


@dataclasses.dataclass
class Fitter:
    """Cuts or drops the groups of one row, as the run's keys say, and counts that."""

    entry: Entry
    counts: Counts
    where: str
    may_split: bool = False  # whether the row is a text that may be cut into several examples
    groups_seen: int = 0

    @property
    def tokenizer(self) -> Tokenizer:
        return self.entry.vocabulary.tokenizer

    def cut(self, group: ExampleGroup) -> list[ExampleGroup]:
        """Returns what is kept of a group: nothing, the group, or the pieces of a long text."""
        self.groups_seen += 1
        if group.row is not None:
            return self._prompt_with_room(group)
        if group.examples[0].prompt_length is not None:
            return self._answers(group)
        limit = self.entry.config.sequence_len
        if group.length <= limit:
            return [group]
        if self.may_split and any(len(example.input_ids) > limit for example in group.examples):
            return self._split(group)
        return self._shortened(group)

    def drop(self, reason: str, detail: str = "", remedy: str = "") -> list[ExampleGroup]:
        """Counts the group as dropped, and returns no groups. `reason` follows that count."""
        self.counts.drop(reason)
        remedy = remedy or REMEDIES.get(reason, "")
        self.entry.findings.note(reason, f"The first is {self.where}{detail}. {remedy}")
        return []

    def _prompt_with_room(self, group: ExampleGroup) -> list[ExampleGroup]:
        """A prompt for the model to answer is never cut."""
        config = self.entry.config
        if group.length <= config.sequence_len - config.max_completion_length:
            return [group]
        if config.excess_length_strategy == "raise":
            raise UserError(
                f"{self.where}: it has {group.length:,} tokens, {reasons.NO_ROOM}. Raise "
                "sequence_len."
            )
        return self.drop(reasons.NO_ROOM, f", with {group.length:,} tokens")

    def _answers(self, group: ExampleGroup) -> list[ExampleGroup]:
        """Cuts each answer alone, after `max_prompt_len` has cut the start of the prompt."""
        config = self.entry.config
        limit = config.sequence_len
        answers = group.examples
        longest = max(len(answer.input_ids) for answer in answers)
        is_cut = longest > limit
        if is_cut and config.max_prompt_len and config.rl:
            excess = max(min(len(answer.prompt) for answer in answers) - config.max_prompt_len, 0)
            answers = [answer.cut(excess) for answer in answers]
        if any(len(answer.input_ids) > limit for answer in answers):
            if self._drops(f"{longest:,} tokens"):
                return []
            if config.excess_length_strategy == "truncate_start":
                answers = [x.cut(max(len(x.input_ids) - limit, 0)) for x in answers]
            answers = [answer.cut(0, limit) for answer in answers]
        if not all(answer.supervised.any() for answer in answers):
            return self.drop(reasons.LONG_PROMPT if is_cut else reasons.UNSUPERVISED)
        group = group._replace(examples=answers)
        if not is_cut:
            return [group]
        if has_one_answer_twice(group) and config.data_version > 1:
            return self.drop(reasons.SAME_ANSWERS, ", once it is cut to sequence_len")
        return self._truncated(group)

    def _split(self, group: ExampleGroup) -> list[ExampleGroup]:
        """Cuts a long text into pieces that each fill a row."""
        if len(group.examples) > 1:
            raise UserError(
                f"{self.where}: a text of its group is longer than sequence_len, and a group "
                "cannot be split. Raise sequence_len, or set split_long_text: false."
            )
        [text] = group.examples
        limit = self.entry.config.sequence_len
        pieces = (text.cut(start, start + limit) for start in range(0, group.length, limit))
        kept = [group._replace(examples=[piece]) for piece in pieces if piece.supervised.any()]
        if not kept:
            return self.drop(reasons.CUT_OFF)
        self.counts.split += 1
        return kept

    def _shortened(self, group: ExampleGroup) -> list[ExampleGroup]:
        """Applies `excess_length_strategy` to examples that must fit a row together."""
        config = self.entry.config
        examples = group.examples
        has_several = len(examples) > 1
        size = f"{group.length:,} tokens"
        if has_several:
            size += f" in its {len(examples)} sequences"
        if self._drops(size):
            return []
        if config.excess_length_strategy == "truncate":
            lengths = [len(example.input_ids) for example in examples]
            longest = _longest_that_fits(lengths, config.sequence_len)
            kept = [example.cut(0, longest) for example in examples]
        elif has_several:
            why = "truncate_start would leave the sequences with different prompts."
            raise UserError(f"{self._too_long(size)} {why}")
        else:
            kept = [examples[0].cut(group.length - config.sequence_len)]
        if not all(example.supervised.any() for example in kept):
            return self.drop(reasons.CUT_OFF, remedy="Raise sequence_len." if has_several else "")
        return self._truncated(group._replace(examples=kept))

    def _drops(self, size: str) -> bool:
        """Drops or refuses a group of this size, unless the run truncates."""
        config = self.entry.config
        if config.excess_length_strategy == "raise":
            raise UserError(self._too_long(size))
        if config.excess_length_strategy == "drop":
            self.drop(reasons.TOO_LONG, f", with {size} against {config.sequence_len:,}")
        return config.excess_length_strategy == "drop"

    def _too_long(self, size: str) -> str:
        limit = self.entry.config.sequence_len
        return f"{self.where} has {size}, and sequence_len is {limit:,}. {LENGTH_REMEDY}"

    def _truncated(self, group: ExampleGroup) -> list[ExampleGroup]:
        self.counts.truncated += 1
        self.entry.findings.note("truncated", f"The first is {self.where}.")
        return [group]


def has_one_answer_twice(group: ExampleGroup) -> bool:
    """Whether a group has several examples, and all are the same."""
    first, *others = group.examples
    return bool(others) and all(np.array_equal(first.input_ids, x.input_ids) for x in others)


def _longest_that_fits(lengths: list[int], limit: int) -> int:
    """Returns the greatest length to which the longer sequences can be cut so that all fit."""
    room = limit
    uncut = sorted(lengths)
    while len(uncut) > 1 and uncut[0] * len(uncut) <= room:
        room -= uncut.pop(0)
    return room // len(uncut)
