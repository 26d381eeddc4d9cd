"""A run's events, as transformers' callbacks and `log_history` expect them."""

import dataclasses
import json
import math
import statistics
import sys
from collections.abc import Mapping

from etils import epath

from easydel_core.errors import UserError
from easydel_like.compat.trl.arguments import BaseConfig
from easydel_like.compat.trl.callbacks import TrainerCallback, TrainerControl, TrainerState
from easydel_like.console import log
from easydel_like.io.ledger import files_in_the_way
from easydel_like.outputs import run_files
from easydel_like.outputs.run_files import TRAINER_STATE
from easydel_like.reporting.callback import Callback, Record, Run
from easydel_like.reporting.metric_names import TRAINER_METRICS, is_per_tensor

# These would come between the micro-batches of one compiled update.
NEVER_FIRED = ("on_substep_end", "on_pre_optimizer_step", "on_optimizer_step", "on_prediction_step")


def events_never_fired(callback: object) -> list[str]:
    """Returns the events that a callback handles, but that do not happen here."""
    # transformers' base class has an empty method for every event. If the callback derives from
    # it, its module is imported already.
    base = getattr(sys.modules.get("transformers.trainer_callback"), "TrainerCallback", None)
    own_classes = [kind for kind in type(callback).__mro__ if kind is not base]
    return [event for event in NEVER_FIRED if any(event in vars(kind) for kind in own_classes)]


class Events(Callback):
    """Keeps the `TrainerState`, and calls the script's callbacks.

    A callback that raises stops the run. Its error waits here until the run has saved.

    Args:
      settings: The trainer's settings.
      args: The object that the script passed as `args`, which its callbacks are given.
      renames: TRL's name for each metric that it logs. None logs all the objective's as they are.
    """

    on_every_host = True

    def __init__(
        self, settings: BaseConfig, args: object, renames: Mapping[str, str] | None
    ) -> None:
        self._renames = renames
        self.state = TrainerState()
        self.control = TrainerControl()
        self.callbacks: list[TrainerCallback] = []
        self.keywords: dict[str, object] = {}  # given to every event
        self.resumed_from: epath.Path | None = None  # the folder with the earlier run's state
        self.losses: list[float] = []
        self._settings = settings
        self._args = args
        self._error: Exception | None = None
        self._first_step = 0
        self._unlogged: list[Record] = []
        self._asked_to_log: set[int] = set()

    def fire(self, event: str, run: Run | None = None, **keywords: object) -> None:
        """Calls each callback. Outside a run, it also raises a callback's error."""
        if self._error is None:
            self._call_each(event, keywords)
        if run is not None:
            self._steer(run)
        elif self._error is not None:
            error = self._error
            self._error = None
            raise error

    def log(self, logs: Record, run: Run | None = None) -> None:
        """Adds the epoch to `logs`, and enters them in `log_history`."""
        logs["epoch"] = self.state.epoch
        self.state.log_history.append(logs | {"step": self.state.global_step})
        log.info("%s", {name: _rounded(value) for name, value in logs.items()})
        self.fire("on_log", run, logs=logs)

    def report_evaluation(
        self,
        record: Record,
        run: Run | None = None,
        *,
        prefix: str = "eval",
        speed: Record | None = None,
    ) -> Record:
        """Logs an evaluation, and returns its metrics under TRL's names."""
        renames = self._renames or {}
        renamed = {f"eval_{ours}": f"eval_{theirs}" for ours, theirs in renames.items()}
        figures = {
            renamed.get(name, name): value
            for name, value in record.items()
            if name.startswith("eval_")
        }
        figures["eval_num_tokens"] = self.state.num_input_tokens_seen
        figures |= speed or {}
        metrics = {prefix + name.removeprefix("eval"): value for name, value in figures.items()}
        self.log(metrics, run)
        self.fire("on_evaluate", run, metrics=metrics)
        return metrics

    def _call_each(self, event: str, keywords: dict[str, object]) -> None:
        for callback in self.callbacks:
            try:
                if method := getattr(callback, event, None):
                    control = method(
                        self._args, self.state, self.control, **self.keywords, **keywords
                    )
                    self.control = control or self.control
            except Exception as error:
                self._error = error
                name = type(callback).__name__
                log.warning("%s.%s raised %r, so the run stops.", name, event, error)
                return

    def _steer(self, run: Run) -> None:
        """Hands the callbacks' requests to the run."""
        control = self.control
        run.should_stop |= control.should_training_stop or self._error is not None
        run.should_save |= control.should_save
        run.should_evaluate |= control.should_evaluate
        if control.should_log:
            self._asked_to_log.add(run.step)
        control.should_save = False
        control.should_evaluate = False
        control.should_log = False

    # What the run tells us.

    def on_start(self, run: Run) -> None:
        self.state = TrainerState()
        self.control = TrainerControl()
        self.losses = []
        self._unlogged = []
        self._first_step = run.step
        if run.step:
            self._restore_state(run.step)
        interval = self._settings.logging_steps
        if interval < 1:  # a share of the run
            interval *= run.total_steps
        self.state.logging_steps = math.ceil(interval)
        self.state.max_steps = run.total_steps
        self.state.num_train_epochs = math.ceil(run.total_steps / run.steps_per_epoch)
        self.state.is_world_process_zero = run.is_main_host
        self._move_to(run.step, run)
        self.fire("on_train_begin", run)

    def on_step(self, run: Run) -> None:
        previous = run.step - 1
        self._move_to(previous, run)
        if previous % run.steps_per_epoch == 0 or previous == self._first_step:
            self.fire("on_epoch_begin", run)
        self.fire("on_step_begin", run)
        self._move_to(run.step, run)
        self.fire("on_step_end", run)
        if run.step % run.steps_per_epoch == 0 or run.step == run.total_steps or run.should_stop:
            self.fire("on_epoch_end", run)

    def on_update(self, run: Run, record: Record) -> None:
        self._move_to(record["step"], run)
        self.state.num_input_tokens_seen += record["tokens"]
        self.state.total_flos += record["flops"]
        self.losses.append(record["loss"])
        self._unlogged.append(self._averaged_part(record))
        if not self._is_logged(record["step"], run):
            return
        names = dict.fromkeys(name for update in self._unlogged for name in update)
        logs = {
            name: statistics.fmean(update[name] for update in self._unlogged if name in update)
            for name in names
        }
        logs["grad_norm"] = record["grad_norm"]
        logs["learning_rate"] = record["learning_rate"]
        logs["num_tokens"] = self.state.num_input_tokens_seen
        self._unlogged = []
        self.log(logs, run)

    def on_log(self, run: Run, record: Record) -> None:
        if not any(name.startswith("eval_") for name in record):
            return
        self._move_to(record["step"], run)
        metrics = self.report_evaluation(record, run)
        # The best is updated last, since EarlyStoppingCallback compares with the earlier best.
        followed = "eval_" + str(self._settings.metric_for_best_model).removeprefix("eval_")
        value = metrics.get(followed)
        if value is not None and run.step and self._is_best(value):
            self.state.best_metric = value
            self.state.best_global_step = run.step

    def on_checkpoint(self, run: Run, path: str) -> None:
        if self.state.best_global_step == run.step:
            self.state.best_model_checkpoint = path
        self.save_state_or_warn()
        self.fire("on_save", run)

    def _averaged_part(self, record: Record) -> Record:
        """Returns the metrics that TRL averages between logs, under its names."""
        if self._renames is not None:
            return {
                theirs: record[ours] for ours, theirs in self._renames.items() if ours in record
            }
        own = (name for name in record if name not in TRAINER_METRICS and not is_per_tensor(name))
        return {name: record[name] for name in own}

    def _move_to(self, step: int, run: Run) -> None:
        self.state.global_step = step
        self.state.epoch = step / run.steps_per_epoch

    def _is_logged(self, step: int, run: Run) -> bool:
        if step in self._asked_to_log or (step == 1 and self._settings.logging_first_step):
            return True
        intervals = {"steps": self.state.logging_steps, "epoch": run.steps_per_epoch}
        interval = intervals.get(self._settings.logging_strategy)
        return step % interval == 0 if interval else False

    def _is_best(self, value: float) -> bool:
        best = self.state.best_metric
        if best is None:
            return True
        return value > best if self._settings.greater_is_better else value < best

    # The files in `output_dir`, which only the first host writes.

    @property
    def _folder(self) -> epath.Path:
        return epath.Path(str(self._settings.output_dir)).expanduser()

    def require_place_for_state(self) -> None:
        """Refuses a folder in which a user's file has the state file's name."""
        is_writer = self.state.is_world_process_zero
        if is_writer and run_files.is_in_the_way(self._folder, TRAINER_STATE):
            raise files_in_the_way(self._folder, [TRAINER_STATE])

    def save_state(self) -> None:
        self.save_json(TRAINER_STATE, dataclasses.asdict(self.state))

    def save_state_or_warn(self) -> None:
        """Saves the state. A file that got in its way during the run is not worth the run."""
        try:
            self.save_state()
        except UserError as refusal:
            log.warning("The trainer's state was not saved. %s", refusal)

    def save_json(self, name: str, content: Record) -> None:
        """Writes a file, in place of our earlier one but never of the user's."""
        if self.state.is_world_process_zero:
            self._folder.mkdir(parents=True, exist_ok=True)
            run_files.write(self._folder, name, run_files.as_trl_json(content))

    def _restore_state(self, step: int) -> None:
        """Takes up the earlier run's state, as it was at the step that this one goes on from."""
        path = epath.Path(str(self.resumed_from)) / TRAINER_STATE
        try:
            state = TrainerState(**json.loads(path.read_text()))
        except (OSError, ValueError, TypeError):
            log.warning(
                "%s has no readable %s, so log_history starts here.", path.parent, TRAINER_STATE
            )
            return
        state.log_history = [
            line for line in state.log_history if line["step"] <= step and "train_loss" not in line
        ]
        if state.global_step != step:
            counts = [line.get("num_tokens", 0) for line in state.log_history]
            state.num_input_tokens_seen = max(counts, default=0)
        if (state.best_global_step or 0) > step:
            state.best_metric = None
            state.best_global_step = None
            state.best_model_checkpoint = None
        self.state = state


def _rounded(value: object) -> object:
    return float(f"{value:.4g}") if isinstance(value, float) else value
