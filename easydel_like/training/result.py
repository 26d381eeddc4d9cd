"""What `train` returns."""

import dataclasses
import signal
from collections.abc import Iterable
from typing import Any

from easydel_like.api.generation import generate
from easydel_like.console import in_notebook
from easydel_like.reporting.callback import Record
from easydel_like.reporting.metrics_file import read_metrics
from easydel_like.reporting.page import notebook_html
from easydel_like.runtime.interruption import Stop
from easydel_like.sampling.text import Prompts

UNFINISHED = ("paused", "time_limit", "sigint", "sighup", "sigterm")


@dataclasses.dataclass(frozen=True)
class TrainResult:
    """The outcome of a run. It holds nothing on the devices, and a notebook shows it as charts.

    Attributes:
      output_dir: The run's folder.
      step: The updates made.
      history: The lines of `metrics.jsonl`, without the metrics of single tensors.
      stopped_by: None if the run came to its end. "callback" or "early_stopping" if it ended
        sooner. "time_limit", "sigint", "sighup" or "sigterm" if it left a checkpoint but no export.
      checkpoint: The newest checkpoint's folder, if there is one.

    Example:
      >>> result = easydel_like.train("job.yaml")
      >>> result.metrics["loss"], result.generate("Hello!")
    """

    output_dir: str
    step: int
    history: list[Record] = dataclasses.field(repr=False)
    stopped_by: str | None = None
    checkpoint: str | None = None

    @property
    def metrics(self) -> Record:
        """The last value of each metric."""
        return latest(self.history)

    def generate(self, prompts: Prompts, **options: Any) -> str | list[str]:
        """Loads the saved result and answers.

        Args:
          prompts: A text or a list of messages, or a list of those.
          **options: The keywords of `easydel_like.generate`, such as `max_new_tokens`.

        Returns:
          The answer, or a list of answers to a list of prompts.
        """
        if self.stopped_by in UNFINISHED and self.checkpoint:
            return generate(self.checkpoint, prompts, **options)
        return generate(self.output_dir, prompts, **options)

    def _repr_html_(self) -> str:
        stored = read_metrics(self.output_dir)  # it also has the metrics of single tensors
        is_this_run = [x.get("step_time") for x in stored] == [
            x.get("step_time") for x in self.history
        ]
        return notebook_html(
            self.output_dir, stored if is_this_run else self.history, self.stopped_by
        )


class TrainingInterrupted(SystemExit):
    """Raised when a signal has stopped a run, once its checkpoint is whole.

    Uncaught, it ends the program quietly, with the status that a shell gives for that signal.

    Attributes:
      result: How far the run came.

    Example:
      >>> try:
      ...     easydel_like.train("job.yaml")
      ... except easydel_like.TrainingInterrupted as interrupted:
      ...     print(interrupted.result.checkpoint)
    """

    def __init__(self, result: TrainResult) -> None:
        super().__init__(128 + signal.Signals[str(result.stopped_by).upper()])
        self.result = result


def raise_if_signalled(result: TrainResult) -> None:
    """Ends the program after a signal. A notebook's interrupt only ends the call."""
    stop = Stop[(result.stopped_by or "none").upper()]
    if stop.is_signal and not (stop == Stop.SIGINT and in_notebook()):
        raise TrainingInterrupted(result)


def latest(history: Iterable[Record]) -> Record:
    """Returns the last value of each metric."""
    return {key: value for record in history for key, value in record.items()}
