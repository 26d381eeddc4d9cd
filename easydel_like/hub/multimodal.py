"""Adapters and small files of a multimodal base, whose two classes name their modules apart.

The run's keys and the model use the text class's names. PEFT's files use the multimodal class's.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from easydel_core.errors import some_of
from easydel_like.config.schema import AdapterKeys
from easydel_like.console import log
from easydel_like.hub import peft
from easydel_like.hub.files import ModelFiles
from easydel_like.hub.tensors import list_tensors
from easydel_like.io.durable import as_json
from easydel_like.models.config import PretrainedConfig
from easydel_like.models.multimodal import MultimodalConfig, text_name
from easydel_like.models.parameters import parameters_of

PROCESSOR_FILE = "processor_config.json"
IMAGE_PROCESSOR_FILE = "preprocessor_config.json"
PROCESSOR_FILES = (PROCESSOR_FILE, IMAGE_PROCESSOR_FILE, "video_preprocessor_config.json")
OLD_TEMPLATE_FILE = "chat_template.json"  # a processor would prefer it to the run's template


def processor_files(base: ModelFiles, *, has_template: bool) -> dict[str, bytes]:
    """Returns the base's files that turn images and sound into the towers' input."""
    names = PROCESSOR_FILES if has_template else (*PROCESSOR_FILES, OLD_TEMPLATE_FILE)
    return {name: path.read_bytes() for name in names if (path := base.find(name))}


def image_settings(files: ModelFiles) -> dict[str, Any]:
    """Returns the settings of the image processor, or nothing if there is none."""
    nested = files.json(PROCESSOR_FILE, optional=True).get("image_processor")
    return nested or files.json(IMAGE_PROCESSOR_FILE, optional=True)


def processor_files_with(base: ModelFiles, settings: dict[str, Any]) -> dict[str, bytes]:
    """Returns the base's `processor_files`, with these settings of its image processor."""
    files = processor_files(base, has_template=True)
    if settings == image_settings(base):
        return files
    if "image_processor" in (processor := base.json(PROCESSOR_FILE, optional=True)):
        files[PROCESSOR_FILE] = as_json(processor | {"image_processor": settings})
    return files | {IMAGE_PROCESSOR_FILE: as_json(settings)}


def adapted_towers(adapter: ModelFiles, model: PretrainedConfig) -> list[str]:
    """Returns the names of an adapter's tensors that lie in the model's towers."""
    path = adapter.find(peft.WEIGHTS)
    names = [name.removeprefix(peft.PREFIX) for name in list_tensors([path] if path else [])]
    return [name for name in names if model.is_in_tower(name)]


def warn_of_adapted_towers(adapter: ModelFiles, model: MultimodalConfig) -> None:
    if unread := [x for x in adapted_towers(adapter, model) if model.standard_name(x) is None]:
        log.warning(
            "%s also adapts modules that this run never reaches: %s. They are left out here, and "
            "of every export. To keep them, merge the adapter first.",
            adapter.name,
            some_of(unread),
        )


def keys_in_text_names(keys: AdapterKeys, model: PretrainedConfig) -> dict[str, Any]:
    """Returns new values for those keys that choose modules by the multimodal class's names."""
    if not isinstance(model, MultimodalConfig):
        return {}
    modules = _modules(model, only_matrices=True)
    by_wrapped_name = {model.wrapped_name(module): module for module in modules}
    found: dict[str, Any] = {}
    for key in ("lora_target_modules", "lora_exclude_modules", "lora_modules_to_save"):
        given = getattr(keys, key)
        if isinstance(given, list):
            found[key] = [model.own_name(name) for name in given]
        elif given:
            chosen = [by_wrapped_name[name] for name in _matching(given, by_wrapped_name)]
            if chosen and chosen != _matching(given, modules):
                found[key] = chosen
    for key in ("lora_rank_pattern", "lora_alpha_pattern"):
        found[key] = _respelled(getattr(keys, key), by_wrapped_name)
    if isinstance(tokens := keys.peft_trainable_token_indices, dict):
        found["peft_trainable_token_indices"] = {text_name(x): ids for x, ids in tokens.items()}
    return {key: value for key, value in found.items() if value != getattr(keys, key)}


def fields_in_wrapped_names(fields: Mapping[str, Any], model: MultimodalConfig) -> dict[str, Any]:
    """Returns `adapter_config.json` with the names that the multimodal class has."""
    result = dict(fields)
    by_text_name = {name: model.wrapped_name(name) for name in _modules(model, only_matrices=True)}
    for field in result.keys() & {"rank_pattern", "alpha_pattern"}:
        result[field] = _respelled(fields[field], by_text_name)
    if isinstance(tokens := fields.get("trainable_token_indices"), dict):
        result["trainable_token_indices"] = {model.wrapped_name(x): tokens[x] for x in tokens}
    if saved := fields.get("modules_to_save"):
        modules = _modules(model, only_matrices=False)
        in_full = (full for name in saved for full in _in_full(name, modules))
        result["modules_to_save"] = [model.wrapped_name(name) for name in in_full]
    return result


def _modules(model: PretrainedConfig, *, only_matrices: bool) -> list[str]:
    """Returns the text model's modules. Single experts are none in transformers."""
    parameters = parameters_of(model.replace(tie_word_embeddings=False)).values()
    names = (
        parameter.module(layer)
        for parameter in parameters
        if (parameter.is_matrix or not only_matrices) and not parameter.is_stored_by_expert
        for layer in parameter.layers
    )
    return list(dict.fromkeys(names))


def _matching(pattern: str, names: Iterable[str]) -> list[str]:
    try:
        return [name for name in names if re.fullmatch(pattern, name)]
    except re.error:  # choosing the adapter's modules reports it
        return []


def _respelled(patterns: Mapping[str, Any], new_names: Mapping[str, str]) -> dict[str, Any]:
    """Replaces each pattern that would choose other modules under their new names."""
    result: dict[str, Any] = {}
    for pattern, value in patterns.items():
        ending = rf"(.*\.)?({pattern})"
        chosen = [new_names[name] for name in _matching(ending, new_names)]
        is_kept = not chosen or chosen == _matching(ending, new_names.values())
        for name in [pattern] if is_kept else chosen:
            result.setdefault(name, value)  # the first pattern that matches wins
    return result


def _in_full(ending: str, modules: Iterable[str]) -> list[str]:
    """Returns the whole names of the modules that end so, since a tower's may end so too."""
    if ending in ("embed_tokens", "lm_head"):  # PEFT ties these two by name
        return [ending]
    pattern = re.compile(rf"((.*\.)?{re.escape(ending)})(\..*)?")
    matches = (pattern.fullmatch(module) for module in modules)
    return list(dict.fromkeys(match[1] for match in matches if match))
