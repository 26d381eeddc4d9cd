"""What became of the rows."""

from collections.abc import Iterable
from dataclasses import dataclass, field

# The reasons for dropping a row. Each follows a count, as in "3 empty".
TOO_LONG = "longer than sequence_len"
CUT_OFF = "with nothing supervised within sequence_len"
CUT_IMAGE = "that would lose an image within sequence_len"
UNSUPERVISED = "with nothing supervised"
NO_RESPONSE = "without response_template"
EMPTY = "empty"
SAME_ANSWERS = "with the same answer twice"
LONG_PROMPT = "with a prompt that fills sequence_len"
NO_ROOM = "with no room for max_completion_length"
TOO_SHORT = "shorter than min_sample_len"
DUPLICATE = "the same as an earlier one"
IN_TEST_DATA = "also in test_datasets"
HELD_OUT = "held out"
UNREADABLE = "that could not be read"


@dataclass
class Counts:
    """How many rows were read, kept and dropped.

    `kept`, `tokens` and `supervised_tokens` are of the training examples, without those `held_out`.
    """

    read: int = 0
    kept: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    truncated: int = 0
    split: int = 0
    held_out: int = 0
    tokens: int = 0
    supervised_tokens: int = 0
    added: int = 0  # further examples of a row: answers that a whole chat cuts, or a split pair
    repeated: int = 0  # further copies of examples, with which entries fill their weights

    @classmethod
    def total(cls, several: Iterable["Counts"]) -> "Counts":
        """Returns the sum of several entries' counts."""
        result = cls()
        for counts in several:
            for name, value in vars(counts).items():
                if name != "dropped":
                    setattr(result, name, getattr(result, name) + value)
            for reason, rows in counts.dropped.items():
                result.drop(reason, rows)
        return result

    def drop(self, reason: str, rows: int = 1) -> None:
        if rows:
            self.dropped[reason] = self.dropped.get(reason, 0) + rows

    def reasons(self) -> str:
        """Returns the counts of dropped rows, with their reasons, as a phrase."""
        return ", ".join(f"{rows:,} {reason}" for reason, rows in self.dropped.items())

    def summary(self) -> str:
        """Returns all counts as one line."""
        events = [f"{self.read:,} rows read", f"{self.kept:,} examples kept"]
        others = {
            "added for further answers": self.added,
            "repeated to fill a weight": self.repeated,
            "held out": self.held_out,
            "truncated": self.truncated,
            "split": self.split,
        }
        events += [f"{rows:,} {event}" for event, rows in others.items() if rows]
        if self.dropped:
            events.append(f"{sum(self.dropped.values()):,} dropped ({self.reasons()})")
        share = self.supervised_tokens / max(self.tokens, 1)
        return f"{', '.join(events)}; {self.tokens:,} tokens, {share:.1%} supervised"
