"""What an evaluation finds: the metrics, how sure they are, and the tasks' answers."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from easydel_like.evaluation.intervals import Estimate
from easydel_like.reporting.callback import Record
from easydel_like.reporting.metric_names import COUNT, HIGH, LOW


class ScoredAnswer(NamedTuple):
    prompt: str
    answer: str
    expected: str | None  # None if a function scores it
    score: float  # NaN if the function gave None


class Evaluation(NamedTuple):
    record: Record
    estimates: dict[str, Estimate]  # of the metrics that are means
    answers: dict[str, list[ScoredAnswer]]  # by the task's metric
    rows: str | None = None  # a hash of the held-out examples

    @classmethod
    def of_task(cls, name: str, answers: list[ScoredAnswer]) -> "Evaluation":
        """Returns a task's mean score, with its count and its interval."""
        estimate = Estimate.of_scores([answer.score for answer in answers])
        value, low, high = estimate.interval
        record: Record = {name: value, name + COUNT: estimate.count}
        if low is not None:
            record |= {name + LOW: low, name + HIGH: high}
        return cls(record, {name: estimate}, {name: answers})

    @classmethod
    def joined(cls, parts: Iterable["Evaluation"], rows: str | None) -> "Evaluation":
        whole = cls({}, {}, {}, rows)
        for part in parts:
            whole.record.update(part.record)
            whole.estimates.update(part.estimates)
            whole.answers.update(part.answers)
        return whole

    def answers_as_jsonl(self, common: Mapping[str, Any]) -> bytes:
        """Returns a line for each answer, which starts with the `common` fields."""
        lines = []
        for task, answers in self.answers.items():
            for number, answer in enumerate(answers, start=1):
                score = answer.score if math.isfinite(answer.score) else None
                line = {**common, "task": task, "row": number, **answer._asdict(), "score": score}
                lines.append(json.dumps(line) + "\n")
        return "".join(lines).encode()
