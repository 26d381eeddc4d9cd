"""The geometry of line charts. `charts.jinja` draws it."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from easydel_like.reporting.runs import RunSummary, Series

COLOURS = ("#2f6fde", "#e8710a", "#17a06b", "#c93fa6", "#8a63e6", "#b59410", "#12a3bd", "#d93a4a")
MOST_POINTS = 300
MOST_DOTS = 40
LOG_SCALE_ABOVE = 100  # the ratio of the largest value to the smallest
TASK_ENDINGS = ("_acc", "_len_norm")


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
        return cls(width, height, left, width - 20, 10, height - 26)


WIDE, NARROW = Frame.sized(1000, 300), Frame.sized(480, 200)


def short_number(value: float) -> str:
    if not math.isfinite(value):
        return "not finite"
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if 1e4 <= abs(value) < 1e9 and abs(value) >= size:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}" if value == 0 or abs(value) >= 1e-3 else f"{value:.3g}".replace("e-0", "e-")


def colour_of(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


@dataclasses.dataclass(frozen=True)
class Axis:
    """Maps values from `low` to `high` onto positions from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float
    is_log: bool = False

    def __call__(self, values: Any) -> Any:
        low, high, values = (np.log10(x) if self.is_log else x for x in (self.low, self.high, values))
        share = (values - low) / (high - low) if high > low else values * 0 + 0.5
        return np.round(self.start + share * (self.end - self.start), 1)

    def ticks(self, count: int, *, whole: bool = False) -> list[tuple[float, str]]:
        """The positions and labels of about `count` round values."""
        if self.is_log:
            values = [10**power for power in _round_values(math.log10(self.low), math.log10(self.high), count, True)]
        else:
            values = _round_values(self.low, self.high, count, whole)
        return [(self(value), f"{value:,.0f}" if whole else short_number(value)) for value in values]


def _round_values(low: float, high: float, count: int, whole: bool) -> list[float]:
    if high <= low:
        return [low]
    rough = max((high - low) / count, float(whole))
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= 0.8 * rough)
    return [gap * index for index in range(math.ceil(low / gap), math.floor(high / gap + 1e-9) + 1)]


class Line(NamedTuple):
    colour: str
    is_dashed: bool
    label: str
    path: str
    band: str
    """The outline of the least and greatest values, where a point stands for several steps."""
    dots: list[tuple[float, float, str]]


class Chart(NamedTuple):
    title: str
    note: str
    frame: Frame
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[Line]


def charts_of(runs: Sequence[RunSummary]) -> list[Chart]:
    """Those for which some run has a finite figure."""
    tasks = dict.fromkeys(key for run in runs for key in run.figures if key.endswith(TASK_ENDINGS))
    charts = [
        _chart(runs, "Loss", ["loss", "eval_loss"], frame=WIDE),
        _chart(runs, "Learning rate", ["learning_rate"], from_zero=True),
        _chart(runs, "Throughput, tokens a second", ["tokens_per_second"], from_zero=True),
        _chart(runs, "Gradient norm", ["grad_norm"]),
        _chart(runs, "Token accuracy", ["accuracy", "eval_accuracy"]),
        *(_chart(runs, key, [key]) for key in tasks),
    ]
    return [chart for chart in charts if chart]


def _chart(
    runs: Sequence[RunSummary], title: str, keys: list[str], *, frame: Frame = NARROW, from_zero: bool = False
) -> Chart | None:
    drawn = [
        (index, key, run.figures[key])
        for key in keys
        for index, run in enumerate(runs)
        if key in run.figures and run.figures[key].finite.size
    ]
    if not drawn:
        return None
    steps = np.concatenate([series.steps for _, _, series in drawn])
    values = np.concatenate([series.finite for _, _, series in drawn])
    low, high = 0.0 if from_zero else float(values.min()), float(values.max())
    is_log = low > 0 and high > LOG_SCALE_ABOVE * low
    margin = 0 if is_log else 0.05 * (high - low)
    x = Axis(steps.min(), steps.max(), frame.left, frame.right)
    y = Axis(low if from_zero else low - margin, high + margin, frame.bottom, frame.top, is_log)
    lines = [_line(series, x, y, colour_of(index), key, runs[index].name) for index, key, series in drawn]
    notes = {"dashed: evaluation": any(line.is_dashed for line in lines), "log scale": is_log}
    note = " · ".join(text for text, applies in notes.items() if applies)
    return Chart(title, note, frame, x.ticks(int(frame.width / 100), whole=True), y.ticks(5), lines)


def _line(series: Series, x: Axis, y: Axis, colour: str, key: str, run: str) -> Line:
    """A long series is drawn as the means of its stretches, over a band that keeps the spikes."""
    path, band, is_evaluation = "", "", key.startswith("eval_")
    for has_values, group in itertools.groupby(series.buckets(MOST_POINTS), lambda bucket: bucket.finite.size > 0):
        if not has_values:
            continue
        points = [(x(b.steps.mean()), y(b.finite.mean()), y(b.finite.max()), y(b.finite.min())) for b in group]
        path += "M" + " ".join(f"{at},{mean}" for at, mean, _, _ in points) + "h0"  # so that a lone point shows
        if len(series.steps) > MOST_POINTS:
            outline = [(at, top) for at, _, top, _ in points] + [(at, foot) for at, _, _, foot in reversed(points)]
            band += "M" + " ".join(f"{at},{height}" for at, height in outline) + "z"
    label = f"{run}: {key}"
    has_dots = len(series.steps) <= (MOST_DOTS if is_evaluation else 3)
    dots = [
        (x(step), y(value), f"{label} {short_number(value)} at step {step:,.0f}")
        for step, value in (zip(*series, strict=True) if has_dots else ())
        if math.isfinite(value)
    ]
    return Line(colour, is_evaluation, label, path, band, dots)
