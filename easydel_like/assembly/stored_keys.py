"""The keys that a stored result may set. They only describe its model.

A folder may come from anyone. So permissions, destinations and code to import are in no list here,
and come from the user alone.
"""

from collections.abc import Collection, Mapping
from typing import Any

from easydel_core.errors import UserError
from easydel_like.assembly.metadata import ExportMetadata
from easydel_like.config import RunConfig
from easydel_like.hub import peft
from easydel_like.hub.files import ModelFiles

Keys = dict[str, Any]
LOCATION_KEYS = ("base_model", "revision_of_model")
QUANTISATION_KEYS = ("load_in_4bit", "load_in_8bit", "int8_matmul")
# What makes a base the one that an adapter was trained beside.
BASE_KEYS = (*QUANTISATION_KEYS, "overrides_of_model_config", "recipe")
# What a run's reference was made of.
REFERENCE_KEYS = (*LOCATION_KEYS, *BASE_KEYS, "lora_model_dir", "ref_model")
# What gives a checkpoint's arrays their meaning.
CHECKPOINT_KEYS = (
    *LOCATION_KEYS,
    *BASE_KEYS,
    *peft.KEYS.values(),
    "adapter",
    "lora_target_linear",
    "unfrozen_parameters",
    "freeze_mm_modules",
    "image_size",
    "image_resize_algorithm",
    "reward_model",
    "bf16",
    "param_dtype",
    "export_dtype",
)


def restored(stored: Mapping[str, Any], allowed: Collection[str], given: Mapping[str, Any]) -> Keys:
    """Returns the `allowed` keys that are not at their defaults, and that `given` leaves open."""
    if stored.get("adapter") == "qlora":
        stored = {**stored, "adapter": "lora", "load_in_4bit": True}
    closed = set(given)
    if given.get("adapter") == "qlora" or any(map(given.get, QUANTISATION_KEYS)):
        closed.update(QUANTISATION_KEYS)
    if given.get("base_model", stored.get("base_model")) != stored.get("base_model"):
        closed.add("revision_of_model")
    defaults = RunConfig(base_model="").model_dump(mode="json")
    return {
        key: value
        for key, value in stored.items()
        if key in allowed and key not in closed and value not in (None, defaults[key])
    }


def keys_of_adapter(adapter: ModelFiles, given: Mapping[str, Any]) -> Keys:
    """Returns the keys of the base that an adapter was trained on, which `given` leaves open."""
    if adapter.find(peft.CONFIG) is None and not adapter.is_offline:
        remedy = "To go on from a checkpoint, first write it with `easydel-like export`."
        if adapter.find("config.json"):
            remedy = "It holds a whole model, so give it as base_model."
        raise UserError(f"lora_model_dir {adapter.name} has no {peft.CONFIG}. {remedy}")
    fields = adapter.json(peft.CONFIG)
    stored = {
        **ExportMetadata.read(adapter).config,
        "base_model": fields.get("base_model_name_or_path"),
        "revision_of_model": fields.get("revision"),
    }
    return restored(stored, (*LOCATION_KEYS, *BASE_KEYS), given)
