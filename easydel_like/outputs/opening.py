"""Opens whatever a user points at: a model, an adapter, a checkpoint or a run's output folder."""

import dataclasses
import json
import math
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from etils import epath

from easydel_core.errors import UserError
from easydel_core.lora import Tensors
from easydel_like.assembly.assembly import Assembly, assemble
from easydel_like.assembly.assets import GENERATION_CONFIG, ModelAssets
from easydel_like.assembly.metadata import ExportMetadata
from easydel_like.assembly.resolving import resolve, without_master_weights
from easydel_like.assembly.source import BaseAddress, ModelSource
from easydel_like.assembly.spec import ModelSpec
from easydel_like.assembly.tokenizer import tokenizer_for
from easydel_like.assembly.weights import TrainedOn, Weights
from easydel_like.config import RunConfig, load_config, schema
from easydel_like.console import log
from easydel_like.hub import peft
from easydel_like.hub.export_files import METADATA_FILE, holds_export
from easydel_like.hub.files import ModelFiles
from easydel_like.io import migrations
from easydel_like.io.paths import as_path
from easydel_like.models.config import PretrainedConfig, config_from_dict
from easydel_like.outputs.checkpoint_folders import MANIFEST, checkpoint_path, checkpoint_steps
from easydel_like.outputs.checkpoints import read_assets, read_manifest, restore_trained
from easydel_like.outputs.manifest import Manifest
from easydel_like.reporting.metrics_file import stream_metrics
from easydel_like.runtime.filesystems import stop_caching_listings

# The keys of a checkpoint's run that make its model, and those that the model card shows.
MODEL_KEYS = {
    *schema.ModelKeys.model_fields,
    *schema.AdapterKeys.model_fields,
    "export_dtype",
    "reward_model",
}
CARD_KEYS = {"sequence_len", "datasets", "learning_rate", "lr_scheduler"}


class OpenedModel(NamedTuple):
    """A stored model. Only a checkpoint's trained tensors are on the devices yet."""

    assembly: Assembly
    trained: Tensors | None
    step: int | None  # how far its run had come
    objective: str | None = None  # only a checkpoint records it

    def load(self) -> Weights:
        return self.assembly.load(trained=self.trained)


def open_model(
    source: str | os.PathLike[str], *, for_inference: bool = False, **overrides: Any
) -> OpenedModel:
    """Opens a model, an adapter, a checkpoint, or the newest result in a run's folder.

    Args:
      source: A folder or a hub id.
      for_inference: Whether a whole model may be held in the dtype that it computes in.
      **overrides: Keys of the run configuration.
    """
    path = as_path(source)
    stop_caching_listings(path)
    steps = checkpoint_steps(path)
    if steps and steps[-1] > _exported_step(path):
        path = checkpoint_path(path, steps[-1])
        log.info("Using %s, which is the newest result there.", path)
    is_named_so = path.is_dir() and path.name.startswith("checkpoint-") and not holds_export(path)
    if (path / MANIFEST).exists() or is_named_so:
        return _open_checkpoint(path, overrides)

    files = ModelFiles(source)
    metadata = ExportMetadata.read(files)
    keys = {"base_model": files.name, "sequence_len": 2}
    if files.find(peft.CONFIG):
        keys |= _keys_of_adapter(files, metadata)
        if not (keys | overrides)["base_model"]:
            raise UserError(
                f"The adapter {files.name} does not name its base model. Give it with --base-model."
            )
    config = load_config(keys, **overrides)
    assembly = assemble(without_master_weights(config) if for_inference else config)
    assets = dataclasses.replace(
        assembly.assets,
        is_chat=metadata.chat,
        chat_template_kwargs=metadata.chat_template_kwargs,
        token_ids={**metadata.token_ids, **assembly.assets.token_ids},
    )
    trained_on = assembly.trained_on
    if assembly.source.adapter and trained_on is None:
        trained_on = _base_in_checkpoints(path, steps)
    assembly = dataclasses.replace(assembly, assets=assets, trained_on=trained_on)
    return OpenedModel(assembly, trained=None, step=metadata.step)


def _keys_of_adapter(files: ModelFiles, metadata: ExportMetadata) -> dict[str, Any]:
    adapter = files.json(peft.CONFIG)
    return {
        "adapter": "lora",
        "lora_model_dir": files.name,
        **metadata.config,
        "base_model": adapter.get("base_model_name_or_path"),
        "revision_of_model": adapter.get("revision"),
    }


def _base_in_checkpoints(folder: epath.Path, steps: list[int]) -> TrainedOn | None:
    """Returns what a run's checkpoints know of its base, which the first release's exports lack."""
    checksums = steps and migrations.base_checksums_beside(checkpoint_path(folder, steps[-1]))
    return TrainedOn(checksums, str(folder), is_binding=False) if checksums else None


def _exported_step(folder: epath.Path) -> float:
    """Returns how far the run had come at its export, which a resume may have left behind."""
    if not holds_export(folder):
        return -1
    step = ExportMetadata.read(ModelFiles(folder)).step
    if not step or migrations.is_final_export(folder, step, stream_metrics(folder)):
        return math.inf
    return step


def _open_checkpoint(path: epath.Path, overrides: Mapping[str, Any]) -> OpenedModel:
    manifest = read_manifest(path)
    stored = {key: x for key, x in manifest["config"].items() if key in MODEL_KEYS | CARD_KEYS}
    stored["base_model"] = manifest["base_location"] or ""
    stored["lora_model_dir"] = None
    named = (entry for entry in stored["datasets"] if entry.get("path"))
    stored["datasets"] = [entry | {"transform": None} for entry in named]  # it would need `rl`
    base = config_from_dict(manifest["base_config"])
    config, spec = resolve(
        load_config(RunConfig(**stored), **overrides),
        base.replace(vocab_size=manifest["vocab_size"]),
    )
    address = BaseAddress(config.base_model, config.revision_of_model)
    # Without a record, as in the first release, a text model is exported alone unless told more.
    is_named = base.is_multimodal and "base_model" in overrides
    needs_base = manifest.get("export_needs_base") or is_named
    source = ModelSource(
        base,
        _base_files(path, config) if spec.frozen_paths else None,
        adapter=_carrying_adapter(path, manifest, spec, base),
        stored_dtypes=manifest["base_dtypes"],
        export_base=address if needs_base else None,
    )
    files = read_assets(path, manifest)
    assembly = Assembly(
        config,
        spec,
        source,
        _assets_in(files, base, path),
        trained_on=TrainedOn(manifest["base_checksums"], str(path)),
        stored_files=files,
    )
    trained = restore_trained(path, manifest, spec.abstract.trained)
    return OpenedModel(assembly, trained, manifest["step"], manifest["objective"])


def _base_files(checkpoint: epath.Path, config: RunConfig) -> ModelFiles | None:
    try:
        return (
            ModelFiles(config.base_model, config.revision_of_model) if config.base_model else None
        )
    except UserError as error:
        raise UserError(
            f"{error} If the base model of {checkpoint} has moved, give it with --base-model."
        ) from None


def _carrying_adapter(
    checkpoint: epath.Path, manifest: Manifest, spec: ModelSpec, base: PretrainedConfig
) -> ModelFiles | None:
    """Returns the adapter that the run started from, if frozen tensors came from it."""
    location = manifest["carried_from"]
    if location is None:
        return None
    try:
        files = ModelFiles(location)
        files.require(peft.WEIGHTS)
    except UserError as error:
        raise UserError(
            f"{checkpoint} needs the frozen tensors of the adapter that its run started from. "
            f"Put that back at {location}. {error}"
        ) from None
    return files


def _assets_in(files: Mapping[str, bytes], base: PretrainedConfig, origin: object) -> ModelAssets:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        tokenizer = tokenizer_for(RunConfig(base_model=folder), base).tokenizer
    metadata = ExportMetadata.parse(json.loads(files[METADATA_FILE]), origin)
    return ModelAssets(
        tokenizer,
        json.loads(files[GENERATION_CONFIG]),
        is_chat=metadata.chat,
        chat_template_kwargs=metadata.chat_template_kwargs,
        token_ids=metadata.token_ids,
    )
