"""The base model that a configuration names, as any adapter that it starts from knew it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from easydel_like.assembly.stored_keys import keys_of_adapter
from easydel_like.config import RunConfig
from easydel_like.config.schema import given_keys
from easydel_like.console import log
from easydel_like.hub.files import ModelFiles
from easydel_like.hub.multimodal import adapted_towers
from easydel_like.models.config import PretrainedConfig
from easydel_like.models.overrides import refuse_unknown_fields, with_whole_rope

OVERRIDES = "overrides_of_model_config"


class Base(NamedTuple):
    keys: dict[str, Any]  # to set in the run's configuration
    files: ModelFiles | None  # None if the model exists only in memory
    model: PretrainedConfig  # with the overrides


def open_base(config: RunConfig, model: PretrainedConfig | None = None) -> Base:
    """Reads the base's config.json, unless `model` stands in for it, and applies the overrides."""
    # A run of an earlier release goes on as it began: with the user's keys, taken literally.
    is_literal = config.data_version == 1
    keys: dict[str, Any] = {}
    if config.lora_model_dir and not is_literal:
        given = given_keys(config)
        if config.overrides_of_model_config:  # they add to the adapter's
            del given[OVERRIDES]
        keys = keys_of_adapter(ModelFiles(config.lora_model_dir), given)
        if taken := [key for key in keys if keys[key] != getattr(config, key)]:
            log.info("As %s was trained, the run sets %s.", config.lora_model_dir, ", ".join(taken))

    files = None
    if config.base_model or model is None:
        revision = keys.get("revision_of_model", config.revision_of_model)
        files = ModelFiles(config.base_model, revision).pinned()
        keys["revision_of_model"] = files.revision
        model = model or files.model_config()
    stored = keys.get(OVERRIDES, {})
    own = config.overrides_of_model_config
    model = model.replace(**stored)
    if not is_literal:
        own = checked_overrides(model, own, stored)
    if _loads_tower(config, model):
        keys["load_vision_tower"] = True
        model = model.replace(loads_tower=True)
    return Base(keys | {OVERRIDES: stored | own}, files, model.replace(**own))


def _loads_tower(config: RunConfig, model: PretrainedConfig) -> bool:
    """Without data, as in an export, an adapter keeps its part in the tower."""
    if config.load_vision_tower:
        return True
    has_data = config.datasets or config.test_datasets
    if has_data or not config.lora_model_dir or model.image_fields() is None:
        return False
    seeing = model.replace(loads_tower=True)
    return any(map(seeing.standard_name, adapted_towers(ModelFiles(config.lora_model_dir), model)))


def checked_overrides(
    model: PretrainedConfig, given: Mapping[str, Any], applied: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns what `model.replace` needs for the `given` overrides that are not `applied` yet."""
    new = {name: x for name, x in given.items() if name not in applied or applied[name] != x}
    refuse_unknown_fields(model, new)
    return with_whole_rope(model, new)
