"""The one interface through which anything watches a run."""

import dataclasses
from typing import Any

from easydel_like.config import RunConfig

Record = dict[str, Any]


@dataclasses.dataclass
class Run:
    """A run in progress. Set a `should_` flag to have it done after this update, or after the next on several hosts."""

    config: RunConfig
    total_steps: int
    steps_per_epoch: int
    is_main_host: bool
    step: int = 0  # updates begun so far
    should_stop: bool = False
    should_save: bool = False
    should_evaluate: bool = False


class Callback:
    """Override any of these. They run on the first host only, unless `on_every_host`.

    Records are copies of lines of `metrics.jsonl`. They arrive one update late, so the devices never wait for the host.
    A callback that raises is reported, given its `on_end` and dropped, and the run goes on.
    """

    on_every_host = False

    def on_start(self, run: Run) -> None:
        """Before the first update; on a resumed run, `run.step` is where it goes on from."""

    def on_step(self, run: Run) -> None:
        """Update `run.step` has been sent to the devices."""

    def on_update(self, run: Run, record: Record) -> None:
        """The figures of every update, logged or not."""

    def on_log(self, run: Run, record: Record) -> None:
        """Each line of `metrics.jsonl`. Those of training have `loss`; those of evaluation have `eval_` keys."""

    def on_checkpoint(self, run: Run, path: str) -> None:
        """A checkpoint is being written to `path`, in the background."""

    def on_end(self, run: Run) -> None:
        """The run has ended, for any reason."""
