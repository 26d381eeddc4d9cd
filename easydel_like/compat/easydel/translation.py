"""`TrainArguments` as keys of the run configuration."""

import importlib.util
import math
import netrc
import os
from typing import NamedTuple
from urllib.parse import urlparse

import jax.numpy as jnp
from jax.typing import DTypeLike

from easydel_core.errors import UserError
from easydel_like.compat.arguments import Keys, changed, one_of, refuse_unknown, run_keys
from easydel_like.compat.easydel.arguments import NO_EFFECT, EasyDeLXRapTureConfig, TrainArguments
from easydel_like.config.refusals import Refusals
from easydel_like.console import log
from easydel_like.models import execution
from easydel_like.models.config import PretrainedConfig
from easydel_like.models.parameters import parameters_of
from easydel_like.runtime import hosts


class Schedule(NamedTuple):
    """What one of EasyDeL's schedulers is here."""

    lr_scheduler: str
    arguments: tuple[str, ...]  # those that it reads, beside learning_rate


SCHEDULES = {
    "none": Schedule("constant", ()),
    "linear": Schedule("linear", ("learning_rate_end",)),
    "cosine": Schedule("cosine", ()),
    "warm_up_linear": Schedule("linear", ("learning_rate_end", "warmup_steps")),
    "warm_up_cosine": Schedule("cosine", ("learning_rate_end", "warmup_steps")),
}
# Our key for each of `extra_optimizer_kwargs`.
OPTIMIZER_KEYS = {
    "b1": "adam_beta1",
    "b2": "adam_beta2",
    "eps": "adam_epsilon",
    "weight_decay": "weight_decay",
    "clip_grad": "max_grad_norm",
}
SAME_NAME = (
    "learning_rate",
    "weight_decay",
    "max_grad_norm",
    "label_smoothing_factor",
    "seed",
    "logging_steps",
    "load_in_4bit",
    "load_in_8bit",
    "use_tensorboard",
    "gradient_accumulation_steps",
)
DTYPES = {name: name for name in ("float32", "bfloat16", "float16")}

TIED_MODULES = ("embed_tokens", "wte", "lm_head")


def translate(
    arguments: TrainArguments, model: PretrainedConfig, no_effect: list[str], refusals: Refusals
) -> Keys:
    """Returns every key of the run but those of the data and of the weights' source.

    Args:
      arguments: The trainer's settings.
      model: The model's config, which also says how it runs.
      no_effect: Receives the settings that change nothing here.
      refusals: Receives the mistakes.
    """
    no_effect += changed(arguments, *NO_EFFECT)
    keys = {name: getattr(arguments, name) for name in SAME_NAME}
    keys["output_dir"] = os.path.join(arguments.save_dir, arguments.model_name)
    keys["sequence_len"] = arguments.max_sequence_length
    keys["label_smoothing_style"] = "t5x"
    keys |= _execution_keys(arguments, model)
    keys |= _wandb_keys(arguments)
    with refusals.collecting():
        keys |= _duration_keys(arguments, no_effect)
    with refusals.collecting():
        keys |= _schedule_keys(arguments, no_effect)
    with refusals.collecting():
        keys |= _optimizer_keys(arguments)
    with refusals.collecting():
        keys |= _dtype_keys(arguments)
    if arguments.rapture_config:
        with refusals.collecting():
            keys |= _lora_keys(arguments.rapture_config, model, no_effect)
        keys["merge_lora"] = arguments.merge_lora_rapture_parameters
    return keys | run_keys(arguments)


def _execution_keys(arguments: TrainArguments, model: PretrainedConfig) -> Keys:
    names = changed(model.execution, *execution.FIELDS)
    keys = {name: getattr(model, name) for name in names if name != "axis_dims"}
    keys["sharding_array"] = model.axis_dims
    if arguments.gradient_checkpointing is None:
        keys["gradient_checkpointing"] = model.gradient_checkpointing
    else:  # EasyDeL turns it off with ""
        keys["gradient_checkpointing"] = arguments.gradient_checkpointing or False
    return keys


def _duration_keys(arguments: TrainArguments, no_effect: list[str]) -> Keys:
    """Converts EasyDeL's batch size and steps, which are of micro-batches, to those of updates."""
    for name in ("total_batch_size", "gradient_accumulation_steps"):
        value = getattr(arguments, name)
        if not isinstance(value, int) or value < 1:
            raise UserError(f"{name} is {value!r}: expected a whole number above 0.")
    accumulation = arguments.gradient_accumulation_steps
    micro_batch_rows = arguments.total_batch_size
    if arguments.force_batch_and_gradient_accumulation_steps_calculation:
        micro_batch_rows *= accumulation
    keys: Keys = {
        "global_batch_size": micro_batch_rows * accumulation,
        "eval_strategy": "end" if arguments.do_eval else "no",
        "max_eval_steps": arguments.max_evaluation_steps,
        "save_total_limit": arguments.save_total_limit or (0 if arguments.save_steps else 1),
    }
    if arguments.max_training_steps is None:
        keys["num_epochs"] = arguments.num_train_epochs
    else:
        keys["max_steps"] = math.ceil(arguments.max_training_steps / accumulation)
    if arguments.save_steps:
        keys["save_steps"] = math.ceil(arguments.save_steps / accumulation)
    elif not arguments.do_last_save and not arguments.save_interval:
        keys["save_strategy"] = "no"
    if changed(arguments, "do_last_save"):
        no_effect.append("do_last_save (the result is always exported)")
    return keys


def _schedule_keys(arguments: TrainArguments, no_effect: list[str]) -> Keys:
    schedule = one_of("scheduler", arguments.scheduler, SCHEDULES)
    for name in changed(arguments, "learning_rate_end", "warmup_steps"):
        if name not in schedule.arguments:
            no_effect.append(f"{name} (the {arguments.scheduler} schedule does not use it)")
    keys: Keys = {"lr_scheduler": schedule.lr_scheduler, "warmup_steps": 0, "min_lr_ratio": 0}
    if "warmup_steps" in schedule.arguments:
        keys["warmup_steps"] = arguments.warmup_steps
    peak = arguments.learning_rate
    end = arguments.learning_rate_end
    if end and "learning_rate_end" in schedule.arguments:
        if end > peak:
            raise UserError(f"learning_rate_end is {end}, above learning_rate {peak}. Lower it.")
        keys["min_lr_ratio"] = end / peak
    return keys


def _optimizer_keys(arguments: TrainArguments) -> Keys:
    extra = arguments.extra_optimizer_kwargs or {}
    refuse_unknown(extra, OPTIMIZER_KEYS, "extra_optimizer_kwargs")
    keys = {OPTIMIZER_KEYS[name]: value for name, value in extra.items()}
    optimizer = arguments.optimizer
    keys["optimizer"] = str(optimizer) if isinstance(optimizer, str) else optimizer
    return keys


def _dtype_keys(arguments: TrainArguments) -> Keys:
    """Returns the dtypes.

    As in EasyDeL, the model's own dtype is the one that it computes in, and the arguments' is the
    one that it is saved in. Each stands in for the other.
    """
    model = arguments.configs_to_initialize_model_class or {}
    rapture = arguments.rapture_config
    of_adapter = rapture.dtype if rapture else None
    trained = _first_dtype(
        "param_dtype", of_adapter, arguments.param_dtype, model.get("param_dtype"), "float32"
    )
    if trained != "float32":
        trained = "bfloat16"
        log.warning(
            "Trained weights are bfloat16, which loses small updates. To keep them, make %s "
            "float32.",
            "the rapture config's dtype" if rapture else "param_dtype",
        )
    computed = _first_dtype("dtype", model.get("dtype"), arguments.dtype, "bfloat16")
    exported = _first_dtype("dtype", arguments.dtype, model.get("dtype"), "bfloat16")
    return {
        "bf16": computed == "bfloat16",
        "fp16": computed == "float16",
        "export_dtype": exported,
        "param_dtype": trained,
    }


def _first_dtype(setting: str, *choices: DTypeLike | None) -> str:
    """Returns the name of the first dtype that is set."""
    first = next(choice for choice in choices if choice is not None)
    return one_of(setting, jnp.dtype(first).name, DTYPES)


def _lora_keys(
    rapture: EasyDeLXRapTureConfig, model: PretrainedConfig, no_effect: list[str]
) -> Keys:
    if not rapture.lora_fine_tune_parameters:
        raise UserError(
            "The rapture config needs lora_fine_tune_parameters, such as ['q_proj', 'v_proj']."
        )
    no_effect += changed(rapture, "tune_vectors", "verbose")
    whole = _modules_to_save(rapture.fully_fine_tune_parameters or [], model)
    trains_embeddings = any(name in TIED_MODULES for name in whole)
    return {
        "adapter": "lora",
        "lora_r": rapture.lora_dim,
        "lora_alpha": 1,
        "lora_target_modules": _target_modules(rapture.lora_fine_tune_parameters, model),
        "lora_modules_to_save": whole,
        "peft_ensure_weight_tying": model.tie_word_embeddings and trains_embeddings,
    }


def _target_modules(names: list[str], model: PretrainedConfig) -> list[str]:
    """Spells out a parent, such as `mlp`, as each module in it. PEFT matches only endings."""
    matrices = {
        parameter.module(layer)
        for parameter in parameters_of(model).values()
        if parameter.kind in ("kernel", "embedding")
        for layer in parameter.layers
    }
    paths = [module.split(".") for module in matrices]
    targets: list[str] = []
    for name in names:
        endings = {".".join(path[path.index(name) :]) for path in paths if name in path}
        targets += sorted(endings) or [name]
    return targets


def _modules_to_save(names: list[str], model: PretrainedConfig) -> list[str]:
    """Gives the final norm its full name. PEFT would take `norm` for every name that ends so."""
    norms = [
        parameter.module(None)
        for parameter in parameters_of(model).values()
        if parameter.kind == "scale" and not parameter.stacked
    ]
    full_names = {module.split(".")[-1]: module for module in norms}
    return [full_names.get(name, name) for name in names]


def _wandb_keys(arguments: TrainArguments) -> Keys:
    """Turns Weights & Biases on if the first host can log there, since EasyDeL does by default."""
    if arguments.use_wandb is False:
        return {}
    package = importlib.util.find_spec("wandb")
    is_installed = bool(package and package.origin)  # a folder of its logs has no origin
    is_ready = is_installed and bool(arguments.use_wandb or _is_logged_in())
    if not hosts.from_all_hosts(is_ready)[0]:
        log.info("Weights & Biases is not installed or not logged in, so nothing is sent to it.")
        return {}
    return {
        "wandb_project": f"EasyDeL-{arguments.model_name}",
        "wandb_entity": arguments.wandb_entity,
    }


def _is_logged_in() -> bool:
    if os.environ.get("WANDB_API_KEY"):
        return True
    server = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return server in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False
