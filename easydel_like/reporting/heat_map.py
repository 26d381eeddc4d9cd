"""The map of gradient norms by layer and step."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.colors import LogNorm, to_hex

from easydel_like.reporting.charts import WIDE
from easydel_like.reporting.runs import RunSummary
from easydel_like.reporting.svg import axes_by_step, inline_svg
from easydel_like.reporting.tables import short_number

MOST_COLUMNS = 150
MOST_LABELS = 16
LABEL_HEIGHT = 12
NOT_FINITE = "#ff2d55"
NOT_LOGGED = -1.0  # below any norm, so that a maximum ignores it
COLOUR_MAP = matplotlib.colormaps["viridis"].with_extremes(bad=NOT_FINITE)
RAMP = [to_hex(COLOUR_MAP(share)) for share in np.linspace(0, 1, 8)]


class HeatMap(NamedTuple):
    """One run's map, drawn, with what its legend says."""

    run: str
    svg: str
    least: str
    greatest: str
    is_finite: bool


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
    # The ends are percentiles, so that one explosion does not wash out the rest.
    least, greatest = np.percentile(norms, [0.5, 99.5]) if norms.size else (0.0, 0.0)
    return [_heat_map(grid, least, greatest) for grid in grids]


def _grid(run: RunSummary) -> _Grid:
    steps = np.unique(np.concatenate([series.steps for series in run.layer_norms.values()]))
    columns = min(len(steps), MOST_COLUMNS)
    norms = np.full((len(run.layer_norms), columns), NOT_LOGGED)
    for row, series in zip(norms, run.layer_norms.values(), strict=True):
        column_of_step = np.searchsorted(steps, series.steps) * columns // len(steps)
        with np.errstate(invalid="ignore"):
            np.maximum.at(row, column_of_step, series.values)
    return _Grid(run, steps, norms)


def _heat_map(grid: _Grid, least: float, greatest: float) -> HeatMap:
    rows, columns = grid.norms.shape
    shares = grid.norms.clip(least, greatest)
    shares = LogNorm(least, greatest)(shares) if least < greatest else shares * 0
    colours = COLOUR_MAP(shares)
    colours[grid.norms == NOT_LOGGED] = 0  # transparent

    first, last = grid.steps[[0, -1]]
    half_cell = (last - first) / (columns - 1) / 2 if columns > 1 else 0.5
    row_height = int(np.clip(300 // rows, 4, 22))
    labels = _row_labels(list(grid.run.layer_norms), row_height)
    with axes_by_step(WIDE[0], rows * row_height + 36, left=104) as axes:
        extent = (first - half_cell, last + half_cell, rows - 0.5, -0.5)
        axes.imshow(colours, extent=extent, aspect="auto", interpolation="none", clip_on=False)
        axes.set_yticks(list(labels), labels.values())
        svg = inline_svg(axes, "Gradient norm by layer and step", {})
    is_finite = not np.isnan(grid.norms).any()
    return HeatMap(grid.run.name, svg, short_number(least), short_number(greatest), is_finite)


def _row_labels(layers: list[str], row_height: int) -> dict[int, str]:
    """Labels named rows first, and then numbered ones, wherever the labels do not touch."""
    stride = math.ceil(len(layers) / MOST_LABELS)
    named = []
    numbered = []
    for row, layer in enumerate(layers):
        if not layer.isdecimal():
            named.append((row, "".join(filter(str.isprintable, layer))))  # as XML requires
        elif int(layer) % stride == 0:
            numbered.append((row, f"layer {layer}"))
    labels: dict[int, str] = {}
    for row, label in [*reversed(named), *numbered]:
        if all(abs(row - other) * row_height >= LABEL_HEIGHT for other in labels):
            labels[row] = label
    return labels
