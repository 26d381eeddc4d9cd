"""The compiled step together with its state and its data."""

from easydel_like.console import stage
from easydel_like.data import Batch, Batches
from easydel_like.training.feed import device_batch
from easydel_like.training.step import StepMetrics, TrainState, TrainStep
from easydel_like.training.tuned import TunedModel


class Updates:
    """Keeps `tuned` holding the current weights."""

    def __init__(self, tuned: TunedModel, step: TrainStep, batches: Batches, resumed: TrainState | None) -> None:
        self.job, self._tuned, self._step, self._batches = tuned.job, tuned, step, batches
        with stage("Compiling the step"):  # before loading, so that a job that does not fit fails early
            step.compile()
        if tuned.frozen is None:
            tuned.load()
        assert tuned.trained is not None
        self.state: TrainState | None = resumed or step.initial_state(tuned.trained)

    def batch(self, number: int) -> Batch:
        return device_batch(self._batches, number, self._step.shape, self.job.mesh)

    def __call__(self, batch: Batch) -> StepMetrics:
        """Returns before the devices have finished."""
        assert self.state is not None
        state, metrics = self._step(self.state, self._tuned.frozen, batch)
        self.set_state(state)
        return metrics

    def set_state(self, state: TrainState | None) -> None:
        """None frees the devices' memory."""
        self.state, self._tuned.trained = state, None if state is None else state.trained
