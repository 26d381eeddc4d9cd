"""What a checkpoint records about its run. docs/guides/checkpoints.md describes each key."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from easydel_like import __version__
from easydel_like.assembly.assembly import Assembly
from easydel_like.config import RunConfig
from easydel_like.methods import NAMES
from easydel_like.objectives.protocol import TrainingObjective
from easydel_like.step.job import Job

Manifest = Mapping[str, Any]


class DataFingerprints(NamedTuple):
    training: str
    evaluation: str | None  # of what the followed metric is measured on


def objective_name(objective: TrainingObjective) -> str:
    """Returns the name under which checkpoints record an objective."""
    return NAMES.get(type(objective), type(objective).__qualname__)


def run_facts(
    config: RunConfig,
    assembly: Assembly,
    job: Job,
    total_steps: int,
    fingerprints: DataFingerprints,
) -> Manifest:
    """Returns the part of a manifest that is the same in all of a run's checkpoints."""
    source = assembly.source
    carries = source.adapter is not None and assembly.carried_paths
    return {
        "library_version": __version__,
        "config": config.model_dump(mode="json"),
        "objective": objective_name(job.objective),
        "total_steps": total_steps,
        "rows_per_update": job.rows_per_update,
        "data_fingerprint": fingerprints.training,
        "evaluation_fingerprint": fingerprints.evaluation,
        "vocab_size": assembly.spec.arch.vocab_size,
        "base_config": source.base_config.as_given(),
        "base_location": source.location,
        "base_dtypes": assembly.base_dtypes,
        "export_needs_base": source.export_needs_base,
        "base_is_given": source.given_params is not None,
        "base_differs_from_files": assembly.base_differs_from_files,
        "carried_from": source.adapter.location if source.adapter and carries else None,
    }
