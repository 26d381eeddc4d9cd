"""A run from its folder's checks to its export, as a generator of the batches that it trains on.

Whoever drives it makes the updates. So a sweep can make several runs' updates in one step.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax

from easydel_like.api.uploading import check_upload, upload_result
from easydel_like.config import RunConfig
from easydel_like.evaluation.samples import SamplePrompt, sample_prompts
from easydel_like.io.paths import as_path
from easydel_like.outputs import storage
from easydel_like.outputs.inputs import refuse_base_folder
from easydel_like.outputs.run_folder import RunFolder
from easydel_like.planning.advice import advising
from easydel_like.reporting.callback import Callback, Run
from easydel_like.reporting.dispatch import Callbacks
from easydel_like.reporting.loggers import configured_loggers
from easydel_like.runtime import hosts
from easydel_like.runtime.allocator import keeping_freed_memory
from easydel_like.runtime.interruption import Interruption, Stop
from easydel_like.training.announcements import announce_stop
from easydel_like.training.finishing import ends_in_export, finish, record_samples
from easydel_like.training.loop import Loop, Updates
from easydel_like.training.result import TrainResult
from easydel_like.training.run_state import RunState
from easydel_like.training.starting import open_folder, start


class Steering(NamedTuple):
    """What watches a run, and what may stop it."""

    interruption: Interruption
    callbacks: Sequence[Callback]
    pause_at: int | None = None  # the step after which it saves and stops
    shares_step: bool = False  # with other runs, so that its own needs no compiling


def updates_of(run: RunState, config: RunConfig, steering: Steering) -> Updates[TrainResult]:
    """Trains in `config.output_dir`, and exports there. Every host must call this together."""
    setup = run.setup
    prompts = sample_prompts(config, setup.assembly.assets, setup.data)
    steering = steering._replace(callbacks=[*configured_loggers(config), *steering.callbacks])
    path = as_path(config.output_dir)
    for destination in (path, path / storage.MERGED):
        hosts.together(refuse_base_folder, config, destination)
    check_upload(config, path)

    with storage.held(path, run.identity), advising(setup.job):
        folder = open_folder(run, config)
        try:
            stop = yield from _attempt(run, folder, steering, prompts)
        except OSError:  # any loaded weights are sound, and `save` can put them elsewhere
            run.learner.has_lost_weights = run.learner.loaded is None
            raise
        except BaseException:  # a notebook's traceback would hold the devices' memory
            run.learner.drop()
            run.learner.has_lost_weights = True
            raise
        if ends_in_export(run, folder, stop):
            upload_result(config, path)
    checkpoint = run.progress.checkpoint
    return TrainResult(
        output_dir=str(path),
        step=run.progress.step,
        history=run.history,
        stopped_by=stop.name.lower() if stop else None,
        checkpoint=str(checkpoint) if checkpoint else None,
    )


def _attempt(
    run: RunState, folder: RunFolder, steering: Steering, prompts: Sequence[SamplePrompt]
) -> Updates[Stop]:
    attempt = start(run, folder, compiles=not steering.shares_step)
    for_callbacks = Run(
        folder.config,
        run.setup.total_steps,
        run.setup.batches.steps_per_epoch,
        is_main_host=jax.process_index() == 0,
        step=run.progress.step,
    )
    notify = Callbacks(steering.callbacks, for_callbacks)
    loop = Loop(run, attempt, for_callbacks, notify)
    with steering.interruption, keeping_freed_memory(attempt.temporary_bytes):
        notify("on_start")
        try:
            if run.progress.step == 0:
                record_samples(run, folder, prompts, "before")
            stop = yield from loop(steering.interruption, steering.pause_at)
            if stop:
                announce_stop(stop, run.progress, folder)
            if ends_in_export(run, folder, stop):
                finish(run, attempt, loop.write, prompts)
        finally:
            notify("on_end")
            folder.close()
    return stop


def run_alone(run: RunState, updates: Updates[TrainResult]) -> TrainResult:
    """Makes a run's updates with its own step."""
    try:
        batch = next(updates)
        while True:
            try:
                metrics = run.learner.update(run.setup.step, batch)
            except BaseException as error:  # the run closes its files, and explains it
                batch = updates.throw(error)
            else:
                batch = updates.send(metrics)
    except StopIteration as end:
        return end.value
