"""What `evaluate` measures, and the keys of its run that it is measured with."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from easydel_core.errors import UserError
from easydel_like.assembly.stored_keys import Keys, restored
from easydel_like.config import RunConfig, load_config
from easydel_like.config.loading import ConfigSource, read_config
from easydel_like.config.objectives import ObjectiveKeys
from easydel_like.config.online import OnlineKeys
from easydel_like.config.schema import KEYS_FIXED_ON_RESUME, DataKeys, LossKeys, given_keys
from easydel_like.config.tools import CODE_KEYS, ToolKeys
from easydel_like.config.yaml_file import read_yaml
from easydel_like.console import log
from easydel_like.hub.export_files import holds_export
from easydel_like.hub.files import ModelFiles
from easydel_like.io.paths import as_path
from easydel_like.outputs.opening import StoredResult
from easydel_like.rl.reward_model import names_a_model

DATA_KEYS = ("datasets", "test_datasets", "eval_tasks")
BATCH_KEYS = ("global_batch_size", "micro_batch_size", "gradient_accumulation_steps")
RULE_KEYS = ("data_version", "chat_template_date")  # the same rows give other tokens without them
# The keys that are fixed on a resume shape the maths, and none of them names a place or code.
METHOD_KEYS = {
    *KEYS_FIXED_ON_RESUME & {*ObjectiveKeys.model_fields, *OnlineKeys.model_fields},
    *KEYS_FIXED_ON_RESUME & ToolKeys.model_fields.keys(),
    "teacher_model",
    "precompute_ref_log_probs",
    "num_generations_eval",
    "reward_funcs",  # only if they are all models
}
MEASURING_KEYS = {
    *KEYS_FIXED_ON_RESUME & {*DataKeys.model_fields, *LossKeys.model_fields},
    *METHOD_KEYS,
    *DATA_KEYS,
    *BATCH_KEYS,
    *RULE_KEYS,
    "excess_length_strategy",
    "eval_sample_packing",
    "pad_to_sequence_len",
    "bf16",
    "int8_matmul",
    "eot_tokens",
    "eval_batch_size",
    "max_eval_steps",
    "max_steps",  # it says how far a stream is read
} - {"neftune_noise_alpha"}


class Measurement(NamedTuple):
    result: StoredResult
    config: RunConfig


def what_to_measure(source: ConfigSource | None, overrides: Mapping[str, Any]) -> Measurement:
    """Returns the result that a folder holds or a job names, and the keys to measure it with."""
    if isinstance(source, RunConfig):
        keys = given_keys(source)
    elif source is None or isinstance(source, Mapping):
        keys = dict(source or {})
    elif as_path(source).is_dir():
        return _of_folder(StoredResult.find(source), overrides)
    else:
        keys = read_yaml(source)
    given = {key: x for key, x in (keys | dict(overrides)).items() if x is not None}
    added = {}
    if given.get("lora_model_dir"):
        result = StoredResult(ModelFiles(given["lora_model_dir"]))
        added = {"adapter": "lora"} | (result.model_keys(given) if result.is_adapter else {})
    config = load_config(source, **dict(overrides) | _without(added, list(given)))
    if not config.lora_model_dir:
        result = StoredResult(ModelFiles(config.base_model, config.revision_of_model))
    return Measurement(result, config.replace(**restored(result.run, RULE_KEYS, given)))


def _of_folder(result: StoredResult, overrides: Mapping[str, Any]) -> Measurement:
    folder = result.path
    if not result.manifest and not holds_export(folder):
        raise UserError(f"{folder} holds no adapter, model or checkpoint. Check the path.")
    keys = restored(result.run, MEASURING_KEYS, overrides)
    entries = [*keys.get("datasets", ()), *keys.get("test_datasets", ())]
    has_own_data = any(overrides.get(key) for key in DATA_KEYS)
    replaced: list[str] = []
    if has_own_data or not all(entry["path"] for entry in entries):  # some was in memory
        replaced += [*DATA_KEYS, "val_set_size"]
    if overrides.keys() & BATCH_KEYS:
        replaced += BATCH_KEYS
    if not result.is_adapter:
        replaced.append("int8_matmul")  # a checkpoint has it among its model's keys
    keys = _without(keys, replaced)
    if keys.keys() & DATA_KEYS:
        log.info("The data is that of the run in %s.", folder)
    elif not has_own_data:
        raise UserError(
            f"{folder} names no data to measure it on. Give some, as in --test-datasets FILE."
        )

    chosen = keys | dict(overrides)
    has_rows = chosen.get("test_datasets") or chosen.get("val_set_size")
    if chosen.get("eval_tasks") and not has_rows:  # so no reward is needed
        keys = _without(keys, [*METHOD_KEYS, "datasets"])
    for key in CODE_KEYS:
        is_used = key == "tools" or has_rows or not chosen.get("eval_tasks")
        is_given = any(given.partition(".")[0] in (key, "trl") for given in overrides)
        if is_used and not is_given and (stored := result.run.get(key)):
            raise _refusal(result, key, stored[0] if isinstance(stored, list) else str(stored))
    if functions := [name for name in keys.get("reward_funcs", ()) if not names_a_model(name)]:
        if not any(key.partition(".")[0] == "trl" for key in overrides):
            raise _refusal(result, "reward_funcs", functions[0])
        del keys["reward_funcs"]
    if chosen.get("test_datasets"):
        keys.pop("datasets", None)
    config = read_config(keys | result.model_keys(overrides), overrides, needs_base=False)
    for key, function in _functions(config):
        if key in keys:
            raise _refusal(result, key, function)
    return Measurement(result, config)


def _without(keys: Keys, names: list[str]) -> Keys:
    return {key: value for key, value in keys.items() if key not in names}


def _functions(config: RunConfig) -> Iterator[tuple[str, object]]:
    """Yields each function that the data's keys would import, with the key that names it."""
    for key in ("datasets", "test_datasets"):
        yield from ((key, entry.transform) for entry in getattr(config, key) if entry.transform)
    yield from (("eval_tasks", task.function) for task in config.eval_tasks if task.function)


def _refusal(result: StoredResult, key: str, function: object) -> UserError:
    flag = "--lora-model-dir" if result.is_adapter else "--base-model"
    other = "" if result.manifest else f", or evaluate the job's file with {flag} {result.path}"
    return UserError(
        f"The run in {result.path} used the function {function}, and a folder cannot choose code "
        f"to run. Give {key} again{other}."
    )
