"""A tuned model as a PEFT adapter or a Hugging Face model."""

import copy
import itertools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from easydel_core.lora import named_weights
from easydel_like.hub import peft
from easydel_like.hub.loading import checksum_of
from easydel_like.hub.merging import model_tensors
from easydel_like.hub.tokenizer_files import portable
from easydel_like.hub.writing import USAGE, as_json, write_folder
from easydel_like.models.parameters import EMBEDDINGS
from easydel_like.reporting.model_card import model_card
from easydel_like.training.tuned import TunedModel

MASKED_ADAPTER = (
    "The adapter was trained with its update masked to the base's zeros, which PEFT does not do. Use the merged model: "
    "set merge_lora: true, or run `easydel-like export --merge`."
)


def export_dtypes(tuned: TunedModel) -> dict[str, str]:
    config = tuned.job.config
    chosen = "float32" if config.export_dtype == "auto" and config.bf16 is False else config.export_dtype
    return tuned.base_dtypes if chosen == "auto" else dict.fromkeys(tuned.job.parameters, chosen)


def export_bytes(tuned: TunedModel) -> int:
    job, dtypes = tuned.job, export_dtypes(tuned)
    model = sum(parameter.size * np.dtype(dtypes[path]).itemsize for path, parameter in job.parameters.items())
    if job.adaptation is None:
        return model
    return 4 * sum(tensor.size for tensor in job.abstract[0].values()) + model * job.config.merge_lora


def export(
    tuned: TunedModel,
    folder: epath.Path,
    *,
    merge: bool = False,
    results: Mapping[str, Any] | None = None,
) -> None:
    """The adapter, if there is one and not `merge`; otherwise the whole model. `results` go in the model card."""
    job, files = tuned.job, portable(tuned.assets)
    is_adapter = job.adaptation is not None and not merge
    weights, notes = _weights(tuned, merge), []
    usage = {"step": tuned.step, "base_checksums": _base_checksums(tuned) if is_adapter else None}
    files[USAGE] = as_json(json.loads(files[USAGE]) | usage)
    if job.adaptation and is_adapter:
        fields = peft.peft_config(job.config, job.adaptation, job.parameters, job.model.config)
        origin = {
            "base_model_name_or_path": tuned.files and tuned.files.location,
            "revision": job.config.revision_of_model,
        }
        files[peft.CONFIG] = as_json(fields | origin)
        tensors: Any = peft.adapter_tensors(weights, job.adaptation, job.parameters, job.model.config)
        if tuned.carried:
            carried = peft.carried_tensors(tuned.carried, tuned.base, job.adaptation, job.model.config, job.mesh)
            tensors = itertools.chain(tensors, carried)
        notes += [MASKED_ADAPTER] * bool(job.sparse.keys() & job.adaptation.ranks)
        if job.arch.vocab_size > tuned.base_config.vocab_size:
            notes.append(
                f"It adds tokens: resize the base model's embeddings to {job.arch.vocab_size} before loading it."
            )
    else:
        dtypes = export_dtypes(tuned)
        files["config.json"] = as_json(
            model_fields(tuned) | dict.fromkeys(("dtype", "torch_dtype"), dtypes[EMBEDDINGS])
        )
        base = tuned.base if job.adaptation else None
        tensors = model_tensors(weights, job.forms, dtypes, job.parameters, base, job.mesh)
    hub_id = tuned.files.name if tuned.files and tuned.files.is_hub else None
    card = model_card(job.config, hub_id, results or {}, is_adapter=is_adapter, is_chat=bool(tuned.chat), notes=notes)
    files["README.md"] = card.encode()
    write_folder(folder, tensors, files)


def _base_checksums(tuned: TunedModel) -> Mapping[str, int] | None:
    return tuned.expected_checksums[0] if tuned.expected_checksums else tuned.base_checksums or None


def _weights(tuned: TunedModel, merge: bool) -> dict[str, Any]:
    """An export needs no frozen weights on the devices, so if they are not there yet it leaves them out."""
    job = tuned.job
    is_fresh = tuned.trained is None and not job.config.lora_model_dir  # new DoRA magnitudes come from the base
    if tuned.frozen is None and not (job.adaptation and is_fresh):
        tuned = copy.copy(tuned)
        tuned.load(frozen=False)
        if merge and tuned.expected_checksums:
            frozen = (path for path, form in job.forms.items() if not form.trained)
            tuned.base_checksums = {path: checksum_of(tuned.base, path, job.mesh) for path in frozen}
            tuned.require_same_base()
    return named_weights(tuned.params)


def model_fields(tuned: TunedModel) -> dict[str, Any]:
    fields = tuned.job.model.config.to_dict()
    fields.pop("auto_map", None)  # it points to code that is not exported
    return fields | tuned.token_ids
