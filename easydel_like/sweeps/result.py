"""What `sweep` returns."""

from typing import Any

from etils import epath

from easydel_like.reporting.page import sweep_html
from easydel_like.reporting.sweep_file import SweepRecord, Trial


class SweepResult:
    """The outcome of a sweep. It prints as a table, and a notebook shows it with charts.

    Attributes:
      output_dir: The sweep's folder.
      stopped_by: None if it came to its end, or else "time_limit" or the signal, as "sigint".

    Example:
      >>> result = easydel_like.sweep("job.yaml", {"learning_rate": [1e-4, 1e-3]})
      >>> easydel_like.generate(result.best, "Hello!")
    """

    def __init__(self, folder: epath.Path, record: SweepRecord, stopped_by: str | None) -> None:
        self.output_dir = str(folder)
        self.stopped_by = stopped_by
        self._folder = folder
        self._record = record

    @property
    def trials(self) -> list[Trial]:
        """Every trial, in the order of their folders' numbers."""
        return self._record.trials

    @property
    def metric(self) -> str:
        """The name of the metric that ranks the trials."""
        return self._record.metric

    @property
    def best(self) -> str | None:
        """The path of the best finished trial's folder, or None if none has finished."""
        best = self._record.best
        return str(self._folder / best.folder) if best else None

    @property
    def notes(self) -> list[str]:
        """What to know of the ranking, such as a best value at an edge of the grid."""
        return self._record.notes

    def to_dict(self) -> dict[str, Any]:
        """Gives the result as `easydel-like train --sweep FILE --json` prints it.

        Returns:
          The fields of `sweep.json`, with `output_dir` and `stopped_by`.

        Example:
          >>> json.dumps(result.to_dict())
        """
        return {
            "output_dir": self.output_dir,
            "stopped_by": self.stopped_by,
        } | self._record.to_dict()

    def __repr__(self) -> str:
        return str(self._record)

    def _repr_html_(self) -> str:
        return sweep_html("sweep_notebook.jinja", self._folder, self._record)
