"""The base model that a configuration names, as any adapter that it starts from knew it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from easydel_like.assembly.stored_keys import keys_of_adapter
from easydel_like.config import RunConfig
from easydel_like.config.schema import given_keys
from easydel_like.console import log
from easydel_like.hub.files import ModelFiles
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
    return Base(keys | {OVERRIDES: stored | own}, files, model.replace(**own))


def checked_overrides(
    model: PretrainedConfig, given: Mapping[str, Any], applied: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns what `model.replace` needs for the `given` overrides that are not `applied` yet."""
    new = {name: x for name, x in given.items() if name not in applied or applied[name] != x}
    refuse_unknown_fields(model, new)
    return with_whole_rope(model, new)
