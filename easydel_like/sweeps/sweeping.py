"""`sweep`: trains every combination of some settings, and ranks the results."""

import uuid
from collections.abc import Iterable
from typing import Any

from etils import epath

from easydel_core.errors import UserError
from easydel_like.api.uploading import check_upload, upload_result
from easydel_like.config.loading import ConfigSource
from easydel_like.console import log, outliving_terminal
from easydel_like.errors import TrainingDiverged
from easydel_like.objectives.protocol import TrainingObjective
from easydel_like.outputs import storage
from easydel_like.outputs.inputs import refuse_base_folder
from easydel_like.reporting.callback import Callback
from easydel_like.reporting.dispatch import checked_callbacks
from easydel_like.reporting.page import report
from easydel_like.reporting.sweep_file import SweepRecord
from easydel_like.runtime import hosts
from easydel_like.runtime.background import on_first_host
from easydel_like.runtime.interruption import Interruption
from easydel_like.runtime.memory import releasing_arrays
from easydel_like.step.job import check_objective
from easydel_like.sweeps.folder import SweepFolder
from easydel_like.sweeps.grid import GridSource, check_lanes, points_of, refuse_what_serves_once
from easydel_like.sweeps.halving import rungs
from easydel_like.sweeps.preparing import entrants_of, record_of
from easydel_like.sweeps.result import SweepResult
from easydel_like.sweeps.runner import Runner
from easydel_like.training.result import TrainResult, raise_if_signalled
from easydel_like.training.running import Steering


@releasing_arrays()
def sweep(
    config: ConfigSource | None,
    grid: GridSource,
    *,
    halving: int | None = None,
    trials_per_step: int | None = None,
    callbacks: Iterable[Callback] = (),
    objective: TrainingObjective | None = None,
    **keys: Any,
) -> SweepResult:
    """Trains a job once for each combination of a grid, each in a folder under `output_dir`.

    The trials share the loaded base, the tokens and the compiled step wherever they can.

    Args:
      config: A YAML file's path, or a dict of its keys.
      grid: A sweep file's path, or a dict with a list of values for each key. Under "_" is a list
        of dicts, whose keys go together.
      halving: With 2, only the better half of the trials goes on at each comparison; with 3, a
        third. By default every trial runs to its end.
      trials_per_step: How many trials share a step. By default, as many as are faster and fit.
      callbacks: `Callback` objects, which watch every trial.
      objective: What to minimise. By default the configuration chooses a built-in objective.
      **keys: Keys that add to or replace those of `config`.

    Returns:
      The trials, and the best of them.

    Raises:
      TrainingDiverged: Every trial has diverged.
      TrainingInterrupted: A signal has stopped the sweep. A notebook's interrupt only returns.

    Example:
      >>> print(easydel_like.sweep("job.yaml", {"learning_rate": [1e-4, 1e-3]}))
    """
    points = points_of(config, grid, keys)
    common = points[0].config
    rungs(len(points), halving)
    check_lanes(trials_per_step)
    watchers = checked_callbacks(callbacks)
    if objective is not None:
        check_objective(objective)
    for point in points:
        refuse_what_serves_once(point.config)
    hosts.start_runtime()
    hosts.require_agreement({"the sweep": repr([len(points), halving, trials_per_step])})

    folder = SweepFolder(common)
    hosts.together(refuse_base_folder, common, folder.path)
    if common.push_to_hub and not common.hub_model_id:
        common = common.replace(hub_model_id=folder.path.name)
    check_upload(common, folder.path)
    entrants = entrants_of(points, folder, objective)
    record = record_of(entrants, folder, halving)
    for caveat in record.caveats:
        log.warning("%s", caveat)

    interruption = Interruption(common.training_time, entrants[0].run.setup.job.mesh)
    runner = Runner(entrants, record, folder, Steering(interruption, watchers), trials_per_step)
    with outliving_terminal(), storage.held(folder.path, uuid.uuid4().hex):
        runner()
        result = SweepResult(folder.path, record, runner.stop.name.lower() if runner.stop else None)
        if runner.stop:
            log.warning("To go on with the sweep, set auto_resume_from_checkpoints: true.")
            raise_if_signalled(TrainResult(result.output_dir, 0, [], result.stopped_by))
            return result
        on_first_host(lambda: _write_report(folder.path))
        _require_a_result(record)
        if record.best:
            upload_result(common, folder.path / record.best.folder)
    return result


def _write_report(folder: epath.Path) -> None:
    try:
        log.info("The sweep's report is %s.", report(folder))
    except UserError as error:  # the results are safe, and worth more than their page
        log.warning("The report was not written: %s", error)


def _require_a_result(record: SweepRecord) -> None:
    if any(trial.status == "finished" for trial in record.trials):
        return
    ended = [trial for trial in record.trials if trial.error]
    failed = [trial for trial in ended if trial.status == "failed"]
    first = (failed or ended)[0]
    kind = UserError if failed else TrainingDiverged
    raise kind(f"No trial has finished. {first.folder} {first.status}: {first.error}")
