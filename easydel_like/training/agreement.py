"""What the hosts of a run must have in common before it starts."""

import hashlib
from collections.abc import Mapping
from typing import Any

import jax

from easydel_like.config import RunConfig
from easydel_like.data import PreparedData
from easydel_like.hub.files import ModelFiles
from easydel_like.hub.peft import StoredAdapter
from easydel_like.hub.tensors import FLOATS, StoredTensor, model_tensors
from easydel_like.training.hosts import require_agreement, together
from easydel_like.training.tuned import TunedModel

# Paths may differ, since what they hold is compared.
MAY_DIFFER = {
    "output_dir", "dataset_prepared_path", "base_model", "datasets", "test_datasets", "lora_model_dir", "training_time",
}  # fmt: skip


def require_same_settings(config: RunConfig) -> None:
    require_agreement(config.model_dump(mode="json", exclude=MAY_DIFFER))


def require_same_inputs(tuned: TunedModel, data: PreparedData) -> None:
    if jax.process_count() > 1:
        require_agreement(together(_describe_inputs, tuned, data))


def _describe_inputs(tuned: TunedModel, data: PreparedData) -> dict[str, Any]:
    config = tuned.job.config
    facts = {f"base_model's {name}": value for name, value in tuned.base_config.as_given().items()}
    for name, examples in {"the training data": data.train, "the evaluation data": data.eval}.items():
        facts[name] = f"{len(examples)} examples, {examples.fingerprint[:12]}" if examples else None
    if tuned.files and tuned.given_params is None:
        facts["the digest of base_model's weights"] = _sample(model_tensors(tuned.files))
    if config.lora_model_dir:
        adapter = StoredAdapter(ModelFiles(config.lora_model_dir))
        facts |= {"the digest of lora_model_dir's weights": _sample(adapter.tensors(tuned.base_config))} | adapter.keys
    return facts


def _sample(tensors: Mapping[str, StoredTensor]) -> str:
    """Of each tensor's first row. Each host loads its own slices, so different files would blend unnoticed."""
    digest = hashlib.sha256()
    for _, tensor in sorted(tensors.items()):
        if tensor.shape and tensor.stored_dtype in FLOATS:
            digest.update(tensor.read((slice(0, 1),) * max(len(tensor.shape) - 1, 1)).tobytes())
    return digest.hexdigest()[:12]
