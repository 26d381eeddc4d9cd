"""Line charts of metrics by step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from easydel_like.reporting.metric_names import (
    EVALUATION,
    HIGH,
    LOW,
    TRAINER_METRICS,
    describes_score,
)
from easydel_like.reporting.runs import RunSummary, Series
from easydel_like.reporting.svg import axes_by_step, inline_svg
from easydel_like.reporting.tables import short_number

COLOURS = ("#2f6fde", "#e8710a", "#17a06b", "#c93fa6", "#8a63e6", "#b59410", "#12a3bd", "#d93a4a")
WIDE = (1000, 300)
NARROW = (480, 200)
MOST_POINTS = 300
MOST_EVALUATION_DOTS = 40
MOST_TRAINING_DOTS = 3
LOG_SCALE_ABOVE = 100  # the ratio of the largest value to the smallest
LARGEST = 1e50  # of a value that is drawn; an axis near the end of float64 would overflow


class Chart(NamedTuple):
    """One metric of all runs, drawn."""

    title: str
    note: str
    is_wide: bool
    svg: str


class _Curve(NamedTuple):
    """One metric of one run."""

    metric: str
    run_name: str
    colour: str
    series: Series
    interval: tuple[Series, Series] | None  # of a task's score

    @property
    def is_evaluation(self) -> bool:
        return self.metric.startswith(EVALUATION)


def colour_of(index: int) -> str:
    """Returns the colour of the run at this place in a report."""
    return COLOURS[index % len(COLOURS)]


def charts_of(runs: Sequence[RunSummary]) -> list[Chart]:
    """Returns the trainer's charts, and then one for each metric of the objective and each task.

    A metric shares its chart with its `eval_` partner. One with no finite value has no chart.
    """
    reward = _chart(runs, "Reward", "reward", is_wide=True)  # where there is one, it matters most
    charts = [
        reward,
        _chart(runs, "Loss", "loss", is_wide=not reward),
        _chart(runs, "Learning rate", "learning_rate", from_zero=True),
        _chart(runs, "Throughput, tokens a second", "tokens_per_second", from_zero=True),
        _chart(runs, "Gradient norm", "grad_norm"),
    ]
    logged = [name for run in runs for name in run.metrics if not describes_score(name)]
    for metric in dict.fromkeys(name.removeprefix(EVALUATION) for name in logged):
        if metric not in ("loss", "reward") and metric not in TRAINER_METRICS:
            title = metric if metric in logged else EVALUATION + metric
            charts.append(_chart(runs, title, metric))
    return [chart for chart in charts if chart]


def main_charts(runs: Sequence[RunSummary], metric: str) -> list[Chart]:
    """Returns the charts that tell a sweep's trials apart: that of its metric, and the loss's."""
    own = metric.removeprefix(EVALUATION)
    charts = [_chart(runs, name, name, is_wide=True) for name in dict.fromkeys((own, "loss"))]
    return [chart for chart in charts if chart]


def _chart(
    runs: Sequence[RunSummary],
    title: str,
    metric: str,
    *,
    is_wide: bool = False,
    from_zero: bool = False,
) -> Chart | None:
    curves = [
        _Curve(name, run.name, colour_of(index), run.metrics[name], _interval(run, name))
        for name in (metric, EVALUATION + metric)
        for index, run in enumerate(runs)
        if name in run.metrics and run.metrics[name].finite.size
    ]
    if not curves:
        return None
    notes = ["dashed: evaluation"] if any(curve.is_evaluation for curve in curves) else []
    if any(curve.interval for curve in curves):
        notes.append("bars: 95% interval")
    values = np.concatenate([curve.series.finite for curve in curves]).clip(-LARGEST, LARGEST)
    with axes_by_step(*(WIDE if is_wide else NARROW)) as axes:
        tooltips = {f"line_{n}": _plot(axes, curve, f"line_{n}") for n, curve in enumerate(curves)}
        if not from_zero and 0 < values.min() < values.max() / LOG_SCALE_ABOVE:
            notes.append("log scale")
            axes.set_yscale("log")
            axes.minorticks_off()
        else:
            axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        if from_zero:
            axes.set_ylim(0, 1.05 * values.max() or 1)
        axes.yaxis.set_major_formatter(lambda value, _: short_number(value))
        axes.grid(axis="y", clip_on=False)
        return Chart(title, " · ".join(notes), is_wide, inline_svg(axes, title, tooltips))


def _interval(run: RunSummary, name: str) -> tuple[Series, Series] | None:
    has_one = name + LOW in run.metrics and name + HIGH in run.metrics
    return (run.metrics[name + LOW], run.metrics[name + HIGH]) if has_one else None


def _plot(axes: Axes, curve: _Curve, gid: str) -> list[str]:
    """Draws a curve, and returns the tooltips of its line and its dots.

    A long one is the means of its stretches, over a band that keeps spikes.
    """
    stretches = curve.series.buckets(MOST_POINTS)
    steps = np.array([stretch.steps.mean() for stretch in stretches])
    least, mean, greatest = np.array([_spread(stretch.finite) for stretch in stretches]).T
    if len(curve.series.steps) > MOST_POINTS:
        band = axes.fill_between(steps, least, greatest, color=curve.colour, alpha=0.15)
        band.set(gid="band", linewidth=0, clip_on=False)

    if curve.interval:
        low, high = curve.interval
        axes.vlines(low.steps, low.values, high.values, curve.colour, alpha=0.35, clip_on=False)

    has_dot = np.isfinite(mean)
    if len(steps) > (MOST_EVALUATION_DOTS if curve.is_evaluation else MOST_TRAINING_DOTS):
        padded = np.pad(has_dot, 1)
        has_dot &= ~padded[:-2] & ~padded[2:]  # no line would show a point between two gaps
    axes.plot(
        steps,
        mean,
        color=curve.colour,
        linewidth=1.8,
        linestyle=(0, (2.2, 2.8)) if curve.is_evaluation else "solid",
        marker="o",
        markevery=has_dot,
        clip_on=False,
        gid=gid,
    )
    label = f"{curve.run_name}: {curve.metric}"
    dots = zip(steps[has_dot], mean[has_dot], strict=True)
    return [label, *(f"{label} {short_number(value)} at step {step:,.0f}" for step, value in dots)]


def _spread(values: np.ndarray) -> tuple[float, float, float]:
    """Returns the least, the mean and the greatest. With no values they are NaN, which is a gap."""
    if not values.size:
        return np.nan, np.nan, np.nan
    values = values.clip(-LARGEST, LARGEST)
    return values.min(), values.mean(), values.max()
