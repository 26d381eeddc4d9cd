"""Evaluates several results on the same rows, and loads each base once."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from easydel_core.errors import UserError
from easydel_like.config.loading import ConfigSource, read_config
from easydel_like.config.schema import given_keys
from easydel_like.console import labelled
from easydel_like.evaluation.outcome import Evaluation
from easydel_like.hub.export_files import holds_export
from easydel_like.io.paths import as_path
from easydel_like.objectives.protocol import TrainingObjective
from easydel_like.outputs.opening import StoredResult
from easydel_like.outputs.result_keys import MEASURING_KEYS, Measurement
from easydel_like.runtime.reuse import reusing
from easydel_like.training.measuring import Subject, measurement_of, require_tasks

BASE = "base"
# An interval's units are the batches, so they are as small as they can be.
SMALL_BATCHES = {"eval_batch_size": 1, "eval_sample_packing": False}


def evaluate_each(
    sources: Sequence[ConfigSource],
    objective: TrainingObjective | None,
    keys: Mapping[str, Any],
    *,
    needs_tasks: bool,
) -> dict[str, Evaluation]:
    """Returns each result's evaluation, by name. The first that has a run says how to measure."""
    named = _named(sources)
    first = next((name for name, source in named.items() if _has_keys(source)), None)
    if first is None:
        first = next((name for name in named if name != BASE), BASE)
        lead = measurement_of(None, {**_model_keys(first, keys), **keys})
    else:
        lead = measurement_of(named[first], keys)
    require_tasks(lead.config, needs_tasks)
    if not lead.config.max_eval_steps:  # it counts batches
        small = {key: value for key, value in SMALL_BATCHES.items() if key not in keys}
        lead = lead._replace(config=lead.config.replace(**small))

    by_base: dict[str, dict[str, Measurement]] = defaultdict(dict)
    for name in sorted(named, key=lambda name: name != first):
        each = lead if name == first else _measured_like(lead, named[name], keys)
        by_base[each.result.files.location if _is_whole(each) else each.config.base_model][name] = (
            each
        )

    evaluations = {}
    leader = None
    said: set[str] = set()
    for group in by_base.values():
        with reusing():
            for name, (result, settings) in group.items():
                with labelled(name, said):
                    subject = Subject(result, settings, objective, leader)
                    evaluations[name] = subject.evaluate()
                leader = leader or subject
    return {name: evaluations[name] for name in named}


def _named(sources: Sequence[ConfigSource]) -> dict[str, ConfigSource]:
    names = [
        os.fspath(source) if isinstance(source, str | os.PathLike) else f"job {number}"
        for number, source in enumerate(sources, start=1)
    ]
    if not names or len(set(names)) < len(names):
        raise UserError(f"The results to compare are {names}. Give some, and each one once.")
    return dict(zip(names, sources, strict=True))


def _is_job(source: ConfigSource) -> bool:
    return not isinstance(source, str | os.PathLike) or os.path.isfile(as_path(source))


def _has_keys(source: ConfigSource) -> bool:
    """Whether it is a job, or a result that records its run."""
    if _is_job(source):
        return True
    return as_path(source).is_dir() and bool(StoredResult.find(source).run)  # type: ignore[arg-type]


def _is_whole(measurement: Measurement) -> bool:
    return not measurement.result.is_adapter and not measurement.result.manifest


def _model_keys(name: str, keys: Mapping[str, Any]) -> Mapping[str, Any]:
    return StoredResult.find(name).model_keys(keys)


def _measured_like(lead: Measurement, source: ConfigSource, keys: Mapping[str, Any]) -> Measurement:
    """Returns another result, with its own model's keys and the leader's way to measure."""
    if _is_job(source):
        raise UserError(
            "A job's file or keys say how all the results are measured, so give at most one, and "
            "before any run's folder."
        )
    name = os.fspath(source)  # type: ignore[arg-type]
    own: dict[str, Any] = {}
    if name == BASE and not holds_export(as_path(name)):
        own = _base_keys(lead)
        name = own["base_model"]
    result = StoredResult.find(name)
    given = given_keys(lead.config)
    common = {key: given[key] for key in given.keys() & (MEASURING_KEYS | keys.keys() | {"tools"})}
    common.pop("int8_matmul", None)  # it is the model's own
    if result.is_adapter and result.run.get("int8_matmul"):
        own["int8_matmul"] = True
    model = result.model_keys(keys) | own
    return Measurement(result, read_config(common | model, {}, needs_base=False))


def _base_keys(lead: Measurement) -> dict[str, Any]:
    """Returns the keys of the model that the leader's run started from."""
    keys: Mapping[str, Any] = lead.config.model_dump(include={"base_model", "revision_of_model"})
    if _is_whole(lead) and lead.result.run:
        keys = lead.result.run
    return {key: keys[key] for key in ("base_model", "revision_of_model")}
