"""The geometry of line charts. `charts.jinja` draws it."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, Self, overload

import numpy as np

from easydel_like.reporting.metric_names import EVALUATION, TRAINER_METRICS
from easydel_like.reporting.runs import RunSummary, Series

COLOURS = ("#2f6fde", "#e8710a", "#17a06b", "#c93fa6", "#8a63e6", "#b59410", "#12a3bd", "#d93a4a")
MOST_POINTS = 300
MOST_EVALUATION_DOTS = 40
MOST_TRAINING_DOTS = 3
LOG_SCALE_ABOVE = 100  # the ratio of the largest value to the smallest


class Frame(NamedTuple):
    """The picture's size, and the edges of the plot within it."""

    width: float
    height: float
    left: float
    right: float
    top: float
    bottom: float

    @classmethod
    def sized(cls, width: float, height: float, left: float = 56) -> Self:
        return cls(width, height, left=left, right=width - 20, top=10, bottom=height - 26)


WIDE = Frame.sized(1000, 300)
NARROW = Frame.sized(480, 200)


def short_number(value: float) -> str:
    """Returns a number in a few characters, such as `2.345`, `12.5k` or `3e-5`."""
    size = abs(value)
    if not math.isfinite(value):
        return "not finite"
    if 1e6 <= size < 1e9:
        return f"{value / 1e6:.4g}M"
    if 1e4 <= size < 1e6:
        return f"{value / 1e3:.4g}k"
    if 0 < size < 1e-3:
        return f"{value:.3g}".replace("e-0", "e-")
    return f"{value:.4g}"


def colour_of(index: int) -> str:
    """Returns the colour of the run at this place in a report."""
    return COLOURS[index % len(COLOURS)]


class Tick(NamedTuple):
    position: float
    label: str


@dataclasses.dataclass(frozen=True)
class Axis:
    """Maps values from `low` to `high` onto positions from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float
    is_log: bool = False

    @overload
    def __call__(self, values: float) -> float: ...
    @overload
    def __call__(self, values: np.ndarray) -> np.ndarray: ...
    def __call__(self, values: float | np.ndarray) -> float | np.ndarray:
        scale = np.log10 if self.is_log else np.asarray
        low = scale(self.low)
        high = scale(self.high)
        if high > low:
            share = (scale(values) - low) / (high - low)
        else:
            share = np.full(np.shape(values), 0.5)
        return np.round(self.start + share * (self.end - self.start), 1)

    def ticks(self, count: int, *, whole: bool = False) -> list[Tick]:
        """Returns about `count` ticks at round values. With `whole`, they are integers."""
        if self.is_log:
            powers = _round_values(math.log10(self.low), math.log10(self.high), count, whole=True)
            values = [10**power for power in powers]
        else:
            values = _round_values(self.low, self.high, count, whole=whole)
        label = "{:,.0f}".format if whole else short_number
        return [Tick(self(value), label(value)) for value in values]


def _round_values(low: float, high: float, count: int, *, whole: bool) -> list[float]:
    """Returns about `count` values in the range, which are 1, 2 or 5 times a power of ten apart."""
    if high <= low:
        return [low]
    rough_gap = (high - low) / count
    if whole:
        rough_gap = max(rough_gap, 1)
    unit = 10.0 ** math.floor(math.log10(rough_gap))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= 0.8 * rough_gap)
    first = math.ceil(low / gap)
    last = math.floor(high / gap + 1e-9)
    return [gap * index for index in range(first, last + 1)]


class Dot(NamedTuple):
    x: float
    y: float
    label: str


class Line(NamedTuple):
    """One metric of one run, as SVG paths."""

    colour: str
    is_dashed: bool
    label: str
    path: str
    band: str  # outlines the least and greatest values, where a point stands for several steps
    dots: list[Dot]


class Chart(NamedTuple):
    """All that the template needs to draw one chart."""

    title: str
    note: str
    frame: Frame
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    lines: list[Line]


class _Curve(NamedTuple):
    """One metric of one run, before it is placed on axes."""

    metric: str
    run_name: str
    colour: str
    series: Series


class _Point(NamedTuple):
    """The position of a stretch of steps, and the heights of its mean and its extremes."""

    x: float
    mean: float
    greatest: float
    least: float


def charts_of(runs: Sequence[RunSummary]) -> list[Chart]:
    """Returns the trainer's charts, and then one for each metric of the objective and each task.

    A metric shares its chart with its `eval_` partner. One with no finite value has no chart.
    """
    reward = _chart(runs, "Reward", "reward", frame=WIDE)  # where there is one, it matters most
    charts = [
        reward,
        _chart(runs, "Loss", "loss", frame=NARROW if reward else WIDE),
        _chart(runs, "Learning rate", "learning_rate", from_zero=True),
        _chart(runs, "Throughput, tokens a second", "tokens_per_second", from_zero=True),
        _chart(runs, "Gradient norm", "grad_norm"),
    ]
    logged = [name for run in runs for name in run.figures]
    for metric in dict.fromkeys(name.removeprefix(EVALUATION) for name in logged):
        if metric not in ("loss", "reward") and metric not in TRAINER_METRICS:
            title = metric if metric in logged else EVALUATION + metric
            charts.append(_chart(runs, title, metric))
    return [chart for chart in charts if chart]


def _chart(
    runs: Sequence[RunSummary],
    title: str,
    metric: str,
    *,
    frame: Frame = NARROW,
    from_zero: bool = False,
) -> Chart | None:
    curves = [
        _Curve(name, run.name, colour_of(index), run.figures[name])
        for name in (metric, EVALUATION + metric)
        for index, run in enumerate(runs)
        if name in run.figures and run.figures[name].finite.size
    ]
    if not curves:
        return None
    steps = np.concatenate([curve.series.steps for curve in curves])
    values = np.concatenate([curve.series.finite for curve in curves])
    x = Axis(steps.min(), steps.max(), frame.left, frame.right)
    y = _value_axis(values, frame, from_zero=from_zero)
    lines = [_line(curve, x, y) for curve in curves]

    notes = []
    if any(line.is_dashed for line in lines):
        notes.append("dashed: evaluation")
    if y.is_log:
        notes.append("log scale")
    x_ticks = x.ticks(int(frame.width / 100), whole=True)
    return Chart(title, " · ".join(notes), frame, x_ticks, y.ticks(5), lines)


def _value_axis(values: np.ndarray, frame: Frame, *, from_zero: bool) -> Axis:
    low = 0.0 if from_zero else float(values.min())
    high = float(values.max())
    if low > 0 and high > LOG_SCALE_ABOVE * low:
        return Axis(low, high, frame.bottom, frame.top, is_log=True)
    margin = 0.05 * (high - low)
    return Axis(low if from_zero else low - margin, high + margin, frame.bottom, frame.top)


def _line(curve: _Curve, x: Axis, y: Axis) -> Line:
    """Draws a series. A long one is the means of its stretches, over a band that keeps spikes."""
    series = curve.series
    path = ""
    band = ""
    stretches = series.buckets(MOST_POINTS)
    for has_values, unbroken in itertools.groupby(stretches, lambda each: each.finite.size > 0):
        if not has_values:
            continue
        points = [_point(stretch, x, y) for stretch in unbroken]
        means = [f"{point.x},{point.mean}" for point in points]
        path += f"M{' '.join(means)}h0"  # the stroke of no length makes a lone point show
        if len(series.steps) > MOST_POINTS:
            upper_edge = [f"{point.x},{point.greatest}" for point in points]
            lower_edge = [f"{point.x},{point.least}" for point in reversed(points)]
            band += f"M{' '.join(upper_edge + lower_edge)}z"

    label = f"{curve.run_name}: {curve.metric}"
    is_evaluation = curve.metric.startswith(EVALUATION)
    dots = []
    if len(series.steps) <= (MOST_EVALUATION_DOTS if is_evaluation else MOST_TRAINING_DOTS):
        dots = [
            Dot(x(step), y(value), f"{label} {short_number(value)} at step {step:,.0f}")
            for step, value in zip(series.steps, series.values, strict=True)
            if math.isfinite(value)
        ]
    return Line(curve.colour, is_evaluation, label, path, band, dots)


def _point(stretch: Series, x: Axis, y: Axis) -> _Point:
    values = stretch.finite
    return _Point(x(stretch.steps.mean()), y(values.mean()), y(values.max()), y(values.min()))
