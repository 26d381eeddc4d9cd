"""`SFTConfig`, the model and its adapter as keys of the run configuration."""

import os
from collections.abc import Mapping
from typing import Any

from easydel_core.errors import UserError
from easydel_like.compat.arguments import (
    Keys,
    changed,
    check_choices,
    one_of,
    refuse_unknown,
    refuse_unsupported,
    run_keys,
)
from easydel_like.compat.trl.arguments import NO_EFFECT, UNSUPPORTED, SFTConfig
from easydel_like.config import load_config
from easydel_like.config.refusals import Refusals
from easydel_like.data import load_tokenizer
from easydel_like.hub import peft
from easydel_like.hub.files import ModelFiles
from easydel_like.models.config import PretrainedConfig

SAME_NAME = (
    "output_dir", "learning_rate", "weight_decay", "label_smoothing_factor", "router_aux_loss_coef", "seed",
    "gradient_accumulation_steps", "eval_on_start", "load_best_model_at_end", "greater_is_better", "trust_remote_code",
    "lr_scheduler_kwargs",
)  # fmt: skip
TRUNCATION = {"keep_start": "truncate", "keep_end": "truncate_start"}
SHUFFLED = {"random": True, "group_by_length": True, "sequential": False}
STRATEGIES = {name: name for name in ("no", "steps", "epoch")}
CHOICES: dict[str, Mapping[str, Any]] = {
    "loss_type": dict.fromkeys(("nll", "chunked_nll")),
    "truncation_mode": TRUNCATION,
    "train_sampling_strategy": SHUFFLED,
    "eval_strategy": STRATEGIES,
    "save_strategy": STRATEGIES,
    "logging_strategy": STRATEGIES,
}
LOGGERS = {"none": (), "tensorboard": ("use_tensorboard",), "wandb": ("use_wandb",), "all": ("use_tensorboard",)}
# PEFT's targets when a LoraConfig names none.
DEFAULT_TARGETS = {"gpt2": ["c_attn"], "phi3": ["qkv_proj"]}
LOADING_NO_EFFECT = ("attn_implementation", "device_map", "use_cache", "low_cpu_mem_usage", "use_safetensors")
COMPUTES_IN_BF16 = {"bfloat16": True, "float32": False, "auto": False, "None": False}


def translate(
    args: SFTConfig,
    model: Any,
    peft_config: Any,
    quantization: Any,
    idle: list[str],
    refusals: Refusals,
) -> Keys:
    """Everything but the data.

    It adds to `idle` what has no effect, and to `refusals` the mistakes.
    """
    with refusals.collecting():
        refuse_unsupported(vars(args), UNSUPPORTED)
    check_choices(args, CHOICES, refusals)
    idle += changed(args, *NO_EFFECT)
    keys = {name: getattr(args, name) for name in SAME_NAME} | {
        "bf16": "auto" if args.bf16 is None else args.bf16,
        "gradient_checkpointing": True if args.gradient_checkpointing is None else args.gradient_checkpointing,
    }
    with refusals.collecting():
        keys |= _model(args, model, peft_config, quantization, idle, refusals)
    with refusals.collecting():
        keys |= _tokenizer(args)
    for part in (_batches, _optimizer, _cadence, _loggers):
        with refusals.collecting():
            keys |= part(args, idle)
    return keys | run_keys(args)


def _batches(args: SFTConfig, idle: list[str]) -> Keys:
    idle += ["data_seed (seed sets the order)"] * (args.data_seed not in (None, args.seed))
    idle += ["group_by_length"] * (args.train_sampling_strategy == "group_by_length")
    keys = {
        "excess_length_strategy": one_of("truncation_mode", args.truncation_mode, TRUNCATION),
        "shuffle": one_of("train_sampling_strategy", args.train_sampling_strategy, SHUFFLED),
        "sample_packing": args.packing,
        "eval_sample_packing": args.eval_packing,
        "micro_batch_size": None if args.global_batch_size else args.per_device_train_batch_size,
        "eval_batch_size": args.per_device_eval_batch_size,
    }
    if args.global_batch_size:
        idle += [f"{name} (global_batch_size is set)" for name in changed(args, "per_device_train_batch_size")]
    if args.max_steps > 0:
        return keys | {"max_steps": args.max_steps}
    return keys | {"num_epochs": args.num_train_epochs}


def _model(
    args: SFTConfig,
    model: Any,
    peft_config: Any,
    quantization: Any,
    idle: list[str],
    refusals: Refusals,
) -> Keys:
    if not isinstance(model, str | os.PathLike):
        name = getattr(model, "name_or_path", None)
        raise UserError(
            f"model is a {type(model).__name__}: expected a hub id or a folder{f', such as {name!r}' if name else ''}. "
            "If you changed the model in memory, write it with save_pretrained and pass that folder."
        )
    options = dict(args.model_init_kwargs or {})
    files = ModelFiles(model, options.pop("revision", None))
    keys: Keys = {}
    if files.find(peft.CONFIG):
        if peft_config is not None:
            refusals.add(f"{files.name} is an adapter already. Remove peft_config to go on training it.")
        adapter = files.json(peft.CONFIG)
        if not adapter.get("base_model_name_or_path"):
            raise UserError(f"{files.name}/{peft.CONFIG} names no base model. Set base_model_name_or_path in it.")
        keys = {"adapter": "lora", "lora_model_dir": files.name}
        keys |= {"tokenizer_config": files.name} if files.find("tokenizer_config.json") else {}
        files = ModelFiles(adapter["base_model_name_or_path"], adapter.get("revision"))
    config = files.model_config()
    keys |= {"base_model": files.name, "revision_of_model": files.revision}
    with refusals.collecting():
        keys["sequence_len"] = _length(args, config)
    if peft_config is not None:
        with refusals.collecting():
            keys |= _lora(peft_config, config)
    in_options = options.pop("quantization_config", None)
    bits = _fields(quantization or in_options or {})
    keys |= {
        name: bool(options.pop(name, None) or bits.get(name) or bits.get(f"_{name}"))
        for name in ("load_in_4bit", "load_in_8bit")
    }
    if bits and not (keys["load_in_4bit"] or keys["load_in_8bit"]):
        refusals.add("quantization_config is supported only with load_in_4bit or load_in_8bit. Set one, or remove it.")
    idle += ["quantization_config's other settings (the 4-bit and 8-bit formats are fixed)"] * (len(bits) > 1)
    for name in options.keys() & {"dtype", "torch_dtype"}:
        dtype = str(options.pop(name)).removeprefix("torch.")
        with refusals.collecting():
            if one_of(f"model_init_kwargs.{name}", dtype, COMPUTES_IN_BF16):
                keys["bf16"] = True
    if options.pop("trust_remote_code", False):
        keys["trust_remote_code"] = True
    idle += [f"model_init_kwargs.{name}" for name in LOADING_NO_EFFECT if options.pop(name, None) is not None]
    unknown = [name for name in options if not hasattr(config, name)]
    refuse_unknown(unknown, [*config.fields, *LOADING_NO_EFFECT, "dtype", "revision"], "model_init_kwargs")
    return keys | {"overrides_of_model_config": options}


def _length(args: SFTConfig, model: PretrainedConfig) -> int:
    positions = model.architecture().learned_positions
    if args.max_length is None:
        if args.packing:
            raise UserError("packing needs the length of a row. Set max_length.")
        return positions or model.max_position_embeddings
    return args.max_length if changed(args, "max_length") else min(args.max_length, positions or args.max_length)


def _fields(config: Any) -> dict[str, Any]:
    return dict(config if isinstance(config, Mapping) else vars(config))


def _lora(peft_config: Any, model: PretrainedConfig) -> Keys:
    # PEFT holds names in sets, whose order differs between hosts.
    fields = {
        name: sorted(value) if isinstance(value, set) else value
        for name, value in _fields(peft_config).items()
        if not name.startswith("_")
    }
    refusals = Refusals()
    for name, value in fields.items():
        with refusals.collecting():
            peft.keys_from_peft({name: value}, "peft_config")
    refusals.raise_all()
    targets = fields.get("target_modules") or DEFAULT_TARGETS.get(model.model_type, ["q_proj", "v_proj"])
    return {"adapter": "lora"} | peft.keys_from_peft(fields | {"target_modules": targets}, "peft_config")


def _tokenizer(args: SFTConfig) -> Keys:
    keys: Keys = {"special_tokens": {name: getattr(args, name) for name in changed(args, "eos_token", "pad_token")}}
    if not (path := args.chat_template_path) or os.path.isfile(path):
        return keys | {"chat_template_jinja": path}
    source = load_tokenizer(load_config(base_model=path, trust_remote_code=args.trust_remote_code))
    if not source.chat_template:
        raise UserError(f"chat_template_path is {path}, whose tokenizer has no chat template. Name one that has.")
    special = {"eos_token": source.eos_token, "additional_special_tokens": list(source.get_added_vocab())}
    return {"chat_template_jinja": source.chat_template, "special_tokens": special | keys["special_tokens"]}


def _optimizer(args: SFTConfig, idle: list[str]) -> Keys:
    keys = {name: getattr(args, name) for name in changed(args, "adam_beta1", "adam_beta2", "adam_epsilon")}
    keys |= {"adam_beta2": args.adam_beta2} if "lion" in args.optim else {}
    pairs = (pair.partition("=") for pair in (args.optim_args or "").replace(" ", "").split(",") if pair)
    keys |= {"optim_args": {name: value for name, _, value in pairs}}
    keys |= {"optimizer": args.optim, "lr_scheduler": args.lr_scheduler_type, "max_grad_norm": args.max_grad_norm or 0}
    if args.lr_scheduler_type == "constant":  # transformers gives it no warm-up
        idle += [f"{name} (use constant_with_warmup)" for name in changed(args, "warmup_steps", "warmup_ratio")]
        return keys
    if args.warmup_steps:
        idle += [f"{name} (warmup_steps is set)" for name in changed(args, "warmup_ratio")]
    return keys | (
        {"warmup_steps": args.warmup_steps} if args.warmup_steps else {"warmup_ratio": args.warmup_ratio or 0}
    )


def _cadence(args: SFTConfig, idle: list[str]) -> Keys:
    keys: Keys = {"save_total_limit": args.save_total_limit or 0}
    for kind, interval in (("eval", args.eval_steps or args.logging_steps), ("save", args.save_steps)):
        name = f"{kind}_strategy"
        keys[name] = one_of(name, getattr(args, name), STRATEGIES)
        if keys[name] == "steps" and interval:
            keys[f"{kind}_steps"] = interval
        elif keys[name] == "steps":
            keys[name] = "end"
        else:
            idle += [f"{steps} ({name} is {keys[name]!r})" for steps in changed(args, f"{kind}_steps")]
    if one_of("logging_strategy", args.logging_strategy, STRATEGIES) == "steps":
        if args.logging_steps <= 0:
            raise UserError(f"logging_steps is {args.logging_steps}: expected a count, or a share below 1.")
        keys["logging_steps"] = args.logging_steps if args.logging_steps >= 1 else None
    metric = args.metric_for_best_model
    return keys | {"metric_for_best_model": metric and metric.replace("mean_token_accuracy", "accuracy")}


def _loggers(args: SFTConfig, idle: list[str]) -> Keys:
    names = [args.report_to] if isinstance(args.report_to, str) else args.report_to or []
    keys: Keys = {key: True for name in names for key in one_of("report_to", name, LOGGERS)}
    if "use_wandb" not in keys:
        idle += changed(args, "project", *["run_name"] * (args.run_name != args.output_dir))
        return keys
    return keys | {"wandb_project": os.environ.get("WANDB_PROJECT") or args.project, "wandb_name": args.run_name}
