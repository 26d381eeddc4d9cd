"""The YAML front end: axolotl's spellings, translated into the run configuration's keys."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from easydel_core.errors import UserError
from easydel_like.config import axolotl_keys as known
from easydel_like.config.axolotl_plugins import Keys, translate_parallelism, translate_plugins
from easydel_like.config.dataset import DatasetSpec
from easydel_like.config.refusals import Refusals
from easydel_like.config.schema import AdapterKeys, RunConfig, default_rate
from easydel_like.config.trl_block import flattened, with_transforms
from easydel_like.console import log, note_no_effect

SPELLINGS = [*known.RENAMED, *known.NO_EFFECT, *known.DERIVED]
EMPTY_PROMPTS = 4096  # more than any round has
SECONDS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
# The keys that an adapter's own configuration would set.
LORA_KEYS = [key for key in AdapterKeys.model_fields if re.match("lora_(?!model_dir)|peft_", key)]


def translate(keys: Mapping[str, Any], overrides: Mapping[str, Any], refusals: Refusals) -> Keys:
    """Returns the run configuration's keys, given axolotl's.

    Each key is honoured, noted as having no effect, or left out and added to `refusals`. Unknown
    ones are kept, for the schema to refuse.
    """
    no_effect: list[str] = []
    keys = flattened(keys, no_effect, refusals)
    overrides = flattened(overrides, no_effect, refusals)
    merged = _renamed(keys, known.RENAMED, refusals) | _renamed(overrides, known.RENAMED, refusals)
    # A key with an empty value is unset.
    result = {
        key: value for key, value in merged.items() if not _is_empty(value) or not _is_known(key)
    }
    _translate_counts(result)
    _translate_batch_size(result, refusals)
    _translate_fsdp(result, no_effect, refusals)
    _translate_recomputation(result, no_effect, refusals)
    _translate_offloading(result, no_effect)
    _translate_optimizer(result, no_effect, refusals)
    _translate_schedule(result, refusals)
    _translate_objective(result, no_effect, refusals)
    if result.pop("hub_strategy", "end") != "end":
        no_effect.append("hub_strategy (only the final export is uploaded)")
    _translate_precision(result, overrides, no_effect)
    _translate_pretraining(result, no_effect, refusals)
    _translate_environment(result, refusals)
    translate_plugins(result, no_effect, refusals)
    translate_parallelism(result, no_effect, refusals)
    _drop_foreign_keys(result, no_effect, refusals)
    for key in ("datasets", "test_datasets"):
        if key in result:
            entries = _dataset_entries(key, result[key], no_effect, refusals)
            result[key] = with_transforms(entries, result.get("rl"))
    _hand_keys_to_entries(result, refusals)
    for key, convert in CONVERSIONS.items():
        if key in result:
            with refusals.collecting():
                result[key] = convert(key, result.pop(key))
    no_effect += _overruled(result)
    if not refusals:
        note_no_effect(no_effect)
    return result


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value)


def _is_known(key: str) -> bool:
    tables = (RunConfig.model_fields, known.NO_EFFECT, known.UNSUPPORTED, known.DERIVED)
    return any(key in table for table in tables)


def _without_empty(block: Mapping[str, Any]) -> Keys:
    return {key: value for key, value in block.items() if not _is_empty(value)}


def _as_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _renamed(keys: Mapping[str, Any], spellings: Mapping[str, str], refusals: Refusals) -> Keys:
    """Returns the keys under our names, and refuses two spellings of one key that differ."""
    result: Keys = {}
    for given, value in keys.items():
        key = spellings.get(given, str(given))
        if _is_empty(result.get(key)):
            result[key] = os.fspath(value) if isinstance(value, os.PathLike) else value
        elif not _is_empty(value) and value != result[key]:
            names = " and ".join(name for name in keys if spellings.get(name, name) == key)
            refusals.add(f"{names} mean the same but differ. Keep one.")
    return result


def _pop_block(keys: Keys, name: str, refusals: Refusals) -> Keys:
    """Removes a nested block, such as `optim_args`, and returns the keys that it sets."""
    block = keys.pop(name, {})
    if not isinstance(block, Mapping):
        refusals.add(f"{name} is {block!r}: expected keys and values.")
        return {}
    return _without_empty(block)


# The steps of `translate`. Each changes `keys` in place.


def _translate_counts(keys: Keys) -> None:
    for key in known.UNSET_AT_ZERO:
        if keys.get(key) == 0:
            del keys[key]
    if keys.get("max_steps") == -1:
        del keys["max_steps"]
    has_interval = "save_steps" in keys or "saves_per_epoch" in keys
    if keys.get("save_strategy") == "steps" and not has_interval:
        keys["save_steps"] = known.DEFAULT_SAVE_STEPS


def _translate_batch_size(keys: Keys, refusals: Refusals) -> None:
    """Splits `batch_size`, which is one device's rows in an update, into micro-batches."""
    rows = keys.pop("batch_size", None)
    if rows is None:
        return
    size = keys.get("micro_batch_size")
    accumulation = keys.get("gradient_accumulation_steps")
    divisor = size or accumulation or 1
    divides = isinstance(rows, int) and isinstance(divisor, int) and rows % divisor == 0
    if not divides or (size and accumulation and size * accumulation != rows):
        refusals.add(
            f"batch_size is {rows!r}, but it is micro_batch_size × gradient_accumulation_steps. "
            "Set only those two, or global_batch_size for the rows of a whole update."
        )
    elif accumulation and not size:
        keys["micro_batch_size"] = rows // divisor
    else:
        keys["gradient_accumulation_steps"] = rows // divisor


def _translate_fsdp(keys: Keys, no_effect: list[str], refusals: Refusals) -> None:
    modes = keys.pop("fsdp", [])
    if isinstance(modes, str):
        modes = modes.split()
    elif not isinstance(modes, list):
        modes = []
    if modes:
        no_effect.append("fsdp (sharding_array sets the sharding, which is full by default)")
    if "offload" in modes:
        keys.setdefault("fsdp_offload_params", True)
    for spelled, value in _pop_block(keys, "fsdp_config", refusals).items():
        name = spelled.removeprefix("fsdp_")
        if name in known.FSDP_SWITCHES:
            if value:
                keys.setdefault(known.FSDP_SWITCHES[name], True)
        elif name in known.FSDP_NO_EFFECT:
            no_effect.append(f"fsdp_config.{spelled}")
        else:
            refusals.add(
                f"fsdp_config.{spelled} is not supported. Set the sharding with sharding_array."
            )


def _translate_recomputation(keys: Keys, no_effect: list[str], refusals: Refusals) -> None:
    """Reads `activation_checkpointing`, which is a switch or a block."""
    if isinstance(keys.get("activation_checkpointing"), bool):
        keys["activation_checkpointing"] = {"enabled": keys["activation_checkpointing"]}
    for name, value in _pop_block(keys, "activation_checkpointing", refusals).items():
        if name == "reentrant":
            no_effect.append("activation_checkpointing.reentrant")
        elif name != "enabled":
            refusals.add(
                f"activation_checkpointing.{name} is not supported. Use gradient_checkpointing "
                "and activation_offloading."
            )
        elif keys.setdefault("gradient_checkpointing", value) != value:
            no_effect.append("activation_checkpointing (gradient_checkpointing is set)")


def _translate_offloading(keys: Keys, no_effect: list[str]) -> None:
    """Reads axolotl's named ways to offload activations as the one that there is here."""
    way = keys.get("activation_offloading")
    if isinstance(way, str) and way.lower() != "false":
        keys["activation_offloading"] = True
        if way.lower() != "true":
            no_effect.append(f"activation_offloading's {way!r} (activations go to host memory)")


def _translate_optimizer(keys: Keys, no_effect: list[str], refusals: Refusals) -> None:
    name = keys.get("optimizer")
    if name is not None and not isinstance(name, str):
        keys["optax_transform"] = keys.pop("optimizer")
    elif name in known.OPTIMIZERS:
        plain = known.OPTIMIZERS[name]
        keys["optimizer"] = plain
        if "bit" in name or "paged" in name:
            no_effect.append(f"the paging or quantised state of {name} (it runs as plain {plain})")
    for key, value in _pop_block(keys, "optim_args", refusals).items():
        if key == "momentum":
            keys[key] = value
        elif key == "bf16_stochastic_round" and keys.get("param_dtype") != "bfloat16":
            no_effect.append(f"optim_args.{key} (trained weights are float32)")
        else:
            refusals.add(
                f"optim_args.{key} is not supported. "
                "From Python, pass an optax transform as optimizer."
            )


def _translate_schedule(keys: Keys, refusals: Refusals) -> None:
    name = keys.get("lr_scheduler")
    if isinstance(name, str):
        keys["lr_scheduler"] = known.SCHEDULERS.get(name, name)
    for key, value in _pop_block(keys, "lr_scheduler_kwargs", refusals).items():
        if key in ("eta_min", "min_lr"):
            keys.setdefault("eta_min", value)
        elif key in known.SCHEDULER_ARGUMENTS:
            keys[known.SCHEDULER_ARGUMENTS[key]] = value
        else:
            valid = ", ".join([*known.SCHEDULER_ARGUMENTS, "eta_min", "min_lr"])
            refusals.add(f"lr_scheduler_kwargs.{key} is not supported. Use {valid}.")
    if "eta_min" in keys:
        _translate_final_rate(keys, refusals)
    warmup = keys.get("warmup_steps")
    if isinstance(warmup, float) and 0 < warmup < 1 and "warmup_ratio" not in keys:
        keys["warmup_ratio"] = keys.pop("warmup_steps")


def _translate_final_rate(keys: Keys, refusals: Refusals) -> None:
    """Turns `eta_min`, which is a rate, into a share of the peak."""
    given = keys.pop("eta_min")
    default = default_rate(has_adapter=bool(keys.get("adapter")), has_rl=bool(keys.get("rl")))
    try:
        peak = float(keys.get("learning_rate", default))
        ratio = float(given) / peak
    except (TypeError, ValueError, ZeroDivisionError):
        ratio = -1
    if "min_lr_ratio" in keys:
        refusals.add("eta_min and min_lr_ratio both set the final rate. Keep one.")
    elif not 0 <= ratio <= 1:
        refusals.add(f"eta_min is {given!r}: expected a rate from 0 to learning_rate.")
    else:
        keys["min_lr_ratio"] = ratio


def _translate_objective(keys: Keys, no_effect: list[str], refusals: Refusals) -> None:
    block = _pop_block(keys, "trl", refusals)
    # As in axolotl, the first that is set is β.
    spellings = {
        "trl.beta": block.pop("beta", None),
        "rl_beta": keys.pop("rl_beta", None),
        "orpo_alpha": keys.pop("orpo_alpha", None),
    }
    if given := [name for name, beta in spellings.items() if beta is not None]:
        keys["rl_beta"] = spellings[given[0]]
        no_effect += [f"{name} ({given[0]} is set)" for name in given[1:]]
    if keys.pop("use_dynamic_finetuning", False) and keys.setdefault("loss_type", "dft") != "dft":
        no_effect.append("use_dynamic_finetuning (loss_type is set)")
    if keys.pop("num_labels", 1) != 1:
        refusals.add("num_labels must be 1: a reward model gives a text one score.")


def _translate_precision(keys: Keys, overrides: Mapping[str, Any], no_effect: list[str]) -> None:
    if keys.pop("float32", False):
        keys.setdefault("bf16", False)
        if keys["bf16"] is not False:
            no_effect.append("float32 (bf16 is set)")
    if keys.get("model_quantization_config") == "Mxfp4Config":
        del keys["model_quantization_config"]
        no_effect.append("model_quantization_config (a quantised release is always expanded)")
    if not any([keys.pop("fp16", False), keys.pop("float16", False)]):
        return
    if "bf16" in overrides and "fp16" not in overrides:
        no_effect.append("fp16 (bf16 is set)")
    else:
        keys["bf16"] = True
        log.info("fp16 runs as bf16, which TPUs compute in and which needs no loss scaling.")


def _translate_pretraining(keys: Keys, no_effect: list[str], refusals: Refusals) -> None:
    """Reads `pretraining_dataset` as entries of `datasets` that stream plain text."""
    if "pretrain_multipack_attn" in keys:
        del keys["pretrain_multipack_attn"]
        no_effect.append("pretrain_multipack_attn (packed examples never see each other)")
    given = keys.pop("pretraining_dataset", None)
    if not given:
        return
    if keys.get("datasets"):
        refusals.add("datasets and pretraining_dataset are both set. List all under datasets.")
    if "max_steps" not in keys:
        refusals.add("pretraining_dataset is a stream, which may have no end. Set max_steps.")
    keys["datasets"] = []
    for item in _as_list(given):
        entry = _without_empty(item) if isinstance(item, Mapping) else {"path": item}
        if entry.get("type", "pretrain") == "pretrain":
            entry["type"] = "completion"
        keys["datasets"].append({"streaming": True} | entry)


def _translate_environment(keys: Keys, refusals: Refusals) -> None:
    """Gives empty prompts to an environment that needs no data, since its `reset` writes them."""
    if not keys.get("environment_factory") or keys.get("datasets") or keys.get("test_datasets"):
        return
    if "max_steps" not in keys or isinstance(keys["environment_factory"], Mapping):
        refusals.add("Without datasets, set max_steps, and give a single environment_factory.")
    keys["datasets"] = [{"data": [{"prompt": [{"role": "user", "content": ""}]}] * EMPTY_PROMPTS}]


def _hand_keys_to_entries(keys: Keys, refusals: Refusals) -> None:
    """Gives the run's `streaming` and `chat_template_kwargs` to entries that lack their own."""
    is_streamed = keys.pop("streaming", False)
    variables = _pop_block(keys, "chat_template_kwargs", refusals)
    for key in ("datasets", "test_datasets"):
        for entry in keys.get(key, ()):
            if not isinstance(entry, dict):
                if is_streamed or variables:
                    refusals.add(f"Set streaming and chat_template_kwargs in each entry of {key}.")
                continue
            if is_streamed and key == "datasets":
                entry.setdefault("streaming", True)
            own = entry.get("chat_template_kwargs", {})
            if variables and isinstance(own, dict):
                entry["chat_template_kwargs"] = variables | own


def _drop_foreign_keys(keys: Keys, no_effect: list[str], refusals: Refusals) -> None:
    for key in list(keys):
        if key in known.NO_EFFECT:
            reason = known.REASONS.get(key)
            no_effect.append(f"{key} ({reason})" if reason else key)
            del keys[key]
        elif key in known.UNSUPPORTED:
            value = keys.pop(key)
            if value:
                refusals.add(f"{key} is not supported. {known.UNSUPPORTED[key]}")


def _overruled(keys: Keys) -> list[str]:
    """Returns the valid keys that another key's value leaves with no effect, and why."""
    found: list[str] = []

    def overrule(names: Iterable[str], reason: str) -> None:
        found.extend(f"{name} ({reason})" for name in names if keys.get(name))

    optimizer = keys.get("optimizer", "adamw")
    schedule = keys.get("lr_scheduler")
    if "adapter" not in keys:
        overrule(LORA_KEYS, "there is no adapter")
    if "lora_model_dir" in keys:
        overrule([*LORA_KEYS, "unfrozen_parameters"], "lora_model_dir sets it")
        overrule(["fix_untrained_tokens"], "the run goes on from the adapter's tokens")
    if "max_steps" in keys:
        overrule(["num_epochs"], "max_steps is set")
    if optimizer != "adamw":
        overrule(["adam_epsilon"], f"{optimizer} does not use it")
    if optimizer not in ("adamw", "lion"):
        overrule(["adam_beta1", "adam_beta2"], f"{optimizer} does not use it")
    if optimizer != "sgd":
        overrule(["momentum"], f"{optimizer} does not use it")
    if "optax_transform" in keys:
        overrule(known.BUILT_IN_OPTIMIZER_KEYS, "the optax transform sets it")
    if schedule != "warmup_stable_decay":
        overrule(known.DECAY_KEYS, "only warmup_stable_decay uses it")
    if schedule in ("constant", "constant_with_warmup"):
        overrule(["min_lr_ratio"], "the rate is constant")
    if "loraplus_lr_ratio" not in keys:
        overrule(["loraplus_lr_embedding"], "loraplus_lr_ratio is unset")
    if keys.get("push_to_hub") is False:
        overrule(["hub_model_id"], "push_to_hub is off")
    if "profiler_steps" not in keys:
        overrule(["profiler_steps_start"], "profiler_steps is unset")
    if not keys.get("use_scan_mlp"):
        overrule(["scan_mlp_chunk_size"], "use_scan_mlp is off")
    return found


# Entries of `datasets` and `test_datasets`.


def _dataset_entries(
    key: str, value: object, no_effect: list[str], refusals: Refusals
) -> list[Keys | DatasetSpec]:
    """Returns the entries for a value, which may hold entries, paths and data in memory."""
    items = _as_list(value)
    first = items[0] if items else None
    if type(first) is dict and not _is_entry(first):  # the list is itself the rows
        if first.keys() <= DatasetSpec.model_fields.keys():
            refusals.add(f"The first entry of {key} has no path. Add one.")
        return [{"data": items}]
    entries: list[Keys | DatasetSpec] = []
    for item in items:
        if isinstance(item, str | os.PathLike):
            entries.append({"path": os.fspath(item)})
        elif _is_entry(item):
            entries.append(_translate_entry(key, item, no_effect, refusals))
        elif isinstance(item, DatasetSpec):
            entries.append(item)
        else:
            entries.append({"data": item})
    return entries


def _is_entry(item: object) -> bool:
    return isinstance(item, dict) and ("path" in item or "data" in item)


def _translate_entry(key: str, given: Keys, no_effect: list[str], refusals: Refusals) -> Keys:
    entry = _without_empty(_renamed(given, known.ENTRY_RENAMED, refusals))
    for name, remedy in known.ENTRY_UNSUPPORTED.items():
        if entry.pop(name, None):
            refusals.add(f"{name} in {key} is not supported. {remedy}")
    for name in known.ENTRY_NO_EFFECT:
        if entry.pop(name, None) is not None:
            no_effect.append(f"{name} in {key}")
    if key == "test_datasets" and entry.pop("weight", None) is not None:
        no_effect.append("weight in test_datasets (each example is measured once)")
    if (name := entry.pop("field_thinking", None)) and name not in known.REASONING_FIELDS:
        own = entry.get("message_property_mappings", {})
        entry["message_property_mappings"] = {"reasoning_content": name, **own}
    if "type" in entry:
        entry["type"] = _convert_block("type", entry["type"])
    if "chat_template" in entry:
        entry["chat_template"] = _convert_template("chat_template", entry["chat_template"])
    return entry


# Conversions of one key's value. What they do not recognise is left for the schema to refuse.


def _convert_block(key: str, value: object) -> object:
    return _without_empty(value) if isinstance(value, dict) else value


def _convert_template(key: str, value: object) -> object:
    if value not in known.FAMILY_TEMPLATES:
        return value
    log.info("%s: %s stands for the tokenizer's own template.", key, value)
    return "tokenizer_default"


def _convert_time(key: str, value: object) -> object:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(?P<number>\d+(?:\.\d+)?) *(?P<unit>[a-z]*)", value.strip().lower())
    if not match or (match["unit"] or "s") not in SECONDS:
        raise UserError(
            f"{key} is {value!r}: expected seconds, or a time such as '50min' or '23h'."
        )
    return float(match["number"]) * SECONDS[match["unit"] or "s"]


def _convert_axes(key: str, value: object) -> object:
    if isinstance(value, str) and "," in value:
        return value.strip("()[] ").split(",")
    return value


def _convert_list(key: str, value: object) -> object:
    return _as_list(value)


def _convert_ids(key: str, value: object) -> object:
    return [value] if type(value) is int else value


def _convert_spelling(spellings: Mapping[Any, object], key: str, value: object) -> object:
    return spellings.get(value, value) if isinstance(value, str | bool) else value


CONVERSIONS: dict[str, Callable[[str, object], object]] = {
    "special_tokens": _convert_block,
    "chat_template": _convert_template,
    "save_interval": _convert_time,
    "training_time": _convert_time,
    "sharding_array": _convert_axes,
    "sample_prompts": _convert_list,
    "unfrozen_parameters": _convert_list,
    "fix_untrained_tokens": _convert_ids,
    "reward_funcs": _convert_list,
    "tools": _convert_list,
    "stop_strings": _convert_list,
    "dpo_loss_type": _convert_list,
    "dpo_loss_weights": _convert_list,
    "attn_mechanism": partial(_convert_spelling, known.ATTENTION_MECHANISMS),
    "gradient_checkpointing": partial(_convert_spelling, known.RECOMPUTATION_POLICIES),
    # YAML reads a bare `no` as false.
    "eval_strategy": partial(_convert_spelling, {False: "no"}),
    "save_strategy": partial(_convert_spelling, {False: "no"}),
}
