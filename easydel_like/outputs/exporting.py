"""Writes a model as a PEFT adapter or as a Hugging Face model."""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from easydel_core import lora
from easydel_like.assembly.adapter_limits import changes_config
from easydel_like.assembly.assembly import Assembly
from easydel_like.assembly.lineage import as_exported
from easydel_like.assembly.metadata import ExportMetadata
from easydel_like.assembly.source import StoredBase
from easydel_like.assembly.tokenizer import TEMPLATE_FILE
from easydel_like.assembly.weights import TrainedOn, WatchedWeights, Weights
from easydel_like.config import RunConfig
from easydel_like.console import log
from easydel_like.hub import multimodal, peft
from easydel_like.hub.export_files import CARD, METADATA_FILE
from easydel_like.hub.merging import model_tensors
from easydel_like.hub.shards import NamedTensor, Tensors
from easydel_like.hub.tokenizer_files import portable
from easydel_like.hub.writing import write_folder
from easydel_like.io.durable import as_json
from easydel_like.methods import NAMES
from easydel_like.models.config import is_built_in
from easydel_like.models.multimodal import MultimodalConfig
from easydel_like.models.parameters import EMBEDDINGS
from easydel_like.outputs import storage
from easydel_like.reporting.model_card import model_card
from easydel_like.runtime.hosts import together

UNSERVED = (
    "vLLM and llama.cpp would leave out this adapter's {}. Serve the merged model, which a run "
    "writes to `merged/`, and `easydel-like export --merge` to any folder."
)
TEXT_ONLY = "It was trained on text alone. The base's other towers are unchanged."


class _Contents(NamedTuple):
    tensors: Tensors
    files: dict[str, bytes]
    notes: list[str]  # for the model card
    is_multimodal: bool


def export(
    assembly: Assembly,
    weights: Weights,
    folder: epath.Path,
    *,
    merge: bool = False,
    step: int | None = None,
    objective: str | None = None,
    results: Mapping[str, float | str | None] | None = None,
    trained_on: TrainedOn | None = None,
) -> None:
    """Writes the adapter, or the whole model with `merge` or where there is no PEFT adapter.

    Args:
      assembly: The model.
      weights: Its trained values. Frozen ones are read from the base's files again.
      folder: Where to write. The caller holds it.
      merge: Whether to merge an adapter into its base.
      step: How far the run had come.
      objective: The name of what it was trained to minimise, if that is known.
      results: Figures for the model card.
      trained_on: The base that a whole model must be made of. By default it is the assembly's.
    """
    is_adapter = assembly.exports_adapter(merge=merge)
    if is_adapter:
        contents = _adapter(assembly, weights)
    else:
        contents = _whole_model(assembly, weights, step, trained_on or assembly.trained_on)
    files = portable(assembly.files) | contents.files

    # Arrays that a user gave may have been cast, so their checksums say nothing of any files.
    names_its_base = is_adapter and assembly.source.given_params is None
    metadata = ExportMetadata.parse(json.loads(files[METADATA_FILE]), folder)
    metadata = dataclasses.replace(
        metadata,
        lineage=as_exported(metadata.lineage, step),
        step=step,
        base_checksums=(weights.base_checksums or None) if names_its_base else None,
    )
    files[METADATA_FILE] = as_json(metadata.to_dict())

    base = assembly.source.files
    model_type = assembly.spec.model.config.model_type
    card = model_card(
        assembly.config,
        base.name if base and base.is_hub else None,
        results or {},
        is_adapter=is_adapter,
        shows_merged=is_adapter and changes_config(assembly.config),
        is_chat=bool(assembly.assets.is_chat),
        is_multimodal=contents.is_multimodal,
        notes=contents.notes,
        lineage=metadata.lineage,
        objective_tag=objective if objective in NAMES.values() else None,
        is_reward_model=assembly.spec.arch.gives_score,
        pad_id=assembly.assets.token_ids.get("pad_token_id"),
        own_family=None if is_built_in(assembly.spec.model.config) else model_type,
    )
    is_shared = jax.process_count() > 1 and storage.probe(folder) is storage.Disks.SHARED
    write_folder(folder, contents.tensors, files | {CARD: card.encode()}, is_shared=is_shared)


def announce_saved(assembly: Assembly, folder: epath.Path, *, merge: bool = False) -> None:
    """Says what a folder now holds, and why, if that is not the adapter which was asked for."""
    kind = "adapter" if assembly.exports_adapter(merge=merge) else "model"
    log.info("Saved the %s to %s.", kind, folder)
    if not merge and assembly.obstacle_to_peft:
        log.info("The adapter is merged into it, since %s.", assembly.obstacle_to_peft)


def load_for_export(assembly: Assembly, trained: lora.Tensors | None) -> Weights:
    """Loads only what an export needs on the devices."""
    is_fresh = trained is None and assembly.source.adapter is None
    if assembly.spec.adaptation and is_fresh:  # new magnitudes and token rows come from the base
        return assembly.load()
    weights = assembly.load(trained=trained, with_frozen=False)
    if assembly.trained_on is None:
        return weights
    return dataclasses.replace(weights, base_checksums=assembly.trained_on.checksums)


def export_bytes(assembly: Assembly) -> int:
    """Returns the size of a run's exports."""
    spec = assembly.spec
    dtypes = _export_dtypes(assembly)
    sizes = {
        path: parameter.size * np.dtype(dtypes[path]).itemsize
        for path, parameter in spec.parameters.items()
    }
    stored = assembly.source.stored_base
    whole = sum(sizes.values()) + (stored.layout.untouched_bytes if stored else 0)
    merged = whole if assembly.config.merge_lora else 0
    if not assembly.exports_adapter():
        return whole + merged
    adapter = 4 * sum(tensor.size for tensor in spec.abstract.trained.values())
    carried = sum(sizes[path] for path in assembly.carried_paths)
    return adapter + carried + merged


def _keeps_dtypes(config: RunConfig) -> bool:
    return config.export_dtype == "auto" and config.bf16 is not False


def _export_dtypes(assembly: Assembly) -> Mapping[str, str]:
    config = assembly.config
    if _keeps_dtypes(config):
        return assembly.base_dtypes
    dtype = "float32" if config.export_dtype == "auto" else config.export_dtype
    return dict.fromkeys(assembly.spec.parameters, dtype)


def _adapter(assembly: Assembly, weights: Weights) -> _Contents:
    spec = assembly.spec
    source = assembly.source
    model = spec.model.config
    assert spec.adaptation is not None
    fields = peft.peft_config(spec.adapter_keys, spec.adaptation, spec.parameters, model)
    fields["base_model_name_or_path"] = source.location
    fields["revision"] = assembly.config.revision_of_model

    by_path = lora.named_weights(weights.params)
    tensors = peft.adapter_tensors(by_path, spec.adaptation, spec.parameters, model)
    if paths := assembly.carried_paths:
        base = source.base_weights(spec)
        carried = peft.carried_tensors(paths, base, spec.adaptation, model, spec.mesh)
        tensors = itertools.chain(tensors, carried)

    notes = []
    if isinstance(model, MultimodalConfig):
        fields = multimodal.fields_in_wrapped_names(fields, model)
        notes += [] if model.loads_tower else [TEXT_ONLY]
    if obstacle := assembly.obstacle_to_serving:
        notes.append(UNSERVED.format(obstacle))
    if spec.arch.vocab_size > source.base_config.vocab_size:
        notes.append(
            f"It adds tokens: resize the base model's embeddings to {spec.arch.vocab_size} before "
            "loading it."
        )
    return _Contents(
        Tensors.held(tensors), {peft.CONFIG: as_json(fields)}, notes, model.is_multimodal
    )


def _whole_model(
    assembly: Assembly, weights: Weights, step: int | None, trained_on: TrainedOn | None
) -> _Contents:
    spec = assembly.spec
    source = assembly.source
    stored = together(lambda: source.stored_base)
    followed = stored if source.export_needs_base else None
    dtypes = _export_dtypes(assembly)
    base = WatchedWeights(source.base_weights(spec)) if spec.frozen_paths else None
    by_path = lora.named_weights(weights.params)
    mappings = followed.layout.mappings if followed else spec.model.config.weight_mappings()
    has_trained = bool(step) or spec.adaptation is not None

    def restyle(tensors: Iterable[NamedTensor]) -> Iterable[NamedTensor]:
        if stored and _keeps_dtypes(assembly.config):
            tensors = stored.layout.with_stored_dtypes(tensors)
        return followed.layout.with_stored_names(tensors) if followed else tensors

    own = model_tensors(
        by_path,
        spec.formats,
        dtypes,
        spec.parameters,
        base,
        spec.mesh,
        mappings,
        restyle,
        has_trained=has_trained,
    )
    if base and trained_on:
        own = own._replace(values=_then_checked(own.values, base, trained_on, assembly.config))
    files = _model_files(assembly, dtypes[EMBEDDINGS], followed)
    if followed is None:
        return _Contents(own, files, notes=[], is_multimodal=False)

    is_multimodal = spec.model.config.is_multimodal
    notes = [TEXT_ONLY] if is_multimodal and not spec.arch.tower else []
    tensors = own.followed_by(followed.layout.untouched_tensors())
    return _Contents(tensors, files, notes, is_multimodal)


def _then_checked(
    values: Iterable[Any], base: WatchedWeights, trained_on: TrainedOn, config: RunConfig
) -> Iterator[Any]:
    """Refuses a wrong base after its last tensor, so that the export reads it only once."""
    yield from values
    trained_on.check(base.checksums, config.base_model)


def _model_files(assembly: Assembly, dtype: str, base: StoredBase | None) -> dict[str, bytes]:
    """Returns `config.json`, and the processor's files if the model is multimodal."""
    model = assembly.spec.model.config
    changes = model.exported_token_ids(assembly.assets.token_ids)
    changes |= {"dtype": dtype, "torch_dtype": dtype}
    fields = model.to_dict() | changes
    files = {}
    if isinstance(model, MultimodalConfig) and base:
        fields = model.within(together(base.files.json, "config.json"), changes)
        has_template = TEMPLATE_FILE in assembly.files
        files = together(multimodal.processor_files, base.files, has_template=has_template)
        files = {name: assembly.files.get(name, content) for name, content in files.items()}
    elif isinstance(model, MultimodalConfig):
        log.warning(
            "The export is the text model alone, of the type %s. To carry the vision tower too, "
            "export a checkpoint with --base-model.",
            model.text_type,
        )
    fields.pop("auto_map", None)  # it points to code that is not exported
    return files | {"config.json": as_json(fields)}
