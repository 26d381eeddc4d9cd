"""`sweep.json`: a sweep's trials, how far each has come, and which is the best."""

import dataclasses
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, Self

from easydel_core.errors import UserError
from easydel_like.console import as_table
from easydel_like.reporting.callback import Record
from easydel_like.reporting.metric_names import LOW, with_interval
from easydel_like.reporting.tables import ABSENT, short_number

SWEEP_FILE = "sweep.json"
FORMAT_VERSION = 1
Status = Literal["waiting", "started", "finished", "stopped", "diverged", "failed"]


@dataclasses.dataclass
class Trial:
    """One run of a sweep.

    Attributes:
      folder: Its run's folder, within the sweep's.
      settings: The keys that the grid gives it.
      status: "waiting", "started", "finished", "stopped" by successive halving, "diverged" or
        "failed".
      metrics: The last value of each metric. One that is not finite is None.
      score: The value of the metric that ranks the trials.
      error: Why it diverged or failed.
      rung_scores: Its score at each comparison of successive halving.
      identity: A hash of its settings and its data, which a resumed sweep must match.

    Example:
      >>> result = easydel_like.sweep("job.yaml", {"learning_rate": [1e-4, 1e-3]})
      >>> [(trial.settings, trial.score) for trial in result.trials]
    """

    folder: str
    settings: dict[str, Any]
    status: Status = "waiting"
    metrics: Record = dataclasses.field(default_factory=dict)
    score: float | None = None
    error: str | None = None
    rung_scores: list[float | None] = dataclasses.field(default_factory=list)
    identity: str = ""


@dataclasses.dataclass
class SweepRecord:
    """The file's fields. docs/reference/formats.md says what each holds."""

    trials: list[Trial]
    metric: str
    greater_is_better: bool
    caveats: list[str] = dataclasses.field(default_factory=list)
    halving: int | None = None
    rungs_decided: int = 0
    teams: dict[str, list[list[str | None]]] = dataclasses.field(default_factory=dict)
    revision: int = 0

    @classmethod
    def parse(cls, content: bytes, origin: object) -> Self:
        try:
            fields = json.loads(content)
            is_newer = fields["format_version"] > FORMAT_VERSION
            fields["trials"] = [Trial(**_known(Trial, each)) for each in fields["trials"]]
            record = cls(**_known(cls, fields))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UserError(
                f"{origin} is damaged, or is no sweep's. Restore it, or move it."
            ) from None
        if is_newer:
            raise UserError(f"{origin} was written by a newer release. Upgrade easydel-like.")
        return record

    def to_dict(self) -> dict[str, Any]:
        derived = {"best": self.best and self.best.folder, "notes": self.notes}
        return {"format_version": FORMAT_VERSION, **derived, **dataclasses.asdict(self)}

    def rank_key(self, score: float | None) -> float:
        """Sorts the best score first, and a missing one last."""
        return math.inf if score is None else -score if self.greater_is_better else score

    @property
    def ranked(self) -> list[Trial]:
        """The trials from best to worst. Those that came further come first."""

        def place(trial: Trial) -> tuple[int, bool, float]:
            unfinished = trial.status != "finished"
            return -len(trial.rung_scores), unfinished, self.rank_key(trial.score)

        return sorted(self.trials, key=place)

    @property
    def best(self) -> Trial | None:
        first = self.ranked[0]
        return first if first.status == "finished" and first.score is not None else None

    @property
    def keys(self) -> list[str]:
        """The keys that the grid sets."""
        return list(dict.fromkeys(key for trial in self.trials for key in trial.settings))

    @property
    def axes(self) -> list[list[str]]:
        """The keys that vary, with those that only change together in one list."""
        together = defaultdict(list)
        for key in self.keys:
            texts = [values_text(trial, [key]) for trial in self.trials]
            if len(set(texts)) > 1:
                together[tuple(map(texts.index, texts))].append(key)
        return list(together.values())

    @property
    def notes(self) -> list[str]:
        failures = (f"{x.folder} {x.status}: {x.error}" for x in self.trials if x.error)
        return [*self._edges(), *self.caveats, *failures]

    def _edges(self) -> Iterator[str]:
        best_settings = self.best.settings if self.best else {}
        for key, *_ in self.axes:
            values = [trial.settings[key] for trial in self.trials if key in trial.settings]
            if key == "seed" or key not in best_settings or not all(map(is_number, values)):
                continue
            value = best_settings[key]
            if min(values) == max(values):
                continue
            if value == max(values) or value == min(values) != 0:
                end, beyond = ("highest", "higher") if value == max(values) else ("lowest", "lower")
                best = f"The best {key}, {setting_text(value)},"
                yield f"{best} is at the edge of the grid, as its {end}. Try a {beyond} one too."

    def rows(self, trials: list[Trial]) -> list[list[str]]:
        """Returns a heading, and the cells of each trial."""
        rows = [["Trial", *self.keys, self.metric, "Steps", "Status"]]
        for trial in trials:
            settings = (values_text(trial, [key]) for key in self.keys)
            status = "best" if trial is self.best else trial.status
            steps = f"{trial.metrics.get('step', 0):,}"
            rows.append([trial.folder, *settings, self._score_text(trial), steps, status])
        return rows

    def _score_text(self, trial: Trial) -> str:
        if trial.score is None:
            return ABSENT
        if self.metric + LOW in trial.metrics and trial.metrics[self.metric] == trial.score:
            return with_interval(trial.metrics, self.metric)
        return f"{trial.score:.4f}" if abs(trial.score) < 1e4 else short_number(trial.score)

    def __str__(self) -> str:
        return "\n".join([as_table(self.rows(self.ranked)), *(f"Note: {x}" for x in self.notes)])


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def setting_text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def values_text(trial: Trial, keys: Iterable[str]) -> str:
    return ", ".join(setting_text(trial.settings.get(key, ABSENT)) for key in keys)


def _known(kind: type, fields: Mapping[str, Any]) -> dict[str, Any]:
    return {x.name: fields[x.name] for x in dataclasses.fields(kind) if x.name in fields}
