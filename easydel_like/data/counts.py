"""What became of the rows."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

TOO_LONG = "longer than sequence_len"
CUT_OFF = "with nothing supervised within sequence_len"
UNSUPERVISED = "with nothing supervised"
NO_RESPONSE = "without response_template"
EMPTY = "empty"


@dataclass
class Counts:
    """`kept`, `tokens` and `supervised_tokens` are of the training examples, so they leave out those `held_out`."""

    read: int = 0
    kept: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    truncated: int = 0
    split: int = 0
    held_out: int = 0
    tokens: int = 0
    supervised_tokens: int = 0
    added: int = 0  # further examples, for answers whose reasoning a whole chat lacks

    @classmethod
    def total(cls, several: Iterable["Counts"]) -> "Counts":
        result = cls()
        for counts in several:
            for name, value in vars(counts).items():
                before = getattr(result, name)
                setattr(result, name, dict(Counter(before) + Counter(value)) if name == "dropped" else before + value)
        return result

    def drop(self, reason: str, rows: int = 1) -> None:
        if rows:
            self.dropped[reason] = self.dropped.get(reason, 0) + rows

    def reasons(self) -> str:
        return ", ".join(f"{rows:,} {reason}" for reason, rows in self.dropped.items())

    def summary(self) -> str:
        events = [f"{self.read:,} rows read", f"{self.kept:,} examples kept"]
        others = {
            "added for earlier answers": self.added,
            "held out": self.held_out,
            "truncated": self.truncated,
            "split": self.split,
        }
        events += [f"{rows:,} {event}" for event, rows in others.items() if rows]
        if self.dropped:
            events.append(f"{sum(self.dropped.values()):,} dropped ({self.reasons()})")
        share = self.supervised_tokens / max(self.tokens, 1)
        return f"{', '.join(events)}; {self.tokens:,} tokens, {share:.1%} supervised"
