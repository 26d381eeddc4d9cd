"""Opens whatever a user points at: a model, an adapter, a checkpoint or a run's output folder."""

import dataclasses
import json
import math
import os
import tempfile
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from etils import epath

from easydel_core.errors import UserError
from easydel_core.lora import Tensors
from easydel_like.assembly.assembly import Assembly, assemble
from easydel_like.assembly.assets import GENERATION_CONFIG, ModelAssets
from easydel_like.assembly.base import checked_overrides
from easydel_like.assembly.metadata import ExportMetadata
from easydel_like.assembly.resolving import resolve, without_master_weights
from easydel_like.assembly.source import BaseAddress, ModelSource
from easydel_like.assembly.stored_keys import (
    BASE_KEYS,
    CHECKPOINT_KEYS,
    LOCATION_KEYS,
    REFERENCE_KEYS,
    Keys,
    keys_of_adapter,
    restored,
)
from easydel_like.assembly.tokenizer import tokenizer_for
from easydel_like.assembly.weights import TrainedOn, Weights
from easydel_like.config import RunConfig
from easydel_like.config.loading import read_config
from easydel_like.console import log
from easydel_like.data.images.imager import IMAGE_KEYS
from easydel_like.hub import peft
from easydel_like.hub.export_files import METADATA_FILE, holds_export
from easydel_like.hub.files import ModelFiles
from easydel_like.io import migrations
from easydel_like.io.durable import json_object
from easydel_like.io.paths import as_path
from easydel_like.models.config import PretrainedConfig, config_from_dict
from easydel_like.outputs.checkpoint_folders import (
    ASSETS,
    MANIFEST,
    checkpoint_path,
    checkpoint_steps,
    is_in_parts,
)
from easydel_like.outputs.checkpoints import read_assets, read_manifest, restore_trained
from easydel_like.outputs.manifest import Manifest
from easydel_like.reporting.metrics_file import stream_metrics
from easydel_like.reporting.runs import RUN_FILE
from easydel_like.reporting.sweep_file import SWEEP_FILE, SweepRecord
from easydel_like.runtime.filesystems import stop_caching_listings
from easydel_like.runtime.hosts import require_agreement

# A checkpoint's model card shows these, and the names of its data.
CARD_KEYS = ("sequence_len", "learning_rate", "lr_scheduler")


class OpenedModel(NamedTuple):
    """A stored model. Only a checkpoint's trained tensors are on the devices yet."""

    assembly: Assembly
    trained: Tensors | None
    step: int | None  # how far its run had come
    objective: str | None = None  # only a checkpoint records it

    def load(self) -> Weights:
        return self.assembly.load(trained=self.trained)


@dataclasses.dataclass(frozen=True)
class StoredResult:
    """A model, an adapter or a checkpoint. It reads no weights until it is opened."""

    files: ModelFiles
    manifest: Manifest | None = None  # a checkpoint's

    @classmethod
    def find(cls, source: str | os.PathLike[str]) -> Self:
        """Returns what a folder or a hub id holds. In a run's folder, that is the newest result."""
        path = as_path(source)
        stop_caching_listings(path)
        if (path / SWEEP_FILE).exists() and not (path / RUN_FILE).exists():
            source = path = _best_trial(path)
            log.info("Using %s, which is the sweep's best trial.", path)
        steps = checkpoint_steps(path)
        if steps and steps[-1] > _exported_step(path):
            source = path = checkpoint_path(path, steps[-1])
            log.info("Using %s, which is the newest result there.", path)
        # On disks of their own, one host may hold the export and the others only checkpoints.
        require_agreement({"the newest result": path.name if is_in_parts(path) else None})
        is_named_so = path.is_dir() and path.name.startswith("checkpoint-")
        is_checkpoint = (path / MANIFEST).exists() or (is_named_so and not holds_export(path))
        return cls(ModelFiles(source), read_manifest(path) if is_checkpoint else None)

    @property
    def path(self) -> epath.Path:
        return as_path(self.files.name)

    @cached_property
    def is_adapter(self) -> bool:
        return self.manifest is None and self.files.find(peft.CONFIG) is not None

    @cached_property
    def run(self) -> Mapping[str, Any]:
        """All the keys of the run that wrote it, if it has them. Only `restored` may pick some."""
        if self.manifest:
            return {**self.manifest["config"], "base_model": self.manifest["base_location"]}
        return migrations.current_config(json_object(self.path / RUN_FILE).get("config", {}))

    @cached_property
    def _metadata(self) -> ExportMetadata:
        return ExportMetadata.read(ModelFiles(self.path / ASSETS) if self.manifest else self.files)

    def model_keys(self, given: Mapping[str, Any]) -> Keys:
        """Returns the keys that make its model, but for those that the user has `given`."""
        if self.manifest:
            return restored(self.run, CHECKPOINT_KEYS, given)
        if not self.is_adapter:
            return {"base_model": self.files.name}
        keys = keys_of_adapter(self.files, given)
        if not keys.get("base_model") and not given.get("base_model"):
            raise UserError(
                f"The adapter {self.files.name} does not name its base model. Give it with "
                "--base-model."
            )
        return keys | {"adapter": "lora", "lora_model_dir": self.files.name}

    def reference_keys(self, config: RunConfig) -> Keys:
        """Returns the keys of what its run compared it with, or of that run's first weights."""
        keys = restored(self._metadata.reference or self.run, REFERENCE_KEYS, {})
        if self.is_adapter or self.manifest:  # `config` has the base, wherever it is now
            keys |= config.model_dump(include={*LOCATION_KEYS, *BASE_KEYS})
        return keys if keys.get("base_model") or keys.get("ref_model") else {}

    def open(self, config: RunConfig, *, for_inference: bool = False) -> OpenedModel:
        """Opens it with a configuration that has its `model_keys`.

        With `for_inference`, a whole model may be held in the dtype that it computes in.
        """
        if self.manifest:
            return _open_checkpoint(self.path, self.manifest, config)
        assembly = assemble(without_master_weights(config) if for_inference else config)
        if self._metadata.reference or self.run.get("rl"):
            assembly = dataclasses.replace(assembly, reference=self.reference_keys(config))
        if self.is_adapter and assembly.trained_on is None:
            assembly = dataclasses.replace(assembly, trained_on=_base_in_checkpoints(self.path))
        return OpenedModel(assembly, trained=None, step=self._metadata.step)


def open_model(
    source: str | os.PathLike[str], *, for_inference: bool = False, **given: Any
) -> OpenedModel:
    """Opens a model, an adapter, a checkpoint, or the newest result in a run's folder.

    Args:
      source: A folder or a hub id.
      for_inference: Whether a whole model may be held in the dtype that it computes in.
      **given: Keys of the run configuration.
    """
    result = StoredResult.find(source)
    keys = {"sequence_len": 2} | result.model_keys(given)
    if result.manifest:
        keys |= {key: result.run[key] for key in CARD_KEYS}
        keys["datasets"] = [{"path": x["path"]} for x in result.run["datasets"] if x.get("path")]
    return result.open(read_config(keys, given, needs_base=False), for_inference=for_inference)


def _best_trial(folder: epath.Path) -> epath.Path:
    best = SweepRecord.parse((folder / SWEEP_FILE).read_bytes(), folder / SWEEP_FILE).best
    if best is None:
        raise UserError(f"No trial of the sweep in {folder} has finished. Name one's folder.")
    return folder / best.folder


def _base_in_checkpoints(folder: epath.Path) -> TrainedOn | None:
    steps = checkpoint_steps(folder)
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


def _open_checkpoint(path: epath.Path, manifest: Manifest, config: RunConfig) -> OpenedModel:
    base = config_from_dict(manifest["base_config"])
    applied = manifest["config"]["overrides_of_model_config"]
    added = checked_overrides(base, config.overrides_of_model_config, applied)
    base = base.replace(**added)
    config, spec = resolve(
        config.replace(overrides_of_model_config=applied | added),
        base.replace(vocab_size=manifest["vocab_size"]),
    )
    address = BaseAddress(config.base_model, config.revision_of_model)
    needs_base = manifest["export_needs_base"] or (base.is_multimodal and bool(config.base_model))
    source = ModelSource(
        base,
        _base_files(path, config) if spec.frozen_paths else None,
        adapter=_carrying_adapter(path, manifest),
        stored_dtypes=manifest["base_dtypes"],
        export_base=address if needs_base else None,
        is_altered=manifest["base_differs_from_files"],
    )
    files = read_assets(path, manifest)
    assembly = Assembly(
        config,
        spec,
        source,
        _assets_in(files, base, path, config),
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


def _carrying_adapter(checkpoint: epath.Path, manifest: Manifest) -> ModelFiles | None:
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


def _assets_in(
    files: Mapping[str, bytes], base: PretrainedConfig, origin: object, run: RunConfig
) -> ModelAssets:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        keys = run.model_dump(include={"trust_remote_code", *IMAGE_KEYS})
        config = RunConfig(base_model=folder, **keys)
        tokenizer = tokenizer_for(config, base).tokenizer
    metadata = ExportMetadata.parse(json.loads(files[METADATA_FILE]), origin)
    return ModelAssets(
        tokenizer,
        json.loads(files[GENERATION_CONFIG]),
        is_chat=metadata.chat,
        chat_template_kwargs=metadata.chat_template_kwargs,
        token_ids=metadata.token_ids,
    )
