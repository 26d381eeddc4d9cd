"""transformers' callback interface: the class to derive from, and what its events are given."""

import dataclasses
from typing import Any

from easydel_like.compat.trl.arguments import SFTConfig
from easydel_like.reporting.callback import Record


@dataclasses.dataclass
class TrainerState:
    """A run's progress, under transformers' names."""

    epoch: float = 0
    global_step: int = 0
    max_steps: int = 0
    num_train_epochs: int = 0
    logging_steps: int = 0
    num_input_tokens_seen: int = 0
    total_flos: float = 0
    log_history: list[Record] = dataclasses.field(default_factory=list)
    best_metric: float | None = None
    best_global_step: int | None = None
    best_model_checkpoint: str | None = None
    is_local_process_zero: bool = True
    is_world_process_zero: bool = True


@dataclasses.dataclass
class TrainerControl:
    """The flags that a callback sets to steer the run."""

    should_training_stop: bool = False
    should_save: bool = False
    should_evaluate: bool = False
    should_log: bool = False


class TrainerCallback:
    """Watches and steers the run of an `SFTTrainer`. transformers' own class works too.

    Override any of the events. Each is given the trainer's `args`, its `state`, a `control`, and
    the keywords `model` and `processing_class`. To steer the run, set `should_training_stop`,
    `should_save`, `should_evaluate` or `should_log` on `control`.

    Example:
      >>> class StopWhenLow(TrainerCallback):
      ...     def on_log(self, args, state, control, logs, **keywords):
      ...         control.should_training_stop = logs.get("loss", 1.0) < 0.1
      >>> trainer = SFTTrainer("my-model", train_dataset="chats.jsonl", callbacks=[StopWhenLow()])
    """

    def on_init_end(
        self, args: SFTConfig, state: TrainerState, control: TrainerControl, **keywords: Any
    ) -> TrainerControl | None:
        """Called once the trainer is made."""
        return None

    def on_train_begin(
        self, args: SFTConfig, state: TrainerState, control: TrainerControl, **keywords: Any
    ) -> TrainerControl | None:
        """Called before the first update."""
        return None

    def on_epoch_begin(
        self, args: SFTConfig, state: TrainerState, control: TrainerControl, **keywords: Any
    ) -> TrainerControl | None:
        """Called with the first update of an epoch, or of a resumed run."""
        return None

    def on_step_begin(
        self, args: SFTConfig, state: TrainerState, control: TrainerControl, **keywords: Any
    ) -> TrainerControl | None:
        """Called for each update, just before `on_step_end`."""
        return None

    def on_step_end(
        self, args: SFTConfig, state: TrainerState, control: TrainerControl, **keywords: Any
    ) -> TrainerControl | None:
        """Called once an update has been sent to the devices."""
        return None

    def on_epoch_end(
        self, args: SFTConfig, state: TrainerState, control: TrainerControl, **keywords: Any
    ) -> TrainerControl | None:
        """Called with the last update of an epoch, or of the run."""
        return None

    def on_log(
        self, args: SFTConfig, state: TrainerState, control: TrainerControl, **keywords: Any
    ) -> TrainerControl | None:
        """Called with each entry of `log_history`, as the keyword `logs`."""
        return None

    def on_evaluate(
        self, args: SFTConfig, state: TrainerState, control: TrainerControl, **keywords: Any
    ) -> TrainerControl | None:
        """Called after each evaluation, with the keyword `metrics`."""
        return None

    def on_save(
        self, args: SFTConfig, state: TrainerState, control: TrainerControl, **keywords: Any
    ) -> TrainerControl | None:
        """Called while a checkpoint is being written."""
        return None

    def on_train_end(
        self, args: SFTConfig, state: TrainerState, control: TrainerControl, **keywords: Any
    ) -> TrainerControl | None:
        """Called after the result has been exported."""
        return None
