"""The YAML door: axolotl's spellings, translated into the run configuration's keys."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from easydel_core.errors import UserError
from easydel_like.config import axolotl_keys as known
from easydel_like.config.dataset import DatasetSpec
from easydel_like.config.refusals import Refusals
from easydel_like.config.schema import AdapterKeys, RunConfig
from easydel_like.console import log

Keys = dict[str, Any]
SPELLINGS = [*known.RENAMED, *known.NO_EFFECT, *known.DERIVED]
SECONDS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def translate(keys: Mapping[str, Any], overrides: Mapping[str, Any], refusals: Refusals) -> Keys:
    """The run configuration's keys, from axolotl's.

    Each key is honoured, noted as having no effect, or left out and added to `refusals`. Unknown
    ones are kept, for the schema to refuse.
    """
    merged = _renamed(keys, refusals) | _renamed(overrides, refusals)
    # A key with an empty value is unset.
    result = {key: value for key, value in merged.items() if not _is_empty(value) or not _is_known(key)}
    idle: list[str] = []
    for flatten in (_counts, _fsdp, _optimizer, _schedule, _plugins, _drop_foreign):
        flatten(result, idle, refusals)
    for key in ("datasets", "test_datasets"):
        if key in result:
            result[key] = _sources(key, result[key], idle, refusals)
    for key, convert in CONVERSIONS.items():
        if key in result:
            with refusals.collecting():
                result[key] = convert(key, result.pop(key))
    idle += _overruled(result)
    if idle and not refusals:
        note_no_effect(list(dict.fromkeys(idle)))
    return result


def note_no_effect(names: list[str]) -> None:
    log.info("No effect here: %s.", ", ".join(names))


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value)


def _is_known(key: str) -> bool:
    return key in RunConfig.model_fields or key in known.NO_EFFECT or key in known.UNSUPPORTED or key in known.DERIVED


def _renamed(keys: Mapping[str, Any], refusals: Refusals, spellings: Mapping[str, str] = known.RENAMED) -> Keys:
    result: Keys = {}
    for given, value in keys.items():
        key = spellings.get(given, str(given))
        if _is_empty(result.get(key)):
            result[key] = os.fspath(value) if isinstance(value, os.PathLike) else value
        elif not _is_empty(value) and value != result[key]:
            names = " and ".join(name for name in keys if spellings.get(name, name) == key)
            refusals.add(f"{names} mean the same but differ. Keep one.")
    return result


def _drop_foreign(keys: Keys, idle: list[str], refusals: Refusals) -> None:
    for key in list(keys):
        if key in known.NO_EFFECT:
            idle.append(key)
            del keys[key]
        elif key in known.UNSUPPORTED and keys.pop(key):
            refusals.add(f"{key} is not supported. {known.UNSUPPORTED[key] or 'Remove it.'}")


def _block(keys: Keys, name: str, refusals: Refusals) -> Keys:
    block = keys.pop(name, {})
    if not isinstance(block, Mapping):
        refusals.add(f"{name} is {block!r}: expected keys and values.")
        return {}
    return {key: value for key, value in block.items() if not _is_empty(value)}


def _counts(keys: Keys, idle: list[str], refusals: Refusals) -> None:
    for key in known.UNSET_AT_ZERO:
        if keys.get(key) in ((0, -1) if key == "max_steps" else (0,)):
            del keys[key]
    if keys.get("save_strategy") == "steps" and not keys.keys() & {"save_steps", "saves_per_epoch"}:
        keys["save_steps"] = known.DEFAULT_SAVE_STEPS
    if (rows := keys.pop("batch_size", None)) is None:
        return
    # It is the rows of one device in an update.
    passes, micro = keys.get("gradient_accumulation_steps"), keys.get("micro_batch_size")
    divisor = micro or passes or 1
    if (
        not (isinstance(rows, int) and isinstance(divisor, int))
        or rows % divisor
        or (micro and passes and micro * passes != rows)
    ):
        refusals.add(f"batch_size is {rows!r}, but it is micro_batch_size × gradient_accumulation_steps. Remove it.")
        return
    keys["micro_batch_size" if passes and not micro else "gradient_accumulation_steps"] = rows // divisor


def _fsdp(keys: Keys, idle: list[str], refusals: Refusals) -> None:
    modes = keys.pop("fsdp", [])
    modes = modes.split() if isinstance(modes, str) else modes if isinstance(modes, list) else []
    block = {key.removeprefix("fsdp_"): (key, value) for key, value in _block(keys, "fsdp_config", refusals).items()}
    if block.pop("offload_params", ("", False))[1] or "offload" in modes:
        keys.setdefault("fsdp_offload_params", True)
    if block.pop("activation_checkpointing", ("", False))[1]:
        keys.setdefault("gradient_checkpointing", True)
    for name, (spelled, _) in block.items():
        if name not in known.FSDP_NO_EFFECT:
            refusals.add(f"fsdp_config.{spelled} is not supported. Remove it; sharding_array sets the sharding.")
    if modes:
        idle.append("fsdp (sharding_array sets the sharding, which is full by default)")
    idle += [f"fsdp_config.{spelled}" for spelled, _ in block.values()]


def _optimizer(keys: Keys, idle: list[str], refusals: Refusals) -> None:
    name = keys.get("optimizer")
    if name is not None and not isinstance(name, str):
        keys["optax_transform"] = keys.pop("optimizer")
    elif name in known.OPTIMIZERS:
        keys["optimizer"] = known.OPTIMIZERS[name]
        if re.search("bit|paged", name):
            idle.append(f"the paging or quantised state of {name} (it runs as plain {keys['optimizer']})")
    for key, value in _block(keys, "optim_args", refusals).items():
        if key == "momentum":
            keys[key] = value
        else:
            refusals.add(f"optim_args.{key} is not supported. From Python, pass an optax transform as optimizer.")


def _schedule(keys: Keys, idle: list[str], refusals: Refusals) -> None:
    name = keys.get("lr_scheduler")
    if isinstance(name, str):
        keys["lr_scheduler"] = known.SCHEDULERS.get(name, name)
    for key, value in _block(keys, "lr_scheduler_kwargs", refusals).items():
        if key in known.SCHEDULER_ARGUMENTS:
            keys[known.SCHEDULER_ARGUMENTS[key]] = value
        else:
            refusals.add(f"lr_scheduler_kwargs.{key} is not supported. Use {', '.join(known.SCHEDULER_ARGUMENTS)}.")
    warmup = keys.get("warmup_steps")
    if isinstance(warmup, float) and 0 < warmup < 1 and "warmup_ratio" not in keys:
        keys["warmup_ratio"] = keys.pop("warmup_steps")


def _plugins(keys: Keys, idle: list[str], refusals: Refusals) -> None:
    for plugin in _listed("plugins", keys.pop("plugins", [])):
        if not str(plugin).endswith(known.KERNEL_PLUGINS):
            refusals.add(f"The plugin {plugin} is not supported. Remove it.")
        idle.append(f"{plugin} (the loss is always fused, and XLA fuses the rest)")


def _overruled(keys: Keys) -> list[str]:
    """Valid keys that another key's value leaves with nothing to do."""
    optimizer = keys.get("optimizer", "adamw")
    schedule = keys.get("lr_scheduler")
    factors = [key for key in AdapterKeys.model_fields if re.match("lora_(?!model_dir)|peft_", key)]
    rules = [
        ("there is no adapter", "adapter" not in keys, factors),
        ("lora_model_dir sets it", "lora_model_dir" in keys, factors),
        ("max_steps is set", "max_steps" in keys, ["num_epochs"]),
        (f"{optimizer} does not use it", optimizer != "adamw", ["adam_epsilon"]),
        (f"{optimizer} does not use it", optimizer not in ("adamw", "lion"), ["adam_beta1", "adam_beta2"]),
        (f"{optimizer} does not use it", optimizer != "sgd", ["momentum"]),
        ("the optax transform sets it", "optax_transform" in keys, known.BUILT_IN_OPTIMIZER_KEYS),
        ("only warmup_stable_decay uses it", schedule != "warmup_stable_decay", known.DECAY_KEYS),
        ("the rate is constant", schedule in ("constant", "constant_with_warmup"), ["min_lr_ratio"]),
        ("loraplus_lr_ratio is unset", "loraplus_lr_ratio" not in keys, ["loraplus_lr_embedding"]),
        ("use_scan_mlp is off", not keys.get("use_scan_mlp"), ["scan_mlp_chunk_size"]),
    ]
    return [f"{key} ({why})" for why, applies, names in rules if applies for key in names if keys.get(key)]


def _listed(key: str, value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _sources(key: str, value: Any, idle: list[str], refusals: Refusals) -> list[Any]:
    """Accepts entries, paths and in-memory data; a list of dicts that name no source is itself the rows."""

    def is_entry(item: Any) -> bool:
        return isinstance(item, dict) and bool({"path", "data"} & item.keys())

    def entry(item: Any) -> Any:
        if isinstance(item, str | os.PathLike):
            return {"path": os.fspath(item)}
        if is_entry(item):
            return _entry(key, item, idle, refusals)
        return item if isinstance(item, DatasetSpec) else {"data": item}

    items = _listed(key, value)
    if items and type(items[0]) is dict and not is_entry(items[0]):
        if items[0].keys() <= DatasetSpec.model_fields.keys():
            refusals.add(f"The first entry of {key} has no path. Add one.")
        return [{"data": items}]
    return [entry(item) for item in items]


def _entry(key: str, given: Keys, idle: list[str], refusals: Refusals) -> Keys:
    entry = _filled(key, _renamed(given, refusals, known.ENTRY_RENAMED))
    for name, remedy in known.ENTRY_UNSUPPORTED.items():
        if entry.pop(name, None):
            refusals.add(f"{name} in {key} is not supported. {remedy or 'Remove it.'}")
    idle += [f"{name} in {key}" for name in known.ENTRY_NO_EFFECT if entry.pop(name, None) is not None]
    for name, convert in (("type", _filled), ("chat_template", _template)):
        if name in entry:
            entry[name] = convert(name, entry[name])
    return entry


def _filled(key: str, block: Any) -> Any:
    return {name: value for name, value in block.items() if not _is_empty(value)} if isinstance(block, dict) else block


def _template(key: str, name: Any) -> Any:
    if name not in known.FAMILY_TEMPLATES:
        return name
    log.info("%s: %s stands for the tokenizer's own template.", key, name)
    return "tokenizer_default"


def _seconds(key: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]*)", value.strip().lower())
    if not match or (match[2] and match[2] not in SECONDS):
        raise UserError(f"{key} is {value!r}: expected seconds, or a time such as '50min' or '23h'.")
    return float(match[1]) * SECONDS.get(match[2], 1)


def _spelled(spellings: Mapping[Any, Any]) -> Callable[[str, Any], Any]:
    return lambda key, value: spellings.get(value, value) if isinstance(value, str | bool) else value


def _axes(key: str, value: Any) -> Any:
    return value.strip("()[] ").split(",") if isinstance(value, str) and "," in value else value


CONVERSIONS: dict[str, Callable[[str, Any], Any]] = {
    "special_tokens": _filled,
    "chat_template": _template,
    "save_interval": _seconds,
    "training_time": _seconds,
    "sharding_array": _axes,
    "sample_prompts": _listed,
    "attn_mechanism": _spelled(known.ATTENTION_MECHANISMS),
    "gradient_checkpointing": _spelled(known.RECOMPUTATION_POLICIES),
    "eval_strategy": _spelled({False: "no"}),  # YAML reads a bare `no` as false
    "save_strategy": _spelled({False: "no"}),
}
