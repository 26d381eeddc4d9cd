"""What a metric's name says about it. An objective may give its metrics any other names."""

from collections.abc import Mapping
from typing import Any

EVALUATION = "eval_"
TENSOR_NORM = "grad_norm/"
PER_TENSOR_PREFIXES = (TENSOR_NORM, "optim/", "sparsity/")
# A task's score is logged with these beside it, under its name and this ending.
COUNT, LOW, HIGH = "/n", "/ci_low", "/ci_high"
# What a line of metrics holds beside the objective's own.
TRAINER_METRICS = frozenset(
    {
        "step",
        "epoch",
        "tokens",
        "supervised_tokens",
        "grad_norm",
        "learning_rate",
        "skipped_steps",
        "step_time",
        "tokens_per_second",
        "flops",
        "flops_per_second",
        "mfu",
    }
)


def without_per_tensor(record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a line of metrics without those of single tensors, of which there are thousands."""
    return {name: value for name, value in record.items() if not is_per_tensor(name)}


def is_per_tensor(name: str) -> bool:
    """Whether a metric is in one of the groups that have a value for each tensor.

    A slash alone does not say so: `rewards/margins` is an objective's own metric.
    """
    return name.startswith(PER_TENSOR_PREFIXES)


def is_evaluation_result(name: str) -> bool:
    """Whether a metric is an objective's or a task's, on held-out data, and not a count."""
    is_count = name.removeprefix(EVALUATION) in TRAINER_METRICS
    return name.startswith(EVALUATION) and not is_count and not describes_score(name)


def describes_score(name: str) -> bool:
    """Whether a metric is the count of a task's score, or an end of its interval."""
    return name.startswith(EVALUATION) and name.endswith((COUNT, LOW, HIGH))


def with_interval(record: Mapping[str, Any], name: str, form: str = ".4f") -> str:
    """Returns a metric's value as text, with its interval and its count if it has them."""
    text = format(record[name], form)
    if record.get(name + LOW) is None:
        return text
    low, high = record[name + LOW], record[name + HIGH]
    return f"{text} (95%: {low:.3g} to {high:.3g}, n={record[name + COUNT]:,.0f})"
