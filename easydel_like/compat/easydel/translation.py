"""`TrainArguments` as keys of the run configuration."""

import contextlib
import importlib.util
import math
import netrc
import os
from typing import Any
from urllib.parse import urlparse

import jax.numpy as jnp

from easydel_core.errors import UserError
from easydel_like.compat.arguments import Keys, changed, one_of, refuse_unknown, run_keys
from easydel_like.compat.easydel.arguments import NO_EFFECT, EasyDeLXRapTureConfig, TrainArguments
from easydel_like.config.refusals import Refusals
from easydel_like.console import log
from easydel_like.models import execution
from easydel_like.models.config import PretrainedConfig
from easydel_like.models.parameters import parameters_of
from easydel_like.runtime import hosts

# Our schedule, and the arguments that it reads.
SCHEDULES = {
    "none": ("constant", ()),
    "linear": ("linear", ("learning_rate_end",)),
    "cosine": ("cosine", ()),
    "warm_up_linear": ("linear", ("learning_rate_end", "warmup_steps")),
    "warm_up_cosine": ("cosine", ("learning_rate_end", "warmup_steps")),
}
OPTIMIZER_KEYS = {
    "b1": "adam_beta1", "b2": "adam_beta2", "eps": "adam_epsilon", "weight_decay": "weight_decay",
    "clip_grad": "max_grad_norm",
}  # fmt: skip
SAME_NAME = (
    "learning_rate", "weight_decay", "max_grad_norm", "label_smoothing_factor", "seed", "logging_steps",
    "load_in_4bit", "load_in_8bit", "use_tensorboard", "gradient_accumulation_steps",
)  # fmt: skip
DTYPES = {"float32": "float32", "bfloat16": "bfloat16"}


def translate(arguments: TrainArguments, model: PretrainedConfig, idle: list[str], refusals: Refusals) -> Keys:
    """Everything but the data and the weights' source.

    It adds to `idle` what has no effect, and to `refusals` the mistakes.
    """
    idle += changed(arguments, *NO_EFFECT)
    keys = {name: getattr(arguments, name) for name in SAME_NAME} | {
        "output_dir": os.path.join(arguments.save_dir, arguments.model_name),
        "sequence_len": arguments.max_sequence_length,
        "label_smoothing_style": "t5x",
    }
    keys |= _execution(arguments, model) | _wandb(arguments)
    for part in (_duration, _schedule):
        with refusals.collecting():
            keys |= part(arguments, idle)
    for plain_part in (_optimizer, _dtypes):
        with refusals.collecting():
            keys |= plain_part(arguments)
    if arguments.rapture_config:
        with refusals.collecting():
            keys |= _lora(arguments.rapture_config, model, idle)
        keys["merge_lora"] = arguments.merge_lora_rapture_parameters
    return keys | run_keys(arguments)


def _execution(arguments: TrainArguments, model: PretrainedConfig) -> Keys:
    keys = {name: getattr(model, name) for name in changed(model.execution, *execution.FIELDS) if name != "axis_dims"}
    policy = arguments.gradient_checkpointing
    return keys | {
        "sharding_array": model.axis_dims,
        "gradient_checkpointing": model.gradient_checkpointing if policy is None else policy or False,
    }


def _duration(arguments: TrainArguments, idle: list[str]) -> Keys:
    """EasyDeL's batch size and steps are those of a forward pass; ours are those of an update."""
    passes = arguments.gradient_accumulation_steps
    for name in ("total_batch_size", "gradient_accumulation_steps"):
        if not isinstance(value := getattr(arguments, name), int) or value < 1:
            raise UserError(f"{name} is {value!r}: expected a whole number above 0.")
    doubled = arguments.force_batch_and_gradient_accumulation_steps_calculation
    keys: Keys = {
        "global_batch_size": arguments.total_batch_size * passes * (passes if doubled else 1),
        "eval_strategy": "end" if arguments.do_eval else "no",
        "max_eval_steps": arguments.max_evaluation_steps,
        "save_total_limit": arguments.save_total_limit or (0 if arguments.save_steps else 1),
    }
    if arguments.max_training_steps is None:
        keys["num_epochs"] = arguments.num_train_epochs
    else:
        keys["max_steps"] = math.ceil(arguments.max_training_steps / passes)
    if arguments.save_steps:
        keys["save_steps"] = math.ceil(arguments.save_steps / passes)
    elif not arguments.do_last_save and not arguments.save_interval:
        keys["save_strategy"] = "no"
    idle += [f"{name} (the result is always exported)" for name in changed(arguments, "do_last_save")]
    return keys


def _schedule(arguments: TrainArguments, idle: list[str]) -> Keys:
    schedule, used = one_of("scheduler", arguments.scheduler, SCHEDULES)
    unused = changed(arguments, *(name for name in ("learning_rate_end", "warmup_steps") if name not in used))
    idle += [f"{name} (the {arguments.scheduler} schedule does not use it)" for name in unused]
    end = (arguments.learning_rate_end or 0) if "learning_rate_end" in used else 0
    if end > arguments.learning_rate:
        raise UserError(f"learning_rate_end is {end}, above learning_rate {arguments.learning_rate}. Lower it.")
    return {
        "lr_scheduler": schedule,
        "warmup_steps": arguments.warmup_steps if "warmup_steps" in used else 0,
        "min_lr_ratio": end and end / arguments.learning_rate,
    }


def _optimizer(arguments: TrainArguments) -> Keys:
    extra = arguments.extra_optimizer_kwargs or {}
    refuse_unknown(extra, OPTIMIZER_KEYS, "extra_optimizer_kwargs")
    return {OPTIMIZER_KEYS[name]: value for name, value in extra.items()} | {
        "optimizer": str(arguments.optimizer) if isinstance(arguments.optimizer, str) else arguments.optimizer,
    }


def _dtypes(arguments: TrainArguments) -> Keys:
    """As in EasyDeL, the model's own dtype is the one it computes in, and the argument's the one it is saved in."""

    def first(name: str, *choices: Any) -> str:
        return one_of(name, jnp.dtype(next(choice for choice in choices if choice is not None)).name, DTYPES)

    model, rapture = arguments.configs_to_initialize_model_class or {}, arguments.rapture_config
    trained = first(
        "param_dtype", rapture and rapture.dtype, arguments.param_dtype, model.get("param_dtype"), "float32"
    )
    if trained == "bfloat16":
        setting = "the rapture config's dtype" if rapture else "param_dtype"
        log.warning("Trained weights are bfloat16, which loses small updates. To keep them, make %s float32.", setting)
    return {
        "bf16": first("dtype", model.get("dtype"), arguments.dtype, "bfloat16") == "bfloat16",
        "export_dtype": first("dtype", arguments.dtype, model.get("dtype"), "bfloat16"),
        "param_dtype": trained,
    }


def _lora(rapture: EasyDeLXRapTureConfig, model: PretrainedConfig, idle: list[str]) -> Keys:
    if not rapture.lora_fine_tune_parameters:
        raise UserError("The rapture config needs lora_fine_tune_parameters, such as ['q_proj', 'v_proj'].")
    idle += changed(rapture, "tune_vectors", "verbose")
    parameters = parameters_of(model).values()
    matrices = {p.module(layer) for p in parameters if p.kind in ("kernel", "embedding") for layer in p.layers}

    def endings(name: str) -> list[str]:
        """PEFT matches a module's ending, so a parent such as `mlp` stands for each module in it."""
        found = {name + f".{module}".partition(f".{name}")[2] for module in matrices if name in module.split(".")}
        return sorted(found) or [name]

    # PEFT would take `norm` for every module whose name ends so.
    in_full = {
        p.module(None).rpartition(".")[2]: p.module(None) for p in parameters if p.kind == "scale" and not p.stacked
    }
    whole = [in_full.get(name, name) for name in rapture.fully_fine_tune_parameters or ()]
    return {
        "adapter": "lora",
        "lora_r": rapture.lora_dim,
        "lora_alpha": 1,
        "lora_target_modules": [ending for name in rapture.lora_fine_tune_parameters for ending in endings(name)],
        "lora_modules_to_save": whole,
        "peft_ensure_weight_tying": model.tie_word_embeddings
        and not {"embed_tokens", "wte", "lm_head"}.isdisjoint(whole),
    }


def _wandb(arguments: TrainArguments) -> Keys:
    """EasyDeL logs there by default, so a machine that cannot must still train."""
    if arguments.use_wandb is False:
        return {}
    package = importlib.util.find_spec("wandb")
    ready = bool(package and package.origin and (arguments.use_wandb or _is_logged_in()))
    if not hosts.from_all_hosts(ready)[0]:
        log.info("Weights & Biases is not installed or not logged in, so nothing is sent to it.")
        return {}
    return {"wandb_project": f"EasyDeL-{arguments.model_name}", "wandb_entity": arguments.wandb_entity}


def _is_logged_in() -> bool:
    if os.environ.get("WANDB_API_KEY"):
        return True
    with contextlib.suppress(OSError, netrc.NetrcParseError):
        server = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
        return server in netrc.netrc(os.environ.get("NETRC")).hosts
    return False
