"""What `train` returns."""

import dataclasses
from typing import Any

from easydel_like.reporting.callback import Record
from easydel_like.training.release import releasing_arrays


@dataclasses.dataclass(frozen=True)
class TrainResult:
    """It holds nothing on the devices, so keeping it costs no memory there."""

    output_dir: str
    step: int
    history: list[Record] = dataclasses.field(repr=False)
    """The lines of `metrics.jsonl`."""
    stopped_by: str | None = None
    """None, "callback" or "early_stopping"; or, with a checkpoint but no export: "time_limit", "sigint", "sigterm"."""
    checkpoint: str | None = None
    """The newest one."""

    @property
    def metrics(self) -> Record:
        """The last value of each figure, but for those of single tensors."""
        return latest(self.history)

    @releasing_arrays()
    def generate(self, prompts: Any, **options: Any) -> Any:
        """Loads the saved result and answers, as `easydel_like.generate` does."""
        from easydel_like.training.opening import open_model

        unfinished = self.stopped_by in ("time_limit", "sigint", "sigterm") and self.checkpoint
        return open_model(unfinished or self.output_dir, for_inference=True).generate(prompts, **options)

    def _repr_html_(self) -> str:
        """A notebook shows the report's charts."""
        from easydel_like.reporting.page import notebook_html

        return notebook_html(self.output_dir, self.history, self.stopped_by)


def latest(history: list[Record]) -> Record:
    return {key: value for record in history for key, value in record.items() if "/" not in key}
