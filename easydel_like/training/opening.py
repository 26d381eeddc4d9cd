"""Opens whatever a user points at: a model, an adapter, a checkpoint or a run's output folder."""

import json
import math
import os
import tempfile
from pathlib import Path
from typing import Any

import jax
from etils import epath

from easydel_core.errors import UserError
from easydel_like.config import RunConfig, load_config, schema
from easydel_like.console import log
from easydel_like.hub import peft
from easydel_like.hub.durable import json_object
from easydel_like.hub.files import ModelFiles, as_path
from easydel_like.hub.writing import USAGE, holds_export
from easydel_like.models.config import config_from_dict
from easydel_like.reporting.metrics_file import stream_metrics
from easydel_like.reporting.runs import RUN_FILE
from easydel_like.training.checkpoint_folders import MANIFEST, checkpoint_path, checkpoint_steps
from easydel_like.training.job import make_job
from easydel_like.training.resume import FIRST_RELEASE
from easydel_like.training.step import TrainState
from easydel_like.training.storage import stop_caching_listings
from easydel_like.training.tuned import GENERATION_CONFIG, TunedModel, tokenizer_for


def open_model(source: str | os.PathLike[str], *, for_inference: bool = False, **overrides: Any) -> TunedModel:
    """`overrides` are keys of the run configuration. The weights are loaded when they are first needed."""
    path = as_path(source)
    stop_caching_listings(path)
    if (steps := checkpoint_steps(path)) and steps[-1] > _exported_step(path):
        path = checkpoint_path(path, steps[-1])
        log.info("Using %s, which is the newest result there.", path)
    if (path / MANIFEST).exists() or (path.is_dir() and path.name.startswith("checkpoint-") and not holds_export(path)):
        return _open_checkpoint(path, overrides)
    files = ModelFiles(source)
    usage, keys = _usage(files), {"base_model": files.name, "sequence_len": 2}
    if files.find(peft.CONFIG):
        adapter = files.json(peft.CONFIG)
        keys |= {"adapter": "lora", "lora_model_dir": files.name} | keys_of_adapter(files)
        keys |= {"base_model": adapter.get("base_model_name_or_path"), "revision_of_model": adapter.get("revision")}
        if not (keys | overrides)["base_model"]:
            raise UserError(f"The adapter {files.name} does not name its base model. Give it with --base-model.")
    config = load_config(keys, **overrides)
    tuned = TunedModel.describe(without_master_weights(config) if for_inference else config)
    tuned.generation_config |= files.json(GENERATION_CONFIG, optional=True)
    tuned.add_stop_ids([])
    tuned.chat, tuned.token_ids = usage.get("chat"), usage.get("token_ids", {}) | tuned.token_ids
    tuned.step = usage.get("step")
    return tuned


def keys_of_adapter(files: ModelFiles) -> dict[str, Any]:
    """What makes an adapter the model that was trained, beyond its PEFT config."""
    tokenizer = {"tokenizer_config": files.name} if files.find("tokenizer_config.json") else {}
    return _usage(files).get("config", {}) | tokenizer


def without_master_weights(config: RunConfig) -> RunConfig:
    """Where nothing is trained, a whole model need not be held in float32 to compute in bfloat16."""
    is_bf16 = jax.default_backend() != "cpu" if config.bf16 == "auto" else config.bf16
    return config.replace(param_dtype="bfloat16") if is_bf16 and not config.adapter else config


def _usage(files: ModelFiles) -> dict[str, Any]:
    usage = files.json(USAGE, optional=True)
    if usage.get("format_version", 1) != 1:
        raise UserError(f"{files.name} was written by a newer release. Upgrade easydel-like.")
    return usage


def _exported_step(folder: epath.Path) -> float:
    """Returns how far the run had come at its export, which a resume may have left behind."""
    if not holds_export(folder):
        return -1
    step = _usage(ModelFiles(folder)).get("step") or math.inf
    if json_object(folder / RUN_FILE).get("library_version") == FIRST_RELEASE and step < math.inf:
        # That release recorded the last logged step. Each resume rewrites the run's file.
        is_of_last_attempt = (folder / USAGE).stat().mtime >= (folder / RUN_FILE).stat().mtime
        if is_of_last_attempt and all(line["step"] <= step for line in stream_metrics(folder)):
            return math.inf
    return step


def _open_checkpoint(path: epath.Path, overrides: dict[str, Any]) -> TunedModel:
    from easydel_like.training.checkpoints import read_assets, read_manifest, restore

    manifest = read_manifest(path)
    kept = {*schema.ModelKeys.model_fields, *schema.AdapterKeys.model_fields, "export_dtype", "sequence_len"}
    kept |= {"datasets", "learning_rate", "lr_scheduler"}  # for the model card
    stored = {key: value for key, value in manifest["config"].items() if key in kept}
    stored |= {"base_model": manifest["base_location"] or "", "lora_model_dir": None}
    stored["datasets"] = [entry for entry in stored["datasets"] if entry.get("path")]  # data in memory is not stored
    config = load_config(RunConfig(**stored), **overrides)
    base, assets = config_from_dict(manifest["base_config"]), read_assets(path, manifest)
    job = make_job(config, base.replace(vocab_size=manifest["vocab_size"]))
    has_base = job.adaptation and config.base_model
    try:
        files = ModelFiles(config.base_model, config.revision_of_model) if has_base else None
    except UserError as error:
        raise UserError(f"{error} If the base model of {path} has moved, give it with --base-model.") from None
    tuned = TunedModel(job, _tokenizer_in(assets, base), base, files, None, json.loads(assets[GENERATION_CONFIG]))
    tuned.__dict__["assets"], tuned.stored_dtypes = assets, manifest["base_dtypes"]
    usage, tuned.expected_checksums = json.loads(assets[USAGE]), (manifest["base_checksums"], path)
    tuned.chat, tuned.token_ids = usage["chat"], usage["token_ids"]
    tuned.step = manifest["step"]
    tuned.trained = restore(path, manifest, TrainState(None, job.abstract[0], None)).trained  # type: ignore[arg-type]
    return tuned


def _tokenizer_in(assets: dict[str, bytes], base: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in assets.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        return tokenizer_for(RunConfig(base_model=folder), base)[0]
