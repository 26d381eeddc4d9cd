"""Reads axolotl's sweep file, and gives each trial's settings and configuration."""

import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from easydel_core.errors import UserError
from easydel_like.config import RunConfig, load_config
from easydel_like.config.loading import ConfigSource
from easydel_like.config.schema import OutputKeys
from easydel_like.config.yaml_file import read_yaml
from easydel_like.console import labelled
from easydel_like.reporting.sweep_file import setting_text

GridSource = Mapping[str, Any] | str | os.PathLike[str]
Settings = dict[str, Any]
TOGETHER = "_"
MOST_TRIALS = 64
COMMON_KEYS = (*OutputKeys.model_fields, "metric_for_best_model", "greater_is_better")


class Point(NamedTuple):
    """One combination of a grid's values."""

    settings: Settings
    config: RunConfig

    def __str__(self) -> str:
        return described(self.settings)


def described(settings: Settings) -> str:
    return ", ".join(f"{key}: {setting_text(value):.60}" for key, value in settings.items())


def points_of(source: ConfigSource | None, grid: GridSource, keys: Settings) -> list[Point]:
    """Returns every trial, or refuses the sweep if any of them is wrong."""
    points = []
    said: set[str] = set()
    for settings in combinations(grid if isinstance(grid, Mapping) else read_yaml(grid)):
        if twice := sorted(settings.keys() & keys.keys()):
            raise UserError(f"{twice[0]} is both swept and given beside the sweep. Remove one.")
        try:
            with labelled("sweep", said):
                points.append(Point(settings, load_config(source, **keys, **settings)))
        except UserError as error:
            raise UserError(f"In the trial with {described(settings)}: {error}") from None
    first = points[0].config
    for key in COMMON_KEYS:
        if any(getattr(point.config, key) != getattr(first, key) for point in points):
            raise UserError(f"{key} is the whole sweep's. Move it from the grid to the job.")
    return points


def combinations(grid: Mapping[str, Any]) -> list[Settings]:
    """Returns the product of the keys' lists. Under `_`, each item is a mapping of several keys."""
    axes = [_axis(key, values) for key, values in grid.items()]
    if not axes:
        raise UserError("The sweep has no keys. Give some, as in learning_rate: [1e-4, 3e-4].")
    together = {key for settings in grid.get(TOGETHER, ()) for key in settings}
    if twice := sorted(together & grid.keys()):
        raise UserError(f"The sweep has {twice[0]} both alone and under _. Remove one.")
    if (count := math.prod(map(len, axes))) > MOST_TRIALS:
        raise UserError(
            f"The sweep has {count:,} trials, and the limit is {MOST_TRIALS}. Sweep fewer values, "
            "or list the combinations that you want under _."
        )
    return [
        {key: value for part in parts for key, value in part.items()}
        for parts in itertools.product(*axes)
    ]


def _axis(key: str, values: object) -> list[Settings]:
    if not isinstance(key, str) or not isinstance(values, list | tuple) or not values:
        raise UserError(
            f"The sweep's {key} is {values!r:.60}. Give a list of the values to try, or move a "
            "fixed value to the job."
        )
    if key != TOGETHER:
        return [{key: value} for value in values]
    if not all(isinstance(x, Mapping) and all(isinstance(k, str) for k in x) for x in values):
        raise UserError(
            f"The sweep's _ is {values!r:.60}. Give a list of mappings, such as "
            "[{lora_r: 8, lora_alpha: 16}, {lora_r: 32, lora_alpha: 64}]."
        )
    return list(map(dict, values))


def refuse_repeats(points: Sequence[Point], resolved: Sequence[RunConfig]) -> None:
    """Refuses two trials that come to the same run."""
    alike = [config.replace(output_dir="") for config in resolved]
    for (one, own), (other, its) in itertools.combinations(zip(points, alike, strict=True), 2):
        if vars(own) == vars(its):
            raise UserError(f"The trials with {one} and with {other} are the same run. Remove one.")


def refuse_what_serves_once(config: RunConfig) -> None:
    if config.resume_from_checkpoint:
        raise UserError(
            "resume_from_checkpoint names one run's checkpoint. To go on with a sweep, set "
            "auto_resume_from_checkpoints: true instead."
        )
    if any(isinstance(entry.data, Iterator) for entry in (*config.datasets, *config.test_datasets)):
        raise UserError(
            "A generator's rows can be read once, and each trial needs them. Give a list."
        )


def check_lanes(trials_per_step: int | None) -> None:
    is_count = isinstance(trials_per_step, int) and trials_per_step > 0
    if trials_per_step is not None and not is_count:
        raise UserError(f"trials_per_step is {trials_per_step!r}. Give 1 or more.")
