"""The geometry of the layer-by-step map of gradient norms. `charts.jinja` draws it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from easydel_like.reporting.charts import WIDE, Axis, Frame, Tick, short_number
from easydel_like.reporting.runs import RunSummary

MOST_COLUMNS = 150
MOST_LABELS = 16
SHADES = 32
RAMP = np.array([(26, 26, 78), (40, 84, 150), (32, 148, 150), (130, 200, 110), (250, 235, 120)])
NOT_FINITE = "#ff2d55"
NOT_LOGGED = -1.0  # below any norm, so that a maximum ignores it
LABEL_HEIGHT = 12


def _colour_at(place: float) -> str:
    """Returns the colour at a fractional index of `RAMP`."""
    red, green, blue = (round(np.interp(place, range(len(RAMP)), channel)) for channel in RAMP.T)
    return f"#{red:02x}{green:02x}{blue:02x}"


PALETTE = [_colour_at(place) for place in np.linspace(0, len(RAMP) - 1, SHADES)]


class HeatMap(NamedTuple):
    """All that the template needs to draw one run's map."""

    run: str
    frame: Frame
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    cells: dict[str, str]  # for each colour, one path with all its cells
    least: str
    greatest: str


class _Grid(NamedTuple):
    """A run's largest norm for each layer and stretch of steps. It is NaN if any norm was."""

    run: RunSummary
    steps: np.ndarray  # all that were logged
    norms: np.ndarray  # [layers, columns]


def heat_maps_of(runs: Sequence[RunSummary]) -> list[HeatMap]:
    """Returns a map for each run that logged norms, on one scale so that their colours compare."""
    grids = [_grid(run) for run in runs if run.layer_norms]
    if not grids:
        return []
    norms = np.concatenate([grid.norms[grid.norms > 0] for grid in grids])
    if norms.size:
        # The ends are percentiles, so that one explosion does not wash out the rest.
        least, greatest = np.percentile(norms, [0.5, 99.5])
        shade = Axis(least, greatest, 0, SHADES - 1, is_log=True)
    else:
        shade = Axis(0.0, 0.0, 0, SHADES - 1)
    return [_heat_map(grid, shade) for grid in grids]


def _grid(run: RunSummary) -> _Grid:
    steps = np.unique(np.concatenate([series.steps for series in run.layer_norms.values()]))
    columns = min(len(steps), MOST_COLUMNS)
    norms = np.full((len(run.layer_norms), columns), NOT_LOGGED)
    for row, series in zip(norms, run.layer_norms.values(), strict=True):
        column_of_step = np.searchsorted(steps, series.steps) * columns // len(steps)
        with np.errstate(invalid="ignore"):
            np.maximum.at(row, column_of_step, series.values)
    return _Grid(run, steps, norms)


def _heat_map(grid: _Grid, shade: Axis) -> HeatMap:
    rows, columns = grid.norms.shape
    row_height = int(np.clip(300 // rows, 4, 22))
    frame = Frame.sized(WIDE.width, rows * row_height + 36, left=96)
    edges = np.linspace(frame.left, frame.right, columns + 1).round().astype(int)
    shades = np.nan_to_num(shade(np.clip(grid.norms, shade.low, shade.high))).round().astype(int)

    cells: dict[str, str] = defaultdict(str)
    for (row, column), norm in np.ndenumerate(grid.norms):
        if norm == NOT_LOGGED:
            continue
        if math.isnan(norm):
            colour = NOT_FINITE
        else:
            colour = PALETTE[shades[row, column] if norm else 0]
        left, right = edges[column : column + 2]
        top = frame.top + row * row_height
        cells[colour] += f"M{left},{top}H{right}v{row_height}H{left}z"

    half_cell = (frame.right - frame.left) / columns / 2
    x = Axis(grid.steps[0], grid.steps[-1], frame.left + half_cell, frame.right - half_cell)
    return HeatMap(
        run=grid.run.name,
        frame=frame,
        x_ticks=x.ticks(10, whole=True),
        y_ticks=_layer_ticks(list(grid.run.layer_norms), frame.top, row_height),
        cells=cells,
        least=short_number(shade.low),
        greatest=short_number(shade.high),
    )


def _layer_ticks(layers: list[str], top: float, row_height: int) -> list[Tick]:
    """Labels named rows first, and then numbered ones, wherever the labels do not touch."""
    stride = math.ceil(len(layers) / MOST_LABELS)
    named = []
    numbered = []
    for row, layer in enumerate(layers):
        middle = top + (row + 0.5) * row_height
        if not layer.isdecimal():
            named.append(Tick(middle, layer))
        elif int(layer) % stride == 0:
            numbered.append(Tick(middle, f"layer {layer}"))
    ticks: list[Tick] = []
    for tick in [*reversed(named), *numbered]:
        if all(abs(tick.position - other.position) >= LABEL_HEIGHT for other in ticks):
            ticks.append(tick)
    return sorted(ticks)
