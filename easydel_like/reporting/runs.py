"""What a run left behind, in the shape that charts need."""

import dataclasses
import functools
import json
import math
import os
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from etils import epath

from easydel_core.errors import UserError
from easydel_like.reporting.callback import Record
from easydel_like.reporting.metric_names import TENSOR_NORM, is_per_tensor
from easydel_like.reporting.metrics_file import METRICS, stream_metrics

RUN_FILE = "run.json"
SAMPLES = "samples.json"
COMPLETIONS = "completions.json"
ANSWERS = "answers.jsonl"
MOST_WRONG_ANSWERS = 5  # shown of each task

Container = TypeVar("Container", dict, list)


class Series(NamedTuple):
    """One metric's values in order of step. A value that was not finite is NaN."""

    steps: np.ndarray
    values: np.ndarray

    @property
    def finite(self) -> np.ndarray:
        return self.values[np.isfinite(self.values)]

    def buckets(self, limit: int) -> list["Series"]:
        """Splits the series into at most `limit` stretches of nearly equal length."""
        count = min(limit, len(self.steps))
        return list(
            map(Series, np.array_split(self.steps, count), np.array_split(self.values, count))
        )


@dataclasses.dataclass
class RunSummary:
    """A run's metrics as series, with what its folder says of its set-up."""

    name: str
    metrics: dict[str, Series]
    layer_norms: dict[str, Series]  # of each layer's gradient, from the embeddings to the head
    header: dict[str, Any] = dataclasses.field(default_factory=dict)
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    samples: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    rounds: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # a few completions each
    # A few of each task's last answers, by its metric.
    wrong_answers: dict[str, list[Record]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, name: str, records: Iterable[Record]) -> Self:
        """Summarises lines of metrics, one at a time.

        It keeps a norm for each layer, not each tensor, so a long run need not fit in memory.
        """
        # Each array holds steps and values by turns.
        metrics: dict[str, array] = defaultdict(lambda: array("d"))
        layers: dict[str, array] = defaultdict(lambda: array("d"))
        for record in records:
            norms = defaultdict(list)
            for key, value in record.items():
                number = math.nan if value is None else value
                if not isinstance(number, int | float):
                    continue
                if key.startswith(TENSOR_NORM):
                    norms[_layer_of(key)].append(number)
                elif not is_per_tensor(key):
                    metrics[key].extend((record["step"], number))
            for layer, of_tensors in norms.items():
                layers[layer].extend((record["step"], math.hypot(*of_tensors)))
        return cls(
            name,
            {key: _series(pairs) for key, pairs in metrics.items()},
            {layer: _series(layers[layer]) for layer in sorted(layers, key=_depth)},
        )

    @classmethod
    def read(cls, name: str, output_dir: str | os.PathLike[str]) -> Self:
        """Summarises a run's folder, in which only `metrics.jsonl` must be there."""
        folder = epath.Path(output_dir).expanduser()
        if not folder.is_dir() or not (folder / METRICS).exists():
            raise UserError(f"There is no {folder / METRICS}. Give the output_dir of a run.")
        summary = cls.of(name, stream_metrics(folder))
        summary.header = _field(folder / RUN_FILE, "header", dict)
        summary.config = _field(folder / RUN_FILE, "config", dict)
        samples = _field(folder / SAMPLES, "samples", list)
        summary.samples = [sample for sample in samples if isinstance(sample, dict)]
        summary.rounds = [each for each in _field(folder / COMPLETIONS, "rounds", list) if each]
        summary.wrong_answers = _wrong_answers(folder / ANSWERS)
        return summary


def _wrong_answers(path: epath.Path) -> dict[str, list[Record]]:
    """Returns each task's lowest scored answers, of those below 1 or below the task's highest."""
    by_task = defaultdict(list)
    try:
        for line in map(json.loads, path.read_bytes().splitlines() if path.exists() else ()):
            if line["score"] is not None:
                by_task[line["task"]].append(line)
    except (ValueError, KeyError, TypeError):
        raise _damaged(path) from None
    wrong = {}
    for task, lines in by_task.items():
        full_marks = max(1, *(line["score"] for line in lines))
        lowest = sorted(lines, key=lambda line: line["score"])[:MOST_WRONG_ANSWERS]
        wrong[task] = [line for line in lowest if line["score"] < full_marks]
    return {task: lines for task, lines in wrong.items() if lines}


def _damaged(path: epath.Path) -> UserError:
    return UserError(f"{path} is damaged. Restore it, or remove it to make the report without it.")


def _series(pairs: array) -> Series:
    steps, values = np.array(pairs).reshape(-1, 2).T
    order = np.argsort(steps, kind="stable")
    return Series(steps[order], np.where(np.isfinite(values), values, np.nan)[order])


@functools.cache
def _layer_of(key: str) -> str:
    """Returns "3" for `model.layers.3.mlp.up_proj.weight`, and "norm" for `model.norm.weight`."""
    module = re.sub(r"\.(weight|bias|lora_.*)$", "", key.removeprefix(TENSOR_NORM)).split(".")
    return next(filter(str.isdecimal, module), module[-1])


def _depth(layer: str) -> tuple[int, int]:
    """Sorts the embeddings first, then the numbered layers, then the rest, and the head last."""
    if re.search("embed|wte|wpe", layer):
        return 0, 0
    if layer.isdecimal():
        return 1, int(layer)
    return (3, 0) if "head" in layer else (2, 0)


def _field(path: epath.Path, key: str, kind: type[Container]) -> Container:
    """Returns one field of a JSON file. It is empty if the file or the field is absent."""
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError:
        content = None
    if not isinstance(content, dict) or not isinstance(content.get(key, kind()), kind):
        raise _damaged(path)
    return content.get(key, kind())
