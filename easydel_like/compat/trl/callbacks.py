"""A run's events as transformers' callbacks and `log_history` expect them."""

import dataclasses
import json
import math
import statistics
from typing import Any

from etils import epath

from easydel_like.compat.trl.arguments import SFTConfig
from easydel_like.console import log
from easydel_like.io.durable import write_atomically
from easydel_like.reporting.callback import Callback, Record, Run

STATE_FILE = "trainer_state.json"
# TRL's name for each of our figures.
AVERAGED = {"loss": "loss", "entropy": "entropy", "accuracy": "mean_token_accuracy", "aux_loss": "aux_loss"}


@dataclasses.dataclass
class TrainerState:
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
    should_training_stop: bool = False
    should_save: bool = False
    should_evaluate: bool = False
    should_log: bool = False


class TrainerCallback:
    """Each event gets `args, state, control` and keywords. transformers' own class works too."""

    def _ignore(self, args: Any, state: TrainerState, control: TrainerControl, **keywords: Any) -> Any:
        return None

    on_init_end = on_train_begin = on_epoch_begin = on_step_begin = on_step_end = on_epoch_end = _ignore
    on_log = on_evaluate = on_save = on_train_end = _ignore


class Events(Callback):
    """Keeps the state, and calls the user's callbacks. One that raises stops the run, and its error waits here."""

    on_every_host = True

    def __init__(self, settings: SFTConfig, args: Any) -> None:
        self.state, self.control = TrainerState(), TrainerControl()
        self.callbacks: list[Any] = []
        self.keywords: dict[str, Any] = {}
        self.resumed_from: epath.Path | None = None  # the folder with the earlier run's state
        self.losses: list[float] = []
        self._settings, self._args = settings, args
        self._error: Exception | None = None
        self._unlogged: list[Record] = []
        self._asked_to_log: set[int] = set()

    def fire(self, event: str, run: Run | None = None, **keywords: Any) -> None:
        for callback in self.callbacks if self._error is None else ():
            try:
                if method := getattr(callback, event, None):
                    self.control = (
                        method(self._args, self.state, self.control, **self.keywords, **keywords) or self.control
                    )
            except Exception as error:
                self._error = error
                log.warning("%s.%s raised %r, so the run stops.", type(callback).__name__, event, error)
                break
        if run is None:
            return self.raise_error()
        control = self.control
        run.should_stop |= control.should_training_stop or self._error is not None
        run.should_save |= control.should_save
        run.should_evaluate |= control.should_evaluate
        if control.should_log:
            self._asked_to_log.add(run.step)
        control.should_save = control.should_evaluate = control.should_log = False
        return None

    def raise_error(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error

    def log(self, logs: Record, run: Run | None = None) -> None:
        logs["epoch"] = self.state.epoch
        self.state.log_history.append(logs | {"step": self.state.global_step})
        log.info("%s", {name: float(f"{x:.4g}") if isinstance(x, float) else x for name, x in logs.items()})
        self.fire("on_log", run, logs=logs)

    def evaluated(self, record: Record, run: Run | None = None, prefix: str = "eval", **more: float) -> Record:
        names = {f"eval_{ours}": f"eval_{theirs}" for ours, theirs in AVERAGED.items()}
        figures = {names.get(name, name): value for name, value in record.items() if name.startswith("eval_")}
        figures |= {"eval_num_tokens": self.state.num_input_tokens_seen} | {f"eval_{k}": x for k, x in more.items()}
        metrics = {prefix + name.removeprefix("eval"): value for name, value in figures.items()}
        self.log(metrics, run)
        self.fire("on_evaluate", run, metrics=metrics)
        return metrics

    def on_start(self, run: Run) -> None:
        self.state, self.control, self.losses, self._unlogged = TrainerState(), TrainerControl(), [], []
        if run.step:
            self._restore(run.step)
        state, interval = self.state, self._settings.logging_steps
        state.max_steps, state.num_train_epochs = run.total_steps, math.ceil(run.total_steps / run.steps_per_epoch)
        state.logging_steps = math.ceil(interval * run.total_steps if interval < 1 else interval)
        state.is_world_process_zero = run.is_main_host
        self._first_step = run.step
        self._move_to(run.step, run)
        self.fire("on_train_begin", run)

    def on_step(self, run: Run) -> None:
        self._move_to(run.step - 1, run)
        if (run.step - 1) % run.steps_per_epoch == 0 or run.step - 1 == self._first_step:
            self.fire("on_epoch_begin", run)
        self.fire("on_step_begin", run)
        self._move_to(run.step, run)
        self.fire("on_step_end", run)
        if run.step % run.steps_per_epoch == 0 or run.step == run.total_steps or run.should_stop:
            self.fire("on_epoch_end", run)

    def on_update(self, run: Run, record: Record) -> None:
        state, step = self.state, record["step"]
        self._move_to(step, run)
        state.num_input_tokens_seen += record["tokens"]
        state.total_flos += record["flops"]
        self.losses.append(record["loss"])
        self._unlogged.append({name: record[name] for name in AVERAGED if name in record})
        interval = {"steps": state.logging_steps, "epoch": run.steps_per_epoch}.get(self._settings.logging_strategy)
        is_first = step == 1 and self._settings.logging_first_step
        if (interval and step % interval == 0) or is_first or step in self._asked_to_log:
            window, self._unlogged = self._unlogged, []
            means = {AVERAGED[name]: statistics.fmean(each[name] for each in window) for name in window[0]}
            latest = {name: record[name] for name in ("grad_norm", "learning_rate")}
            self.log(means | latest | {"num_tokens": state.num_input_tokens_seen}, run)

    def on_log(self, run: Run, record: Record) -> None:
        if not any(name.startswith("eval_") for name in record):
            return
        self._move_to(record["step"], run)
        metrics, state = self.evaluated(record, run), self.state
        # EarlyStoppingCallback compares with the best before this evaluation, so this comes after it.
        value = metrics.get("eval_" + str(self._settings.metric_for_best_model).removeprefix("eval_"))
        sign = 1 if self._settings.greater_is_better else -1
        if value is not None and run.step and (state.best_metric is None or sign * value > sign * state.best_metric):
            state.best_metric, state.best_global_step = value, run.step

    def on_checkpoint(self, run: Run, path: str) -> None:
        if self.state.best_global_step == run.step:
            self.state.best_model_checkpoint = path
        self.save_state()
        self.fire("on_save", run)

    def _move_to(self, step: int, run: Run) -> None:
        self.state.global_step, self.state.epoch = step, step / run.steps_per_epoch

    def save_state(self) -> None:
        self.save_json(STATE_FILE, dataclasses.asdict(self.state))

    def save_json(self, name: str, content: Any) -> None:
        if self.state.is_world_process_zero:
            folder = epath.Path(str(self._settings.output_dir)).expanduser()
            folder.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / name, json.dumps(content, indent=2, default=str).encode())

    def _restore(self, step: int) -> None:
        try:
            state = TrainerState(**json.loads((epath.Path(str(self.resumed_from)) / STATE_FILE).read_text()))
        except (OSError, ValueError, TypeError):
            log.warning("%s has no readable %s, so log_history starts here.", self.resumed_from, STATE_FILE)
            return
        state.log_history = [line for line in state.log_history if line["step"] <= step and "train_loss" not in line]
        if state.global_step != step:
            state.num_input_tokens_seen = max((line.get("num_tokens", 0) for line in state.log_history), default=0)
        if (state.best_global_step or 0) > step:
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        self.state = state
