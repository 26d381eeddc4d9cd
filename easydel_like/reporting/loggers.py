"""The loggers that a configuration asks for. Each is a callback, and imports its package when a run starts."""

import importlib.util
import os
import time
from typing import Any

from etils import epath

from easydel_core.errors import UserError
from easydel_like.config import RunConfig
from easydel_like.console import log
from easydel_like.reporting.callback import Callback, Record, Run

SECONDS_BETWEEN_FLUSHES = 20
WANDB_PATIENCE_SECONDS = 60
WANDB_KEYS = ("wandb_project", "wandb_entity", "wandb_name", "wandb_mode")


def configured_loggers(config: RunConfig) -> list[Callback]:
    loggers: list[Callback] = []
    if config.use_tensorboard:
        _require("tensorboardX", extra="tensorboard")
        loggers.append(TensorBoardLogger())
    if config.wandb_project if config.use_wandb is None else config.use_wandb:
        if config.wandb_mode != "disabled":
            _require("wandb", extra="wandb")
            loggers.append(WandbLogger())
    elif idle := [key for key in WANDB_KEYS if getattr(config, key)]:
        log.info("No effect here: %s (set use_wandb: true to log to Weights & Biases).", ", ".join(idle))
    return loggers


def _require(package: str, extra: str) -> None:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:  # a `wandb` folder of old logs passes for a namespace package
        raise UserError(
            f"Logging to {extra} needs {package}, which is not installed. Install easydel-like's `{extra}` extra "
            f"(or `pip install {package}`), or set use_{extra}: false."
        )


class TensorBoardLogger(Callback):
    """Writes an event for each record, in the caller's thread.

    `SummaryWriter` writes from a thread of its own, and blocks for ever once that has died, as it does on a full disk.
    """

    def on_start(self, run: Run) -> None:
        from tensorboardX import RecordWriter

        folder = epath.Path(run.config.output_dir).expanduser() / "runs"
        folder.mkdir(parents=True, exist_ok=True)
        self._file = RecordWriter(os.fspath(folder / f"events.out.tfevents.{time.time():.6f}"))
        self._flushed_at = -float("inf")
        self._write(file_version="brain.Event:2")
        # TensorBoard forgets what earlier files hold from this step on, so a repeated step shows once.
        self._write(step=run.step and run.step + 1, session_log={"status": "START"})

    def on_log(self, run: Run, record: Record) -> None:
        values = [{"tag": _tag(key), "simple_value": value} for key, value in _figures(record).items()]
        self._write(step=record["step"], summary={"value": values})
        if time.monotonic() - self._flushed_at > SECONDS_BETWEEN_FLUSHES:
            self._file.flush()
            self._flushed_at = time.monotonic()

    def on_end(self, run: Run) -> None:
        self._file.close()

    def _write(self, **fields: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._file.write(Event(wall_time=time.time(), **fields).SerializeToString())


class WandbLogger(Callback):
    """Never asks for a key, and waits a bounded time for the service. It leaves the user's own `wandb.run` alone."""

    def on_start(self, run: Run) -> None:
        import wandb

        config = run.config
        folder = "." if "://" in config.output_dir else os.path.expanduser(config.output_dir)
        mode = config.wandb_mode or wandb.setup().settings.mode
        if mode not in ("offline", "dryrun", "disabled") and not wandb.login(prompt=False, verify=False):
            log.warning(
                "Weights & Biases has no key, so this run is logged offline, in %s. Upload it with `wandb sync`; "
                "for the next run, use `wandb login` or set WANDB_API_KEY.",
                os.path.join(folder, "wandb"),
            )
            mode = "offline"
        patience = dict.fromkeys(("init_timeout", "finish_timeout"), WANDB_PATIENCE_SECONDS)
        self._run = wandb.init(
            project=config.wandb_project, entity=config.wandb_entity, name=config.wandb_name, mode=mode, dir=folder,
            config=config.model_dump(mode="json"), reinit="create_new",
            settings=wandb.Settings(console="off", silent=True, **patience),
        )  # fmt: skip
        self._run.define_metric("*", step_metric="step")
        if mode != "disabled":
            log.info("Weights & Biases: %s", os.path.dirname(self._run.dir) if self._run.offline else self._run.url)

    def on_log(self, run: Run, record: Record) -> None:
        self._run.log({"step": record["step"]} | {_tag(key): value for key, value in _figures(record).items()})

    def on_end(self, run: Run) -> None:
        self._run.finish()


def _figures(record: Record) -> dict[str, float]:
    return {key: value for key, value in record.items() if key != "step" and isinstance(value, int | float)}


def _tag(key: str) -> str:
    """Both tools group charts by what precedes a slash."""
    if "/" in key:
        return key
    return f"eval/{key.removeprefix('eval_')}" if key.startswith("eval_") else f"train/{key}"
