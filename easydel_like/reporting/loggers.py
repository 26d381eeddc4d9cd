"""The TensorBoard and W&B loggers. Each is a callback, and imports its package as a run starts."""

import importlib.util
import os
import time

from etils import epath

from easydel_core.errors import UserError
from easydel_like.config import RunConfig
from easydel_like.console import log
from easydel_like.io.paths import is_remote
from easydel_like.reporting.callback import Callback, Record, Run
from easydel_like.reporting.metric_names import EVALUATION, is_per_tensor
from easydel_like.reporting.profiler import Profiler

SECONDS_BETWEEN_FLUSHES = 20
WANDB_PATIENCE_SECONDS = 60
WANDB_KEYS = ("wandb_project", "wandb_entity", "wandb_name", "wandb_mode")


def configured_loggers(config: RunConfig) -> list[Callback]:
    """Returns the loggers that a configuration asks for. Refuses one that is not installed."""
    loggers: list[Callback] = [Profiler()] if config.profiler_steps else []
    if config.use_tensorboard:
        _require("tensorboardX", extra="tensorboard")
        loggers.append(TensorBoardLogger())
    uses_wandb = bool(config.wandb_project) if config.use_wandb is None else config.use_wandb
    if uses_wandb:
        if config.wandb_mode != "disabled":
            _require("wandb", extra="wandb")
            loggers.append(WandbLogger())
    elif idle := [key for key in WANDB_KEYS if getattr(config, key)]:
        log.info(
            "No effect here: %s (set use_wandb: true to log to Weights & Biases).", ", ".join(idle)
        )
    return loggers


def _require(package: str, extra: str) -> None:
    spec = importlib.util.find_spec(package)
    # A `wandb` folder of old logs passes for a namespace package, which has no origin.
    if spec is None or spec.origin is None:
        raise UserError(
            f"Logging to {extra} needs {package}, which is not installed. "
            f"Run `pip install {package}`, or set use_{extra}: false."
        )


class TensorBoardLogger(Callback):
    """Writes a TensorBoard event for each record, in the caller's thread.

    `SummaryWriter` writes from a thread of its own, and blocks for ever once that has died, as it
    does on a full disk.
    """

    def on_start(self, run: Run) -> None:
        from tensorboardX import RecordWriter

        folder = epath.Path(run.config.output_dir).expanduser() / "runs"
        folder.mkdir(parents=True, exist_ok=True)
        self._file = RecordWriter(os.fspath(folder / f"events.out.tfevents.{time.time():.6f}"))
        self._flushed_at = -float("inf")
        self._write(file_version="brain.Event:2")
        # TensorBoard forgets earlier files' events from this step on, so a repeat shows once.
        first_step = run.step + 1 if run.step else 0
        self._write(step=first_step, session_log={"status": "START"})

    def on_log(self, run: Run, record: Record) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in _scalars(record).items()]
        self._write(step=record["step"], summary={"value": values})
        if time.monotonic() - self._flushed_at > SECONDS_BETWEEN_FLUSHES:
            self._file.flush()
            self._flushed_at = time.monotonic()

    def on_end(self, run: Run) -> None:
        self._file.close()

    def _write(self, **fields: object) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._file.write(Event(wall_time=time.time(), **fields).SerializeToString())


class WandbLogger(Callback):
    """Logs to Weights & Biases in a run of its own, and leaves the user's `wandb.run` alone.

    It never asks for a key, and waits a bounded time for the service.
    """

    def on_start(self, run: Run) -> None:
        import wandb

        config = run.config
        folder = "." if is_remote(config.output_dir) else os.path.expanduser(config.output_dir)
        mode = config.wandb_mode or wandb.setup().settings.mode
        needs_key = mode not in ("offline", "dryrun", "disabled")
        if needs_key and not wandb.login(prompt=False, verify=False):
            log.warning(
                "Weights & Biases has no key, so this run is logged offline, in %s. Upload it with "
                "`wandb sync`; for the next run, use `wandb login` or set WANDB_API_KEY.",
                os.path.join(folder, "wandb"),
            )
            mode = "offline"
        self._run = wandb.init(
            project=config.wandb_project,
            entity=config.wandb_entity,
            name=config.wandb_name,
            mode=mode,
            dir=folder,
            config=config.model_dump(mode="json"),
            reinit="create_new",
            settings=wandb.Settings(
                console="off",
                silent=True,
                init_timeout=WANDB_PATIENCE_SECONDS,
                finish_timeout=WANDB_PATIENCE_SECONDS,
            ),
        )
        self._run.define_metric("*", step_metric="step")
        if mode != "disabled":
            place = os.path.dirname(self._run.dir) if self._run.offline else self._run.url
            log.info("Weights & Biases: %s", place)

    def on_log(self, run: Run, record: Record) -> None:
        self._run.log({"step": record["step"]} | _scalars(record))

    def on_end(self, run: Run) -> None:
        self._run.finish()


def _scalars(record: Record) -> dict[str, float]:
    """Returns a record's numbers by their tags."""
    return {
        _tag(name): value
        for name, value in record.items()
        if name != "step" and isinstance(value, int | float)
    }


def _tag(name: str) -> str:
    """Returns a metric's name in both tools, which group charts by what precedes a slash."""
    if is_per_tensor(name):
        return name
    if name.startswith(EVALUATION):
        return f"eval/{name.removeprefix(EVALUATION)}"
    return f"train/{name}"
