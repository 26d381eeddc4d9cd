"""The geometry of the layer-by-step map of gradient norms. `charts.jinja` draws it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from easydel_like.reporting.charts import WIDE, Axis, Frame, short_number
from easydel_like.reporting.runs import RunSummary

MOST_COLUMNS = 150
MOST_LABELS = 16
SHADES = 32
RAMP = np.array([(26, 26, 78), (40, 84, 150), (32, 148, 150), (130, 200, 110), (250, 235, 120)])
PALETTE = [
    "#" + "".join(f"{round(np.interp(at, range(len(RAMP)), channel)):02x}" for channel in RAMP.T)
    for at in np.linspace(0, len(RAMP) - 1, SHADES)
]
NOT_FINITE = "#ff2d55"


class HeatMap(NamedTuple):
    run: str
    frame: Frame
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    cells: dict[str, str]
    """For each colour, one path with all its cells."""
    least: str
    greatest: str


def heat_maps_of(runs: Sequence[RunSummary]) -> list[HeatMap]:
    """They share one logarithmic scale, so that colours compare across runs."""
    grids = [(run, *_grid(run)) for run in runs if run.layer_norms]
    norms = np.concatenate([np.zeros(0), *(grid[grid > 0] for _, _, grid in grids)])
    # The ends are percentiles, so that one explosion does not wash out the rest.
    least, greatest = np.percentile(norms, [0.5, 99.5]) if norms.size else (0.0, 0.0)
    shade = Axis(least, greatest, 0, SHADES - 1, is_log=bool(norms.size))
    return [_heat_map(run, steps, grid, shade) for run, steps, grid in grids]


def _grid(run: RunSummary) -> tuple[np.ndarray, np.ndarray]:
    """The logged steps, and the largest norm by layer and stretch of them: NaN if any was, and -1 if there is none."""
    steps = np.unique(np.concatenate([series.steps for series in run.layer_norms.values()]))
    columns = min(len(steps), MOST_COLUMNS)
    grid = np.full((len(run.layer_norms), columns), -1.0)
    for row, series in zip(grid, run.layer_norms.values(), strict=True):
        with np.errstate(invalid="ignore"):
            np.maximum.at(row, np.searchsorted(steps, series.steps) * columns // len(steps), series.values)
    return steps, grid


def _heat_map(run: RunSummary, steps: np.ndarray, grid: np.ndarray, shade: Axis) -> HeatMap:
    rows, columns = grid.shape
    height = int(np.clip(300 // rows, 4, 22))
    frame = Frame.sized(WIDE.width, rows * height + 36, left=96)
    edges = np.linspace(frame.left, frame.right, columns + 1).round().astype(int)
    shades = np.nan_to_num(shade(np.clip(grid, shade.low, shade.high))).round().astype(int)
    cells: dict[str, str] = defaultdict(str)
    for (row, column), norm in np.ndenumerate(grid):
        if norm != -1:
            colour = NOT_FINITE if math.isnan(norm) else PALETTE[shades[row, column] if norm else 0]
            cells[colour] += (
                f"M{edges[column]},{frame.top + row * height}H{edges[column + 1]}v{height}H{edges[column]}z"
            )
    half = (frame.right - frame.left) / columns / 2
    x_ticks = Axis(steps[0], steps[-1], frame.left + half, frame.right - half).ticks(10, whole=True)
    y_ticks = _labels(list(run.layer_norms), frame.top, height)
    return HeatMap(run.name, frame, x_ticks, y_ticks, cells, short_number(shade.low), short_number(shade.high))


def _labels(layers: list[str], top: float, height: int) -> list[tuple[float, str]]:
    """Named rows first, and then numbered ones, for as long as they do not touch."""
    every, labels = math.ceil(len(layers) / MOST_LABELS), dict[float, str]()
    named = [(row, name) for row, name in enumerate(layers) if not name.isdecimal()]
    numbered = [(row, f"layer {n}") for row, n in enumerate(layers) if n.isdecimal() and int(n) % every == 0]
    for row, label in [*reversed(named), *numbered]:
        at = top + (row + 0.5) * height
        if all(abs(at - other) >= 12 for other in labels):
            labels[at] = label
    return sorted(labels.items())
