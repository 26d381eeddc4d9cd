"""A TRL script's model, adapter and quantisation as keys of the run configuration."""

import copy
import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from easydel_core.errors import UserError
from easydel_like.compat.arguments import Keys, changed, one_of, refuse_unknown
from easydel_like.compat.trl.arguments import BaseConfig, LoraConfig
from easydel_like.config.refusals import Refusals
from easydel_like.data.tokenizer import Tokenizer
from easydel_like.hub import peft
from easydel_like.hub.files import ModelFiles
from easydel_like.models.config import PretrainedConfig

# PEFT's targets when a LoraConfig names none.
USUAL_TARGETS = ["q_proj", "v_proj"]
FAMILY_TARGETS = {
    "gpt2": ["c_attn"],
    "phi3": ["qkv_proj"],
    "nemotron_h": ["q_proj", "k_proj", "v_proj", "o_proj"],
}
EXPERTS_WITH_TARGETS = ("mixtral", "gemma4", "nemotron_h")  # for other experts, PEFT has none
# Keys of `model_init_kwargs`.
LOADING_NO_EFFECT = (
    "attn_implementation",
    "device_map",
    "use_cache",
    "low_cpu_mem_usage",
    "use_safetensors",
)
# The key that each dtype turns on.
PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": None, "auto": None, "None": None}


class ModelArguments(NamedTuple):
    """The arguments of a trainer that describe the model."""

    model: str | os.PathLike[str]
    peft_config: LoraConfig | None
    quantization_config: object
    is_reward_model: bool = False


def model_keys(
    args: BaseConfig, given: ModelArguments, no_effect: list[str], refusals: Refusals
) -> Keys:
    """Returns the keys of the base model, its adapter, and the length of a row."""
    require_name("model", given.model)
    options = dict(args.model_init_kwargs or {})  # each is removed as it is translated
    files = ModelFiles(given.model, options.pop("revision", None))
    keys: Keys = {}
    if files.find(peft.CONFIG):
        if given.peft_config is not None:
            refusals.add(
                f"{files.name} is an adapter already. Remove peft_config to go on training it. "
                "For a new adapter on top, merge it with `easydel-like export --merge` first."
            )
        keys["adapter"] = "lora"
        keys["lora_model_dir"] = files.name
        if files.find("tokenizer_config.json"):
            keys["tokenizer_config"] = files.name
        files = _base_of_adapter(files)
    config = files.model_config()
    keys["base_model"] = files.name
    keys["revision_of_model"] = files.revision
    with refusals.collecting():
        keys["sequence_len"] = _sequence_length(args, config)
    if given.peft_config is not None:
        with refusals.collecting():
            keys |= _lora_keys(given.peft_config, config, given.is_reward_model)
    keys |= _quantization_keys(given.quantization_config, options, no_effect, refusals)
    keys |= _loading_keys(options, no_effect, refusals)

    if given.is_reward_model:
        keys["num_labels"] = options.pop("num_labels", 1)
    unknown = [name for name in options if not hasattr(config, name)]
    valid = [*config.fields, *LOADING_NO_EFFECT, "dtype", "revision"]
    refuse_unknown(unknown, valid, "model_init_kwargs")
    if options:
        keys["overrides_of_model_config"] = options
    return keys


def require_name(argument: str, model: object) -> None:
    """Refuses a model that is given as an object."""
    if isinstance(model, str | os.PathLike):
        return
    if model is None:
        raise UserError(
            f"{argument} is None: expected a hub id or a folder. A script takes it from "
            "--model_name_or_path."
        )
    if getattr(model, "peft_config", None):  # its `name_or_path` is the base, without the adapter
        raise UserError(
            f"{argument} is a {type(model).__name__} with an adapter: expected the adapter's "
            "folder. Pass the one that you loaded it from, or write it with "
            "save_pretrained('adapter') and pass 'adapter'."
        )
    name = getattr(model, "name_or_path", None)
    example = f", such as {name!r}" if name else ""
    raise UserError(
        f"{argument} is a {type(model).__name__}: expected a hub id or a folder{example}. If you "
        "changed the model in memory, write it with save_pretrained and pass that folder."
    )


def parts_of_processor(processor: Any) -> tuple[Tokenizer, Keys]:
    """Returns its tokenizer, with its chat template, and the settings of its image processor."""
    tokenizer = copy.deepcopy(processor.tokenizer)
    tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    settings = json.loads(processor.image_processor.to_json_string())
    names_of_classes = ("image_processor_type", "processor_class")
    return tokenizer, {name: x for name, x in settings.items() if name not in names_of_classes}


def teacher_keys(options: Keys, no_effect: list[str], refusals: Refusals) -> Keys:
    """Returns the keys that say how a teacher is held, given `teacher_model_init_kwargs`."""
    options = dict(options)
    quantization = _quantization_keys(None, options, no_effect, refusals)
    idle = ("dtype", "torch_dtype", "trust_remote_code", *LOADING_NO_EFFECT)
    refuse_unknown(options, idle, "teacher_model_init_kwargs")
    no_effect += [
        f"teacher_model_init_kwargs.{name} (it runs as the student does)" for name in options
    ]
    return {f"teacher_{key}": value for key, value in quantization.items()}


def _base_of_adapter(files: ModelFiles) -> ModelFiles:
    adapter = files.json(peft.CONFIG)
    if not adapter.get("base_model_name_or_path"):
        raise UserError(
            f"{files.name}/{peft.CONFIG} names no base model. Set base_model_name_or_path in it."
        )
    return ModelFiles(adapter["base_model_name_or_path"], adapter.get("revision"))


def _sequence_length(args: BaseConfig, model: PretrainedConfig) -> int:
    positions = model.architecture().learned_positions
    if args.max_length is None:
        if args.packing:
            raise UserError("packing needs the length of a row. Set max_length.")
        return positions or model.max_position_embeddings
    if positions and not changed(args, "max_length"):  # the default yields to a shorter model
        return min(args.max_length, positions)
    return args.max_length


def _fields(config: object) -> Keys:
    return dict(config if isinstance(config, Mapping) else vars(config))


def _lora_keys(peft_config: LoraConfig, model: PretrainedConfig, is_reward_model: bool) -> Keys:
    # PEFT holds names in sets, whose order differs between hosts.
    fields = {
        name: sorted(value) if isinstance(value, set) else value
        for name, value in _fields(peft_config).items()
        if not name.startswith("_")
    }
    if is_reward_model:  # its head is trained and saved whatever the task_type
        fields.pop("task_type", None)
    refusals = Refusals()
    for name, value in fields.items():  # one at a time, so that every wrong field is named
        with refusals.collecting():
            peft.keys_from_peft({name: value}, "peft_config")
    refusals.raise_all()
    if not fields.get("target_modules") and not _adapts_only_parameters(fields, model):
        fields["target_modules"] = FAMILY_TARGETS.get(model.model_type, USUAL_TARGETS)
    return {"adapter": "lora"} | peft.keys_from_peft(fields, "peft_config")


def _adapts_only_parameters(fields: Keys, model: PretrainedConfig) -> bool:
    """Returns whether PEFT would add no modules of its own choice to `target_parameters`."""
    wants_default = (
        fields.get("target_modules") is None and model.model_type in EXPERTS_WITH_TARGETS
    )
    return bool(fields.get("target_parameters")) and not wants_default


def _quantization_keys(
    given: object, options: Keys, no_effect: list[str], refusals: Refusals
) -> Keys:
    in_options = options.pop("quantization_config", None)
    fields = _fields(given or in_options or {})
    keys: Keys = {}
    for name in ("load_in_4bit", "load_in_8bit"):
        # BitsAndBytesConfig keeps these two under private names.
        keys[name] = bool(options.pop(name, None) or fields.get(name) or fields.get(f"_{name}"))
    if fields and not any(keys.values()):
        refusals.add(
            "quantization_config is supported only with load_in_4bit or load_in_8bit. "
            "Set one of them, and pass the model's unquantised release."
        )
    if len(fields) > 1:
        no_effect.append(
            "quantization_config's other settings (the 4-bit and 8-bit formats are fixed)"
        )
    return {name: True for name in keys if keys[name]}  # an adapter's own holds where none is set


def _loading_keys(options: Keys, no_effect: list[str], refusals: Refusals) -> Keys:
    keys: Keys = {}
    for name in ("dtype", "torch_dtype"):
        if name not in options:
            continue
        dtype = str(options.pop(name)).removeprefix("torch.")
        with refusals.collecting():
            if key := one_of(f"model_init_kwargs.{name}", dtype, PRECISIONS):
                keys[key] = True
    if options.pop("trust_remote_code", False):
        keys["trust_remote_code"] = True
    for name in LOADING_NO_EFFECT:
        if options.pop(name, None) is not None:
            no_effect.append(f"model_init_kwargs.{name}")
    return keys
