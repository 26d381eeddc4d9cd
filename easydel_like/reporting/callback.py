"""The one interface through which anything watches a run."""

import dataclasses
from typing import Any

from easydel_like.config import RunConfig

Record = dict[str, Any]


@dataclasses.dataclass
class Run:
    """A run in progress, as a callback sees it.

    A `should_` flag that a callback sets takes effect after this update, or after the next one on
    several hosts.

    Attributes:
      config: The run's configuration.
      total_steps: The updates that the whole run makes.
      steps_per_epoch: The updates in one epoch.
      is_main_host: Whether this is the first host, which writes the metrics and the export.
      step: The updates begun so far.
      should_stop: Set it to end the run early. The result is still exported.
      should_save: Set it to write a checkpoint.
      should_evaluate: Set it to evaluate.

    Example:
      >>> class SaveHalfway(Callback):
      ...     def on_step(self, run):
      ...         if run.step == run.total_steps // 2:
      ...             run.should_save = True
    """

    config: RunConfig
    total_steps: int
    steps_per_epoch: int
    is_main_host: bool
    step: int = 0
    should_stop: bool = False
    should_save: bool = False
    should_evaluate: bool = False


class Callback:
    """Watches a run, and may steer it through `Run`. Subclass it, and override any of its methods.

    A record is a copy of a line of `metrics.jsonl`. It arrives one update late, so that the devices
    never wait for the host. A callback that raises is reported, given its `on_end` and dropped, and
    the run goes on.

    Attributes:
      on_every_host: Whether it is called on every host. By default it is on the first alone.

    Example:
      >>> class StopWhenLearnt(Callback):
      ...     def on_update(self, run, record):
      ...         if record["loss"] < 0.1:
      ...             run.should_stop = True
      >>> easydel_like.train("job.yaml", callbacks=[StopWhenLearnt()])
    """

    on_every_host = False

    def on_start(self, run: Run) -> None:
        """Is called before the first update.

        Args:
          run: The run. If it is resumed, `run.step` is the step that it goes on from.
        """

    def on_step(self, run: Run) -> None:
        """Is called when an update has been sent to the devices, before its metrics are known.

        Args:
          run: The run. `run.step` is that update's number.
        """

    def on_update(self, run: Run, record: Record) -> None:
        """Is called with the metrics of every update, logged or not.

        Args:
          run: The run.
          record: The metrics by name. `record["step"]` says which update they belong to.
        """

    def on_log(self, run: Run, record: Record) -> None:
        """Is called with each line of `metrics.jsonl`.

        Args:
          run: The run.
          record: The line. One of training has `loss`, and one of evaluation has `eval_` keys.
        """

    def on_checkpoint(self, run: Run, path: str) -> None:
        """Is called when a checkpoint starts to be written, in the background.

        Args:
          run: The run.
          path: The checkpoint's folder, which may not be complete yet.
        """

    def on_end(self, run: Run) -> None:
        """Is called when the run has ended, for any reason.

        Args:
          run: The run.
        """
