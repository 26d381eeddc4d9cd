"""`profiler_steps`: a JAX trace of some updates."""

import os

from easydel_like.console import log, note_no_effect
from easydel_like.io.paths import as_path
from easydel_like.reporting.callback import Callback, Record, Run

PROFILE = "profile"


class Profiler(Callback):
    """Traces the updates that follow `profiler_steps_start`, on every host."""

    on_every_host = True

    def __init__(self) -> None:
        self._folder: str | None = None  # while it traces

    def on_start(self, run: Run) -> None:
        first = max(run.config.profiler_steps_start, run.step)
        if first >= min(_last_step(run), run.total_steps):
            note_no_effect(["profiler_steps (the run makes none of those updates)"])
        elif first == run.step:
            self._start(run)

    def on_step(self, run: Run) -> None:
        if run.step == run.config.profiler_steps_start < run.total_steps:
            self._start(run)

    def on_update(self, run: Run, record: Record) -> None:
        if record["step"] >= _last_step(run):  # its metrics are here, so the devices have done it
            self.on_end(run)

    def on_end(self, run: Run) -> None:
        import jax

        if folder := self._folder:
            self._folder = None
            jax.profiler.stop_trace()
            log.info("The trace is in %s. Open it with `xprof --logdir %s`.", folder, folder)

    def _start(self, run: Run) -> None:
        import jax

        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # it would slow the host, and bury the devices' events
        folder = os.fspath(as_path(run.config.output_dir) / PROFILE)
        jax.profiler.start_trace(folder, profiler_options=options)
        self._folder = folder


def _last_step(run: Run) -> int:
    return run.config.profiler_steps_start + (run.config.profiler_steps or 0)
