"""Puts a model's spec, source and assets together from a run configuration."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from easydel_core.errors import UserError
from easydel_core.lora import Tensors, Tree
from easydel_like.assembly import weights
from easydel_like.assembly.adapter_limits import obstacle_to_peft, obstacle_to_serving
from easydel_like.assembly.assets import GENERATION_CONFIG, ModelAssets
from easydel_like.assembly.base import open_base
from easydel_like.assembly.lineage import Stage, lineage_of, stage_of
from easydel_like.assembly.metadata import ExportMetadata
from easydel_like.assembly.resolving import resolve, with_tokens
from easydel_like.assembly.source import ModelSource
from easydel_like.assembly.spec import ModelSpec
from easydel_like.assembly.stored_keys import (
    BASE_KEYS,
    LOCATION_KEYS,
    REFERENCE_KEYS,
    keys_of_adapter,
    restored,
)
from easydel_like.assembly.tokenizer import tokenizer_for, tokenizer_source
from easydel_like.assembly.untrained_tokens import with_tokens_at_mean
from easydel_like.assembly.weights import TrainedOn, Weights
from easydel_like.config import RunConfig
from easydel_like.config.resolved import ResolvedConfig
from easydel_like.console import log
from easydel_like.data.images.imager import imager_of
from easydel_like.data.tokenizer import Tokenizer, scoring_pad_id
from easydel_like.hub import multimodal
from easydel_like.hub.export_files import METADATA_FILE, RECIPE
from easydel_like.hub.files import ModelFiles
from easydel_like.hub.tokenizer_files import tokenizer_files
from easydel_like.io.durable import as_json
from easydel_like.models.config import PretrainedConfig, as_id_list
from easydel_like.models.multimodal import MultimodalConfig
from easydel_like.runtime.reuse import reused


@dataclasses.dataclass(frozen=True)
class Assembly:
    """All that is known of a model before its weights are read."""

    config: ResolvedConfig
    spec: ModelSpec
    source: ModelSource
    assets: ModelAssets
    trained_on: TrainedOn | None = None  # the base of the adapter or checkpoint that it comes from
    has_given_tokenizer: bool = False
    stored_files: Mapping[str, bytes] | None = None  # a checkpoint's copy of `files`
    # The ids that start at the mean of the other tokens' vectors, by the table's path.
    reset_tokens: Mapping[str, list[int]] = dataclasses.field(default_factory=dict)
    reference: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # its keys, to export
    lineage: Sequence[Stage] = ()

    def load(self, *, trained: Tensors | None = None, with_frozen: bool = True) -> Weights:
        """Reads the weights, as `weights.load` does, and checks that the base is the right one."""
        loaded = weights.load(self.spec, self.source, trained=trained, with_frozen=with_frozen)
        if self.trained_on:
            self.trained_on.check(loaded.base_checksums, self.config.base_model)
        if self.reset_tokens and trained is None:
            base = self.source.base_weights(self.spec)
            reset = with_tokens_at_mean(loaded.trained, self.reset_tokens, self.spec, base)
            return dataclasses.replace(loaded, trained=reset)
        return loaded

    def with_trainable_tokens(self, indices: list[int] | dict[str, list[int]]) -> Self:
        """Returns the same model, with `peft_trainable_token_indices` set."""
        config = ResolvedConfig.of(self.config, peft_trainable_token_indices=indices)
        spec = with_tokens(self.spec, config)
        return dataclasses.replace(self, config=config, spec=spec).servable()

    def to_be_trained(self, method: str, data_fingerprint: str | None = None) -> Self:
        """Returns the same model, with this run at the end of its lineage."""
        stage = stage_of(self.config.model_dump(mode="json"), method, data_fingerprint)
        return dataclasses.replace(self, lineage=[*self.lineage, stage])

    def servable(self) -> Self:
        """Returns the same model, with `merge_lora` set if it is unset and a server needs it."""
        if "merge_lora" in self.config.model_fields_set or not self.obstacle_to_serving:
            return self
        if self.obstacle_to_peft:  # the result is a whole model already
            return self
        return dataclasses.replace(self, config=ResolvedConfig.of(self.config, merge_lora=True))

    @property
    def obstacle_to_serving(self) -> str | None:
        return obstacle_to_serving(self.config, self.spec, self.source)

    def exports_adapter(self, *, merge: bool = False) -> bool:
        """Whether an export is a PEFT adapter, and not a whole model. All hosts call it."""
        return self.spec.adaptation is not None and not merge and not self.obstacle_to_peft

    # These are kept, so that a run can export after the files that it started from have gone.

    @cached_property
    def obstacle_to_peft(self) -> str | None:
        if self.base_differs_from_files:
            return "its base was given in memory, and is not stored"
        return obstacle_to_peft(self.spec)

    @cached_property
    def base_differs_from_files(self) -> bool:
        """Whether an adapter's base is not the stored one. Every host must ask together."""
        return self.spec.adaptation is not None and self.source.differs_from_files(self.spec.mesh)

    @cached_property
    def base_dtypes(self) -> Mapping[str, str]:
        """The dtype that the base stores each weight in, by path."""
        return self.source.base_dtypes(self.spec)

    @cached_property
    def carried_paths(self) -> list[str]:
        """The frozen weights that the starting adapter replaces."""
        return self.source.carried_paths(self.spec)

    @cached_property
    def files(self) -> Mapping[str, bytes]:
        """The small files that go with every export and checkpoint, by name."""
        if self.stored_files is not None:
            return self.stored_files
        assets = self.assets
        metadata = ExportMetadata(
            chat=assets.is_chat,
            chat_template_kwargs=assets.chat_template_kwargs,
            token_ids=assets.token_ids,
            config=self.config.model_dump(include={"adapter", *BASE_KEYS}),
            reference=self.reference,
            lineage=self.lineage,
        )
        files = {
            GENERATION_CONFIG: as_json(assets.generation_config),
            METADATA_FILE: as_json(metadata.to_dict()),
        }
        if self.config.recipe:
            files[RECIPE] = self.config.recipe.encode()
        if assets.tokenizer is not None:
            key = ("tokenizer's files", id(assets.tokenizer))
            files |= reused(key, self._tokenizer_files)
        return files | self._processor_files()

    def _processor_files(self) -> dict[str, bytes]:
        """A run on text alone has none, unless the base's would be the wrong ones."""
        imager = imager_of(self.assets.tokenizer)
        if imager is None or self.source.files is None:
            return {}
        settings = json.loads(imager.settings)
        if not self.spec.arch.tower and settings == multimodal.image_settings(self.source.files):
            return {}
        return multimodal.processor_files_with(self.source.files, settings)

    def _tokenizer_files(self) -> dict[str, bytes]:
        config = self.config
        tokenizer = self.assets.tokenizer
        source = tokenizer_source(config, tokenizer if self.has_given_tokenizer else None)
        may_differ = config.special_tokens or config.tokens or self.has_given_tokenizer
        return tokenizer_files(tokenizer, source, has_same_tokens=not may_differ)


def assemble(
    config: RunConfig,
    model: PretrainedConfig | None = None,
    params: Tree = None,
    tokenizer: Tokenizer | None = None,
) -> Assembly:
    """Reads everything about a model but its weights.

    Args:
      config: Names the base and the adapter, and says how they are held.
      model: Stands in for the base's config.json.
      params: Stand in for the base's weights.
      tokenizer: Stands in for the base's tokenizer. It is copied.
    """
    keys, files, base = open_base(config, model)
    config = config.replace(**keys)
    if files is None and params is None:
        raise UserError("base_model is missing. Add it, or give params too.")
    adapter = ModelFiles(config.lora_model_dir) if config.lora_model_dir else None
    is_altered = bool(config.adapter and model and files and not _describes(files, model))
    source = ModelSource(base, files, params, adapter, is_altered=is_altered)
    # Without data, a whole model's prompts are written as those of its own run were.
    described = adapter or (None if config.datasets else files)
    metadata = ExportMetadata.read(described) if described else ExportMetadata()
    if isinstance(base, MultimodalConfig):
        if not base.loads_tower:
            log.info("This is a multimodal checkpoint. For text, only its text model is loaded.")
        if adapter:
            multimodal.warn_of_adapted_towers(adapter, base)

    loaded = tokenizer_for(config, base, tokenizer)
    resolved, spec = resolve(config, base, grown_vocabulary=loaded.grown_length)
    trained_on = None
    if adapter and metadata.base_checksums:
        # A user may choose another base on purpose. The adapter's own must not have changed.
        named = keys_of_adapter(adapter, {})
        is_own = [*map(named.get, LOCATION_KEYS)] == [source.location, config.revision_of_model]
        carried = source.carried_paths(spec)  # those are the adapter's, and not the base's
        checksums = {path: x for path, x in metadata.base_checksums.items() if path not in carried}
        trained_on = TrainedOn(checksums, adapter.name, is_binding=is_own)
    assets = _assets(config, source, loaded.tokenizer, metadata)
    reference = _reference_keys(resolved, source) if config.rl or config.ref_model else {}
    is_given = tokenizer is not None
    lineage = lineage_of(adapter) or lineage_of(files)
    return Assembly(
        resolved, spec, source, assets, trained_on, is_given, reference=reference, lineage=lineage
    )


def _describes(files: ModelFiles, model: PretrainedConfig) -> bool:
    """Whether a config that was given in memory makes the model that the files' own does."""
    try:
        return files.model_config().architecture() == model.architecture()
    except UserError:
        return False


def _reference_keys(config: RunConfig, source: ModelSource) -> dict[str, Any]:
    """Returns the keys that make the run's reference again, from any working directory."""
    keys: dict[str, Any] = config.model_dump(mode="json") | {"base_model": source.location}
    for key in filter(keys.get, ("lora_model_dir", "ref_model")):
        keys[key] = os.path.abspath(keys[key]) if os.path.isdir(keys[key]) else keys[key]
    return restored(keys, REFERENCE_KEYS, {})


def _assets(
    config: RunConfig, source: ModelSource, tokenizer: Tokenizer | None, stored: ExportMetadata
) -> ModelAssets:
    generation: dict[str, object] = {}
    for files in filter(None, (source.files, source.adapter)):
        generation |= files.json(GENERATION_CONFIG, optional=True)
    changed = {"bos_token", "eos_token"} & config.special_tokens.keys()
    token_ids = {f"{token}_id": getattr(tokenizer, f"{token}_id") for token in changed}
    if config.reward_model and tokenizer is not None:  # transformers finds a text's end by it
        token_ids["pad_token_id"] = scoring_pad_id(tokenizer)
    assets = ModelAssets(
        tokenizer,
        generation,
        is_chat=stored.chat,
        chat_template_kwargs=stored.chat_template_kwargs,
        token_ids={**stored.token_ids, **token_ids},
    )
    of_model = as_id_list(source.base_config.eos_token_id)
    of_tokenizer = as_id_list(getattr(tokenizer, "eos_token_id", None))
    return assets.with_stop_ids([*of_model, *of_tokenizer])
