"""Several results' scores on the same rows, and how far each lies from the first."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from easydel_like.console import as_table
from easydel_like.evaluation.intervals import Interval
from easydel_like.evaluation.outcome import Evaluation
from easydel_like.reporting.callback import Record

HEADLINES = ("eval_loss", "eval_accuracy", "eval_rewards/accuracies", "eval_reward")
OTHER_ROWS = (
    "{} reads the held-out rows as other tokens than {} does, so their figures there do not "
    "compare. Tasks compare any two models."
)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `evaluate` finds for several results. It prints as a table.

    Each figure is a tuple of a `value`, and the `low` and `high` ends of its 95% interval.

    Attributes:
      metrics: Each result's metrics, by its name.
      scores: The main ones with their intervals, by the metric and then by the result.
      differences: Likewise, each result's score less the first's, paired row by row.
      counts: The rows of each task, and the batches of each held-out metric.
      notes: What cannot be compared.

    Example:
      >>> comparison = easydel_like.evaluate(["base", "model-out"], test_datasets="test.jsonl")
      >>> comparison.differences["eval_loss"]["model-out"].high
    """

    metrics: dict[str, Record]
    scores: dict[str, dict[str, Interval]]
    differences: dict[str, dict[str, Interval]]
    counts: dict[str, int]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Gives the comparison as `easydel-like evaluate --json` prints it.

        Returns:
          Every attribute by name, with each interval as a dict.

        Example:
          >>> json.dumps(comparison.to_dict())
        """
        intervals = {
            kind: {
                metric: {name: interval._asdict() for name, interval in by_result.items()}
                for metric, by_result in getattr(self, kind).items()
            }
            for kind in ("scores", "differences")
        }
        return vars(self) | intervals

    def __str__(self) -> str:
        first = next(iter(self.metrics))
        rows = [
            ["Metric", "n", "Result", "Score", "95% interval", "Difference", "95% interval", ""]
        ]
        for metric, by_result in self.scores.items():
            title = [metric, f"{self.counts[metric]:,}"]
            for name, score in by_result.items():
                row = [*title, name, *_cells(score, "")]
                if difference := self.differences[metric].get(name):
                    row += [*_cells(difference, "+"), _verdict(difference)]
                rows.append(row)
                title = ["", ""]
        legend = f"Differences are from {first}, on the same rows."
        return "\n".join([as_table(rows), legend, *(f"Note: {note}" for note in self.notes)])


def comparison_of(evaluations: Mapping[str, Evaluation]) -> Comparison:
    (first_name, first), *others = evaluations.items()
    metrics = [name for name in first.estimates if name in HEADLINES or name in first.answers]
    scores = {
        metric: {
            name: each.estimates[metric].interval
            for name, each in evaluations.items()
            if metric in each.estimates
        }
        for metric in metrics
    }
    differences = {
        metric: {
            name: each.estimates[metric].minus(first.estimates[metric])
            for name, each in others
            if name in scores[metric]
            and (metric in first.answers or _pairs_up(each, first, metric))
        }
        for metric in metrics
    }
    return Comparison(
        {name: each.record for name, each in evaluations.items()},
        scores,
        differences,
        {metric: first.estimates[metric].count for metric in metrics},
        [OTHER_ROWS.format(name, first_name) for name, each in others if each.rows != first.rows],
    )


def _pairs_up(one: Evaluation, other: Evaluation, metric: str) -> bool:
    """Whether two results were measured on the same held-out batches."""
    sizes = {len(each.estimates[metric].influences) for each in (one, other)}
    return one.rows == other.rows and len(sizes) == 1


def _cells(interval: Interval, sign: str) -> list[str]:
    value, low, high = interval
    ends = "too few rows" if low is None else f"{low:{sign}.4f} to {high:{sign}.4f}"
    return [f"{value:{sign}.4f}", ends]


def _verdict(difference: Interval) -> str:
    if difference.low is None or difference.high is None:
        return ""
    if difference.low > 0:
        return "higher"
    return "lower" if difference.high < 0 else "within noise"
