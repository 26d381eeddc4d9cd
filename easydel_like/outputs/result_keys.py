"""The keys that measure a stored result, from what its folder says of its base and its run."""

import os
from collections.abc import Mapping
from typing import Any

from easydel_core.errors import UserError
from easydel_like.assembly.metadata import ExportMetadata
from easydel_like.config import RunConfig
from easydel_like.config.loading import ConfigSource
from easydel_like.config.objectives import DEFAULT_BETAS, ObjectiveKeys
from easydel_like.config.online import OnlineKeys
from easydel_like.config.schema import DataKeys, LossKeys
from easydel_like.config.yaml_file import read_yaml
from easydel_like.console import log
from easydel_like.hub import peft
from easydel_like.hub.export_files import holds_export
from easydel_like.hub.files import ModelFiles
from easydel_like.io.durable import json_object
from easydel_like.io.paths import as_path
from easydel_like.reporting.runs import RUN_FILE

DATA_KEYS = ("datasets", "test_datasets", "eval_tasks")
BATCH_KEYS = ("global_batch_size", "micro_batch_size", "gradient_accumulation_steps")
# A run's keys that decide what its evaluation measures. Its export has the tokenizer's.
MEASURING_KEYS = {
    *DataKeys.model_fields,
    *LossKeys.model_fields,
    *ObjectiveKeys.model_fields,
    *OnlineKeys.model_fields,
    *DATA_KEYS,
    *BATCH_KEYS,
    "bf16",
    "int8_matmul",
    "eot_tokens",
    "eval_batch_size",
    "max_eval_steps",
    "max_steps",  # it says how far a stream is read
} - {"neftune_noise_alpha"}


def with_result_keys(source: ConfigSource | None, overrides: Mapping[str, Any]) -> ConfigSource:
    """Returns a configuration that also names the base and the kind of any adapter in it.

    `source` may also be the folder of an adapter or a model. Its run's data and settings then
    stand, where `overrides` give no others.
    """
    if isinstance(source, RunConfig):
        return source
    if source is None or isinstance(source, Mapping):
        keys = dict(source or {})
    elif as_path(source).is_dir():
        keys = _keys_of_folder(source, overrides)
    else:
        keys = read_yaml(source)
    given = keys | dict(overrides)
    added = {}
    if given.get("lora_model_dir") and not given.get("adapter"):
        trained_with = ExportMetadata.read(ModelFiles(given["lora_model_dir"])).config
        added["adapter"] = trained_with.get("adapter") or "lora"
    if given.get("lora_model_dir") and not given.get("base_model"):
        added |= _base_of(ModelFiles(given["lora_model_dir"]))
    is_file = isinstance(source, str | os.PathLike) and not as_path(source).is_dir()
    # A file is read again where it can be, so that its errors name it.
    return source if is_file and source and not added else keys | added


def _base_of(adapter: ModelFiles) -> dict[str, Any]:
    fields = adapter.json(peft.CONFIG)
    if not fields.get("base_model_name_or_path"):
        raise UserError(f"The adapter {adapter.name} does not name its base. Set base_model.")
    base = {"base_model": fields["base_model_name_or_path"]}
    return base | {"revision_of_model": fields.get("revision")}


def _keys_of_folder(name: str | os.PathLike[str], overrides: Mapping[str, Any]) -> dict[str, Any]:
    folder = as_path(name)
    if not holds_export(folder):
        raise UserError(
            f"{folder} holds no adapter or model. To measure a checkpoint, first write it as one "
            "with `easydel-like export`."
        )
    run = json_object(folder / RUN_FILE).get("config", {})
    defaults = RunConfig(base_model="").model_dump(mode="json")
    keys = {key: x for key, x in run.items() if key in MEASURING_KEYS and x != defaults[key]}
    entries = [*keys.get("datasets", ()), *keys.get("test_datasets", ())]
    has_own_data = any(overrides.get(key) for key in DATA_KEYS)
    replaced: list[str] = []
    if has_own_data or not all(entry["path"] for entry in entries):  # some was in memory
        replaced += [*DATA_KEYS, "val_set_size"]
    if overrides.keys() & BATCH_KEYS:
        replaced += BATCH_KEYS
    keys = {key: x for key, x in keys.items() if key not in replaced}
    if keys.keys() & DATA_KEYS:
        log.info("The data is that of the run in %s.", folder)
    elif not has_own_data:
        raise UserError(
            f"{folder} names no data to measure it on. Give some, as in --test-datasets FILE."
        )
    _refuse_unstored_functions(folder, keys, overrides)
    if (folder / peft.CONFIG).exists():
        return keys | {"lora_model_dir": os.fspath(folder)}
    rl = keys.get("rl")
    has_kl_term = rl in DEFAULT_BETAS and keys.get("rl_beta", DEFAULT_BETAS[rl])
    if rl in ("dpo", "ipo", "kto") or has_kl_term:
        keys.setdefault("ref_model", run["base_model"])
    return keys | {"base_model": os.fspath(folder)}


def _refuse_unstored_functions(
    folder: object, stored: Mapping[str, Any], overrides: Mapping[str, Any]
) -> None:
    """Refuses to go on without a function that is needed, of which only the name was stored."""
    given = {**stored, **overrides}
    has_only_tasks = given.get("eval_tasks") and not (
        given.get("test_datasets") or given.get("val_set_size")
    )
    needed = {
        "reward_funcs": [] if has_only_tasks else stored.get("reward_funcs", []),
        "eval_tasks": [
            task["function"] for task in stored.get("eval_tasks", []) if task.get("function")
        ],
    }
    for key, names in needed.items():
        unstored = [x for x in names if "." not in x and "/" not in x and not os.path.isdir(x)]
        if unstored and key not in overrides:
            raise UserError(
                f"The run in {folder} was given the function {unstored[0]} from Python, and a "
                f"folder holds no code. Give {key} again."
            )
