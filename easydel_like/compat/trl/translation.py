"""A TRL config as keys of the run configuration."""

import os
from collections.abc import Mapping

from easydel_core.errors import UserError
from easydel_like.compat.arguments import (
    Keys,
    changed,
    check_choices,
    one_of,
    refuse_unsupported,
    run_keys,
)
from easydel_like.compat.trl.arguments import NO_EFFECT, UNSUPPORTED, BaseConfig
from easydel_like.compat.trl.model_keys import ModelArguments, model_keys
from easydel_like.config import load_config
from easydel_like.config.refusals import Refusals
from easydel_like.data import load_tokenizer

SAME_NAME = (
    "output_dir",
    "learning_rate",
    "weight_decay",
    "label_smoothing_factor",
    "router_aux_loss_coef",
    "seed",
    "gradient_accumulation_steps",
    "eval_on_start",
    "load_best_model_at_end",
    "greater_is_better",
    "trust_remote_code",
    "lr_scheduler_kwargs",
)
TRUNCATION = {"keep_start": "truncate", "keep_end": "truncate_start"}
SHUFFLED = {"random": True, "group_by_length": True, "sequential": False}
STRATEGIES = {name: name for name in ("no", "steps", "epoch")}
CHOICES: dict[str, Mapping[str, object]] = {
    "truncation_mode": TRUNCATION,
    "train_sampling_strategy": SHUFFLED,
    "eval_strategy": STRATEGIES,
    "save_strategy": STRATEGIES,
    "logging_strategy": STRATEGIES,
}
# The key that each value of `report_to` turns on.
LOGGERS = {
    "none": None,
    "tensorboard": "use_tensorboard",
    "wandb": "use_wandb",
    "all": "use_tensorboard",
}


def translate(
    args: BaseConfig, model: ModelArguments, no_effect: list[str], refusals: Refusals
) -> Keys:
    """Returns every key of the run but those of the data.

    Args:
      args: The trainer's settings.
      model: The model, its adapter and its quantisation.
      no_effect: Receives the settings that change nothing here.
      refusals: Receives the mistakes.
    """
    with refusals.collecting():
        refuse_unsupported(vars(args), UNSUPPORTED)
    check_choices(args, CHOICES, refusals)
    no_effect += changed(args, *NO_EFFECT)
    keys = {name: getattr(args, name) for name in SAME_NAME}
    keys["bf16"] = "auto" if args.bf16 is None else args.bf16
    keys["fp16"] = args.fp16
    recomputation = args.gradient_checkpointing
    keys["gradient_checkpointing"] = True if recomputation is None else recomputation
    with refusals.collecting():
        keys |= model_keys(args, model, no_effect, refusals)
    with refusals.collecting():
        keys |= _tokenizer_keys(args)
    keys |= _optimizer_keys(args)
    for part in (_batch_keys, _warmup_keys, _interval_keys, _logger_keys):
        with refusals.collecting():
            keys |= part(args, no_effect)
    return keys | run_keys(args)


def _tokenizer_keys(args: BaseConfig) -> Keys:
    special = {name: getattr(args, name) for name in changed(args, "eos_token", "pad_token")}
    path = args.chat_template_path
    if not path or os.path.isfile(path):
        return {"special_tokens": special, "chat_template_jinja": path}
    # It names a model, whose template comes with the tokens that it uses.
    source = load_tokenizer(load_config(base_model=path, trust_remote_code=args.trust_remote_code))
    if not source.chat_template:
        raise UserError(
            f"chat_template_path is {path}, whose tokenizer has no chat template. "
            "Name one that has."
        )
    borrowed = {
        "eos_token": source.eos_token,
        "additional_special_tokens": list(source.get_added_vocab()),
    }
    return {"special_tokens": borrowed | special, "chat_template_jinja": source.chat_template}


def _batch_keys(args: BaseConfig, no_effect: list[str]) -> Keys:
    if args.data_seed not in (None, args.seed):
        no_effect.append("data_seed (seed sets the order)")
    if args.train_sampling_strategy == "group_by_length":
        no_effect.append("group_by_length")
    keys: Keys = {
        "excess_length_strategy": one_of("truncation_mode", args.truncation_mode, TRUNCATION),
        "shuffle": one_of("train_sampling_strategy", args.train_sampling_strategy, SHUFFLED),
        "sample_packing": args.packing,
        "eval_sample_packing": args.eval_packing,
        "eval_batch_size": args.per_device_eval_batch_size,
    }
    if not args.global_batch_size:
        keys["micro_batch_size"] = args.per_device_train_batch_size
    elif changed(args, "per_device_train_batch_size"):
        no_effect.append("per_device_train_batch_size (global_batch_size is set)")
    if args.max_steps > 0:
        keys["max_steps"] = args.max_steps
    else:
        keys["num_epochs"] = args.num_train_epochs
    return keys


def _optimizer_keys(args: BaseConfig) -> Keys:
    keys: Keys = {
        "optimizer": args.optim,
        "optim_args": _parse_optim_args(args.optim_args or ""),
        "lr_scheduler": args.lr_scheduler_type,
        "max_grad_norm": args.max_grad_norm or 0,
    }
    for name in changed(args, "adam_beta1", "adam_beta2", "adam_epsilon"):
        keys[name] = getattr(args, name)
    if "lion" in args.optim:  # transformers gives Lion AdamW's default, which is not ours for it
        keys["adam_beta2"] = args.adam_beta2
    return keys


def _parse_optim_args(text: str) -> dict[str, str]:
    """Reads text such as "momentum=0.9, nesterov=True"."""
    pairs = [pair.partition("=") for pair in text.replace(" ", "").split(",") if pair]
    return {name: value for name, _, value in pairs}


def _warmup_keys(args: BaseConfig, no_effect: list[str]) -> Keys:
    if args.lr_scheduler_type == "constant":  # transformers gives it no warm-up
        for name in changed(args, "warmup_steps", "warmup_ratio"):
            no_effect.append(f"{name} (use constant_with_warmup)")
        return {}
    if not args.warmup_steps:
        return {"warmup_ratio": args.warmup_ratio or 0}
    if changed(args, "warmup_ratio"):
        no_effect.append("warmup_ratio (warmup_steps is set)")
    return {"warmup_steps": args.warmup_steps}


def _interval_keys(args: BaseConfig, no_effect: list[str]) -> Keys:
    """Returns when to evaluate, save and log."""
    keys: Keys = {"save_total_limit": args.save_total_limit or 0}
    intervals = {"eval": args.eval_steps or args.logging_steps, "save": args.save_steps}
    for kind, interval in intervals.items():
        name = f"{kind}_strategy"
        strategy = one_of(name, getattr(args, name), STRATEGIES)
        keys[name] = strategy
        if strategy != "steps":
            if changed(args, f"{kind}_steps"):
                no_effect.append(f"{kind}_steps ({name} is {strategy!r})")
        elif interval:
            keys[f"{kind}_steps"] = interval
        else:
            keys[name] = "end"
    if one_of("logging_strategy", args.logging_strategy, STRATEGIES) == "steps":
        if args.logging_steps <= 0:
            raise UserError(
                f"logging_steps is {args.logging_steps}: expected a count, or a share below 1."
            )
        if args.logging_steps >= 1:
            keys["logging_steps"] = args.logging_steps
    if metric := args.metric_for_best_model:
        keys["metric_for_best_model"] = metric
    return keys


def _logger_keys(args: BaseConfig, no_effect: list[str]) -> Keys:
    names = [args.report_to] if isinstance(args.report_to, str) else args.report_to or []
    keys: Keys = {}
    for name in names:
        if key := one_of("report_to", name, LOGGERS):
            keys[key] = True
    if "use_wandb" in keys:
        keys["wandb_project"] = os.environ.get("WANDB_PROJECT") or args.project
        keys["wandb_name"] = args.run_name
        return keys
    no_effect += changed(args, "project")
    if args.run_name != args.output_dir:  # transformers' own class copies one to the other
        no_effect += changed(args, "run_name")
    return keys
