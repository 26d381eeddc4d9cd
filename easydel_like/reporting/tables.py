"""The report's tables: a row for each fact, and a column for each run."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from easydel_like.config import DatasetSpec, RunConfig
from easydel_like.reporting.metric_names import LOW, with_interval
from easydel_like.reporting.runs import RunSummary

ABSENT = "–"
HEADER_ORDER = (
    "Model",
    "Parameters",
    "Objective",
    "Reference",
    "Teacher",
    "Data",
    "Batch",
    "Sampling",
    "Devices",
    "Kernels",
)


class Row(NamedTuple):
    """One fact, with a cell for each run."""

    name: str
    cells: list[str]
    differs: bool


class ConfigRows(NamedTuple):
    """The configuration's keys, each in one of three tables."""

    differences: list[Row]
    chosen: list[Row]
    defaults: list[Row]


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


def headlines(run: RunSummary) -> dict[str, str]:
    """Returns the few metrics that stand above a run's charts, by their labels."""
    metrics = run.metrics
    lines = {"Steps": f"{metrics['step'].values[-1]:,.0f}" if "step" in metrics else "0"}
    name = "reward" if "reward" in metrics else "loss"
    for label, key in ((f"Training {name}", name), (f"Evaluation {name}", f"eval_{name}")):
        if key in metrics:
            values = metrics[key].values
            first_and_last = values[[0, -1]] if len(values) > 1 else values
            lines[label] = " → ".join(map(short_number, first_and_last))
    last = {name: series.values[-1] for name, series in metrics.items()}
    for task in (name for name in metrics if name + LOW in metrics):
        lines[task] = with_interval(last, task, ".3g")
    if "tokens_per_second" in metrics and metrics["tokens_per_second"].finite.size:
        lines["Median tokens a second"] = f"{np.median(metrics['tokens_per_second'].finite):,.0f}"
    if "skipped_steps" in metrics and metrics["skipped_steps"].finite.any():
        lines["Skipped steps"] = f"{metrics['skipped_steps'].finite.max():,.0f}"
    return lines


def header_rows(runs: Sequence[RunSummary]) -> list[Row]:
    """Returns the facts that each run printed as it started."""
    rows = {row.name: row for row in _rows([run.header for run in runs])}
    return [rows[name] for name in dict.fromkeys([*HEADER_ORDER, *rows]) if name in rows]


def config_rows(runs: Sequence[RunSummary]) -> ConfigRows:
    """Returns the keys that differ, the others that are set, and those left at their defaults."""
    defaults = RunConfig.model_validate({"base_model": ""}).model_dump(mode="json")
    # A key that only a later release has is at its default in an earlier release's run.
    known = {key: defaults[key] for run in runs for key in run.config if key in defaults}
    whole = [known | run.config if run.config else {} for run in runs]
    configs = [{key: _without_default_fields(x) for key, x in config.items()} for config in whole]
    chosen = {
        key for config in configs for key, value in config.items() if value != defaults.get(key)
    }
    every = sorted(_rows(configs))
    differences = [row for row in every if row.differs and row.name != "output_dir"]
    rows = [row for row in every if row not in differences]
    return ConfigRows(
        differences,
        chosen=[row for row in rows if row.name in chosen],
        defaults=[row for row in rows if row.name not in chosen],
    )


def _without_default_fields(value: object) -> object:
    """Shortens entries of `datasets`, which are stored with dozens of fields, most at defaults."""
    if not isinstance(value, list):
        return value
    defaults = {name: field.default for name, field in DatasetSpec.model_fields.items()}

    def shortened(entry: object) -> object:
        if not isinstance(entry, dict):
            return entry
        return {
            key: field for key, field in entry.items() if _text(field) != _text(defaults.get(key))
        }

    return [shortened(entry) for entry in value]


def _rows(columns: Sequence[Mapping[str, object]]) -> list[Row]:
    """Returns a row for each name. A run that has no `run.json` is not counted as differing."""
    rows = []
    for name in dict.fromkeys(name for column in columns for name in column):
        cells = [_text(column[name]) if name in column else ABSENT for column in columns]
        known = {cell for cell, column in zip(cells, columns, strict=True) if column}
        rows.append(Row(name, cells, len(known) > 1))
    return rows


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, sort_keys=True, default=str)
