"""Chooses the metric that ranks a sweep's trials, and reads each one's score."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from easydel_core.errors import UserError, did_you_mean
from easydel_like.config.objectives import ObjectiveKeys
from easydel_like.config.schema import LossKeys
from easydel_like.evaluation.best import followed_metric, greater_is_better
from easydel_like.reporting.callback import Record
from easydel_like.reporting.metric_names import EVALUATION
from easydel_like.training.run_state import RunState
from easydel_like.training.setup import Setup

# They change what the loss is, and so its size.
LOSS_KEYS = {*LossKeys.model_fields, *ObjectiveKeys.model_fields} - {
    *("neftune_noise_alpha", "disable_dropout", "precompute_ref_log_probs")
}
LAST_SHARE = 0.1  # of the updates, over which a training metric is averaged


class Ranking(NamedTuple):
    metric: str
    greater_is_better: bool
    caveats: list[str]


def ranking_of(setups: Sequence[Setup]) -> Ranking:
    """Follows `metric_for_best_model`, or else the first task, or else a training metric."""
    first = setups[0]
    config = first.job.config
    metric = followed_metric(config)
    evaluates = first.evaluator.has_data and config.eval_strategy != "no"
    if evaluates and first.evaluator.measures(metric):
        return Ranking(metric, greater_is_better(config), _caveats(setups, metric))
    if config.metric_for_best_model != "eval_loss":
        hint = did_you_mean(metric, first.evaluator.metric_names) if evaluates else ""
        raise UserError(
            f"The trials are to be ranked by {metric}, which they do not measure.{hint} Check "
            "metric_for_best_model, val_set_size and eval_strategy."
        )
    if evaluates:
        metric = first.tasks[0].metric_name
        return Ranking(metric, config.greater_is_better is not False, _caveats(setups, metric))
    metric = metric.removeprefix(EVALUATION)
    caveat = (
        f"Nothing is evaluated, so the trials are ranked by their last training {metric}, which "
        "favours learning the rows by heart. Set val_set_size or eval_tasks."
    )
    return Ranking(metric, config.has_rewards, [caveat, *_caveats(setups, metric)])


def _caveats(setups: Sequence[Setup], metric: str) -> list[str]:
    caveats = []
    if len({setup.evaluator.fingerprint(metric) for setup in setups}) > 1:
        caveats.append(
            f"The trials measure {metric} on different rows or tokens, as they do when seed "
            "chooses the held-out rows. For the same rows, set test_datasets or eval_tasks."
        )
    settings = [setup.job.config.model_dump(include=LOSS_KEYS) for setup in setups]
    differing = [
        key for key in sorted(LOSS_KEYS) if any(x[key] != settings[0][key] for x in settings)
    ]
    if metric.removeprefix(EVALUATION) == "loss" and differing:
        caveats.append(
            f"{differing[0]} changes the loss itself, so a lower one need not be a better model. "
            "Set metric_for_best_model to an accuracy or to a task's score."
        )
    return caveats


def score_of(run: RunState, metric: str) -> float | None:
    """Returns the metric of the weights that a finished run has exported."""
    step = run.progress.restored_step or run.progress.step
    lines = [line for line in run.history if metric in line and line["step"] <= step]
    if not metric.startswith(EVALUATION):
        late = [line[metric] for line in lines if line["step"] >= (1 - LAST_SHARE) * step]
        return finite(statistics.fmean(late)) if late and None not in late else None
    return finite(lines[-1][metric]) if lines else None


def finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def as_stored(metrics: Record) -> Record:
    """JSON has no NaN."""
    return {name: finite(x) if isinstance(x, float) else x for name, x in metrics.items()}
