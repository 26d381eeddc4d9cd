"""Writes a model as a PEFT adapter or as a Hugging Face model."""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import numpy as np
from etils import epath

from easydel_core.lora import Tensors, named_weights
from easydel_like.assembly.assembly import Assembly
from easydel_like.assembly.metadata import ExportMetadata
from easydel_like.assembly.weights import Weights, read_base_checksums
from easydel_like.hub import peft
from easydel_like.hub.export_files import CARD, METADATA_FILE
from easydel_like.hub.merging import model_tensors
from easydel_like.hub.tokenizer_files import portable
from easydel_like.hub.writing import write_folder
from easydel_like.io.durable import as_json
from easydel_like.models.parameters import EMBEDDINGS
from easydel_like.reporting.model_card import model_card

MASKED_ADAPTER = (
    "The adapter was trained with its update masked to the base's zeros, which PEFT does not do. "
    "Use the merged model: set merge_lora: true, or run `easydel-like export --merge`."
)


class _Contents(NamedTuple):
    tensors: Iterable[tuple[str | list[str], jax.Array]]
    config_file: dict[str, bytes]
    notes: list[str]  # for the model card


def export(
    assembly: Assembly,
    weights: Weights,
    folder: epath.Path,
    *,
    merge: bool = False,
    step: int | None = None,
    results: Mapping[str, float | None] | None = None,
) -> None:
    """Writes the adapter, or the whole model if there is no adapter or with `merge`.

    Args:
      assembly: The model.
      weights: Its trained values. Frozen ones are read from the base's files again.
      folder: Where to write. The caller holds it.
      merge: Whether to merge an adapter into its base.
      step: How far the run had come.
      results: Figures for the model card.
    """
    is_adapter = assembly.spec.adaptation is not None and not merge
    contents = (_adapter if is_adapter else _whole_model)(assembly, weights)
    files = portable(assembly.files) | contents.config_file

    # Arrays that a user gave may have been cast, so their checksums say nothing of any files.
    names_its_base = is_adapter and assembly.source.given_params is None
    metadata = dataclasses.replace(
        ExportMetadata.parse(json.loads(files[METADATA_FILE]), folder),
        step=step,
        base_checksums=(weights.base_checksums or None) if names_its_base else None,
    )
    files[METADATA_FILE] = as_json(metadata.to_dict())

    base = assembly.source.files
    card = model_card(
        assembly.config,
        base.name if base and base.is_hub else None,
        results or {},
        is_adapter=is_adapter,
        is_chat=bool(assembly.assets.is_chat),
        notes=contents.notes,
    )
    write_folder(folder, contents.tensors, files | {CARD: card.encode()})


def load_for_export(assembly: Assembly, trained: Tensors | None, *, merge: bool) -> Weights:
    """Loads only what an export needs on the devices, and checks the base of a merge."""
    is_fresh = trained is None and assembly.source.adapter is None
    if assembly.spec.adaptation and is_fresh:  # new magnitudes and token rows come from the base
        return assembly.load()
    weights = assembly.load(trained=trained, with_frozen=False)
    if assembly.trained_on is None:
        return weights
    is_whole_model = merge or assembly.spec.adaptation is None
    if is_whole_model and assembly.spec.frozen_paths:
        found = read_base_checksums(assembly.spec, assembly.source)
        assembly.trained_on.check(found, assembly.config.base_model)
    return dataclasses.replace(weights, base_checksums=assembly.trained_on.checksums)


def export_bytes(assembly: Assembly) -> int:
    """Returns the size of a run's exports."""
    spec = assembly.spec
    dtypes = _export_dtypes(assembly)
    sizes = {
        path: parameter.size * np.dtype(dtypes[path]).itemsize
        for path, parameter in spec.parameters.items()
    }
    if spec.adaptation is None:
        return sum(sizes.values())
    adapter = 4 * sum(tensor.size for tensor in spec.abstract.trained.values())
    carried = sum(sizes[path] for path in assembly.source.carried_paths(spec))
    merged = sum(sizes.values()) if assembly.config.merge_lora else 0
    return adapter + carried + merged


def _export_dtypes(assembly: Assembly) -> Mapping[str, str]:
    config = assembly.config
    if config.export_dtype != "auto":
        return dict.fromkeys(assembly.spec.parameters, config.export_dtype)
    if config.bf16 is False:
        return dict.fromkeys(assembly.spec.parameters, "float32")
    return assembly.source.base_dtypes(assembly.spec)


def _adapter(assembly: Assembly, weights: Weights) -> _Contents:
    spec = assembly.spec
    source = assembly.source
    model = spec.model.config
    assert spec.adaptation is not None
    fields = peft.peft_config(spec.adapter_keys, spec.adaptation, spec.parameters, model)
    fields["base_model_name_or_path"] = source.location
    fields["revision"] = assembly.config.revision_of_model

    by_path = named_weights(weights.params)
    tensors = peft.adapter_tensors(by_path, spec.adaptation, spec.parameters, model)
    if paths := source.carried_paths(spec):
        base = source.base_weights(spec)
        carried = peft.carried_tensors(paths, base, spec.adaptation, model, spec.mesh)
        tensors = itertools.chain(tensors, carried)

    notes = []
    if spec.has_masked_adapter:
        notes.append(MASKED_ADAPTER)
    if spec.arch.vocab_size > source.base_config.vocab_size:
        notes.append(
            f"It adds tokens: resize the base model's embeddings to {spec.arch.vocab_size} before "
            "loading it."
        )
    return _Contents(tensors, {peft.CONFIG: as_json(fields)}, notes)


def _whole_model(assembly: Assembly, weights: Weights) -> _Contents:
    spec = assembly.spec
    dtypes = _export_dtypes(assembly)
    fields = spec.model.config.to_dict() | dict(assembly.assets.token_ids)
    fields.pop("auto_map", None)  # it points to code that is not exported
    fields["dtype"] = dtypes[EMBEDDINGS]
    fields["torch_dtype"] = dtypes[EMBEDDINGS]
    base = assembly.source.base_weights(spec) if spec.frozen_paths else None
    by_path = named_weights(weights.params)
    mappings = spec.model.config.weight_mappings()
    tensors = model_tensors(
        by_path, spec.formats, dtypes, spec.parameters, base, spec.mesh, mappings
    )
    return _Contents(tensors, {"config.json": as_json(fields)}, notes=[])
