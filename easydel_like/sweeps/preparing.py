"""Sets every trial up before any trains, so that a mistake in the last costs no hours."""

import dataclasses
import hashlib
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from easydel_core.errors import UserError
from easydel_like.config import RunConfig
from easydel_like.console import labelled
from easydel_like.objectives.protocol import TrainingObjective
from easydel_like.outputs import resume
from easydel_like.outputs.manifest import objective_name
from easydel_like.planning.jobs import with_auto_chosen
from easydel_like.reporting.sweep_file import SweepRecord, Trial
from easydel_like.runtime.hosts import from_all_hosts
from easydel_like.runtime.reuse import reusing
from easydel_like.sweeps.alike import padded_specs
from easydel_like.sweeps.folder import START_AGAIN, SweepFolder
from easydel_like.sweeps.grid import Point, refuse_repeats
from easydel_like.sweeps.ranking import ranking_of
from easydel_like.training.resuming import set_up_to_resume
from easydel_like.training.run_state import RunState
from easydel_like.training.setup import Setup, set_up
from easydel_like.training.starting import with_chosen_tokens


class Entrant(NamedTuple):
    """A trial's line in the sweep's record, with its run."""

    trial: Trial
    run: RunState


def entrants_of(
    points: Sequence[Point], folder: SweepFolder, objective: TrainingObjective | None
) -> list[Entrant]:
    """Returns the trials, with their data tokenised and their adapters padded alike."""
    trials = folder.trials_for(points)
    setups = []
    said: set[str] = set()
    with reusing():
        for point, trial in zip(points, trials, strict=True):
            try:
                with labelled(trial.folder, said):
                    setups.append(_set_up(_in_own_folder(point.config, trial), objective))
            except UserError as error:
                raise UserError(f"In the trial with {point}: {error}") from None
    refuse_repeats(points, [setup.job.config for setup in setups])

    entrants = []
    specs = padded_specs([setup.job for setup in setups])
    for point, trial, setup, spec in zip(points, trials, setups, specs, strict=True):
        padded = setup.with_assembly(dataclasses.replace(setup.assembly, spec=spec))
        ready = dataclasses.replace(padded, has_chosen_tokens=True)
        entrants.append(Entrant(trial, RunState(ready, point.config.recipe, trial.folder)))
    return entrants


def _in_own_folder(config: RunConfig, trial: Trial) -> RunConfig:
    """Only the best trial is uploaded, once all have ended."""
    changes: dict[str, object] = {"output_dir": f"{config.output_dir.rstrip('/')}/{trial.folder}"}
    if config.hub_model_id or config.push_to_hub:
        changes |= {"hub_model_id": None, "push_to_hub": None}
    if config.wandb_name:
        changes["wandb_name"] = f"{config.wandb_name}-{trial.folder}"
    if trial.status == "waiting" and config.overwrite_output_dir:  # what is there is another's
        changes["auto_resume_from_checkpoints"] = False
    return config.replace(**changes)


def _set_up(config: RunConfig, objective: TrainingObjective | None) -> Setup:
    config = with_auto_chosen(config, None, None)
    from_files = partial(set_up, model=None, params=None, tokenizer=None, objective=objective)
    setup = set_up_to_resume(config, from_files)
    setup.check_for_training()
    return with_chosen_tokens(setup, resume.candidates(config))


def record_of(entrants: Sequence[Entrant], folder: SweepFolder, halving: int | None) -> SweepRecord:
    """Returns the sweep's record, or refuses to go on with an earlier one that differs."""
    ranking = ranking_of([entrant.run.setup for entrant in entrants])
    if halving and not ranking.metric.startswith("eval_"):
        raise UserError("Halving compares evaluations. Set val_set_size or eval_tasks.")
    identities = from_all_hosts([_identity(x.run.setup, ranking.metric) for x in entrants])[0]
    for (trial, _), identity in zip(entrants, identities, strict=True):
        if trial.status != "waiting" and trial.identity != identity:
            raise UserError(
                f"The settings, the length or the data of {folder.path / trial.folder} have "
                f"changed since it started, as its run.json shows. {START_AGAIN}"
            )
        trial.identity = identity
    trials = sorted((x.trial for x in entrants), key=lambda x: (len(x.folder), x.folder))
    record = SweepRecord(trials, *ranking, halving=halving)
    if (earlier := folder.earlier) is None:
        return record
    if earlier.halving != halving or (halving and len(earlier.trials) != len(trials)):
        raise UserError(
            f"The sweep in {folder.path} has {len(earlier.trials)} trials, with halving: "
            f"{earlier.halving}. {START_AGAIN}"
        )
    return dataclasses.replace(record, rungs_decided=earlier.rungs_decided, teams=earlier.teams)


def _identity(setup: Setup, metric: str) -> str:
    job = setup.job
    anywhere = job.config.replace(output_dir="/")
    name = objective_name(job.objective)
    run = resume.run_identity(anywhere, setup.data.fingerprint, job.rows_per_update, name)
    facts = [run, setup.total_steps, metric, setup.evaluator.fingerprint(metric)]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
