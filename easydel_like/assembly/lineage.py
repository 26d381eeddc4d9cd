"""Where a result comes from: a stage for each run that led to it, oldest first.

docs/reference/formats.md describes a stage's fields. They get published, so they name no folder.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from easydel_like.hub.export_files import METADATA_FILE
from easydel_like.hub.files import ModelFiles
from easydel_like.reporting.model_card import public_name
from easydel_like.reporting.runs import RUN_FILE

Stage = Mapping[str, Any]
MODEL_KEYS = ("base_model", "revision_of_model", "lora_model_dir", "ref_model", "teacher_model")


def stage_of(keys: Mapping[str, Any], method: str | None, data_fingerprint: str | None) -> Stage:
    """Returns the stage of a run with these keys. It gets its `steps` when it is exported."""
    models = {key: public_name(keys[key]) for key in MODEL_KEYS if keys.get(key)}
    data = [
        {key: entry[key] for key in ("name", "split", "revision") if entry.get(key)}
        | {"path": public_name(entry["path"]) if entry.get("path") else None}
        for entry in keys.get("datasets", ())
    ]
    return {
        "method": method,
        "adapter": keys.get("adapter"),
        **models,
        "data": data,
        "data_fingerprint": data_fingerprint,
    }


def lineage_of(files: ModelFiles | None) -> list[Stage]:
    """Returns the stages that made a model or an adapter. One from elsewhere has none."""
    stored = files.json(METADATA_FILE, optional=True) if files else {}
    if files is None or "lineage" in stored or not stored.get("step"):
        return list(stored.get("lineage", ()))
    # An earlier release recorded only its run's keys, beside the export.
    run = files.json(RUN_FILE, optional=True)
    method = run.get("header", {}).get("Objective", "").partition(";")[0] or None
    return [{**stage_of(run.get("config", {}), method, None), "steps": stored["step"]}]


def as_exported(lineage: Sequence[Stage], step: int | None) -> list[Stage]:
    """Gives the last stage its steps, or drops it if its run has made none."""
    return [
        {**stage, "steps": stage.get("steps", step)}
        for stage in lineage
        if stage.get("steps", step)
    ]
