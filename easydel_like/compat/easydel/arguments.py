"""EasyDeL's argument classes, with its defaults."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from easydel_core.lora import Tree
from easydel_like.compat.arguments import CheckedKeywords, RunKeys, unused_fields

# Fields that change nothing here, with their defaults.
NO_EFFECT = {
    "init_input_shape": (1, 1),
    "loss_re_mat": "",
    "loss_chunk": 1024,
    "remove_ckpt_after_load": False,
    "fully_sharded_data_parallel": True,
    "custom_rule": None,
    "step_partition_spec": None,
    "do_shard_fns": True,
    "ids_to_pop_from_dataset": None,
    "remove_unused_columns": True,
    "dataloader_num_workers": 0,
    "dataloader_pin_memory": False,
    "track_memory": False,
    "performance_mode": False,
    "log_grad_norms": True,
    "log_all_workers": False,
    "verbose": True,
    "offload_device": None,
    "save_optimizer_state": False,
    "use_pjit_attention_force": False,
    "do_test": False,
    "extra_configs": None,
}
# Refused when set, each with its remedy.
UNSUPPORTED = {
    "step_start_point": (
        "Set auto_resume_from_checkpoints=True, which also restores the position in the data."
    ),
    "jax_distributed_config": (
        "A pod's hosts find each other. Elsewhere, set JAX_COORDINATOR_ADDRESS."
    ),
    "state_apply_fn_kwarguments_to_model": (
        "Set how the model runs in its config, with add_basic_configurations."
    ),
}


class EasyDelOptimizers(enum.StrEnum):
    """The values of `TrainArguments.optimizer`.

    Example:
      >>> TrainArguments("chat", 1, optimizer=EasyDelOptimizers.LION)
    """

    ADAMW = "adamw"
    LION = "lion"
    ADAFACTOR = "adafactor"


class EasyDelSchedulers(enum.StrEnum):
    """The values of `TrainArguments.scheduler`.

    `NONE` is a constant rate. `COSINE` ends at 0, and the others at `learning_rate_end`. Only the
    `WARM_UP_` ones use `warmup_steps`.

    Example:
      >>> TrainArguments("chat", 1, scheduler=EasyDelSchedulers.WARM_UP_COSINE, warmup_steps=20)
    """

    NONE = "none"
    LINEAR = "linear"
    COSINE = "cosine"
    WARM_UP_COSINE = "warm_up_cosine"
    WARM_UP_LINEAR = "warm_up_linear"


class EasyDelGradientCheckPointers(enum.StrEnum):
    """The values of `TrainArguments.gradient_checkpointing`.

    `NOTHING_SAVEABLE` recomputes each layer in the backward pass. The others recompute no matmul.

    Example:
      >>> policy = EasyDelGradientCheckPointers.NOTHING_SAVEABLE
      >>> TrainArguments("chat", 1, gradient_checkpointing=policy)
    """

    EVERYTHING_SAVEABLE = "everything_saveable"
    NOTHING_SAVEABLE = "nothing_saveable"
    CHECKPOINT_DOTS = "checkpoint_dots"
    CHECKPOINT_DOTS_WITH_NO_BATCH_DMIS = "checkpoint_dots_with_no_batch_dims"  # EasyDeL's spelling


@dataclasses.dataclass
class EasyDeLXRapTureConfig(CheckedKeywords):
    """The settings of a LoRA adapter, for `TrainArguments.rapture_config`.

    Args:
      parameters: The base model's weights.
      lora_dim: The rank. The update is scaled by `1 / lora_dim`, so `lora_alpha` is exported as 1.
      fully_fine_tune_parameters: Modules to train whole, such as "embed_tokens".
      lora_fine_tune_parameters: Modules to adapt. A name is one part of a weight's path, so "mlp"
        stands for each matrix in it.
      tune_vectors: It has no effect.
      verbose: It has no effect.
      dtype: The dtype of the trained weights.

    Example:
      >>> model, params = AutoEasyDelModelForCausalLM.from_pretrained("my-model")
      >>> EasyDeLXRapTureConfig(params, lora_dim=8, lora_fine_tune_parameters=["q_proj", "v_proj"])
    """

    parameters: Tree = dataclasses.field(repr=False)
    lora_dim: int
    fully_fine_tune_parameters: list[str] | None = None
    lora_fine_tune_parameters: list[str] | None = None
    tune_vectors: bool = True
    verbose: bool = True
    dtype: DTypeLike = jnp.float32


_UnusedFields: Any = unused_fields(NO_EFFECT | dict.fromkeys(UNSUPPORTED))


@dataclasses.dataclass
class TrainArguments(RunKeys, _UnusedFields):
    """The settings of EasyDeL's trainers, with the fields and defaults of EasyDeL 0.0.61.

    The most used fields are below, and docs/start/easydel.md says what differs from EasyDeL. Keys
    of the run configuration that are fields here, such as `sharding_array`, mean what
    docs/reference/configuration.md says.

    Args:
      model_name: The run writes to `save_dir/model_name`.
      num_train_epochs: The length of the run.
      model_huggingface_repo_id: A hub id or a folder to take the model from.
      configs_to_initialize_model_class: `{"config": model.config}`, for a model in memory.
      rapture_config: A LoRA adapter. Without one, every weight is trained.
      merge_lora_rapture_parameters: Whether to write the merged model too.
      total_batch_size: The rows in a micro-batch, over all devices.
      gradient_accumulation_steps: The micro-batches in an update.
      max_training_steps: The length of the run in micro-batches, rounded up to whole updates.
      max_sequence_length: The tokens in a row.
      train_on_inputs: If False, only the answers of chats are supervised.
      do_eval: Whether to evaluate at the end.
      optimizer: One of `EasyDelOptimizers`, or an optax transform.
      scheduler: One of `EasyDelSchedulers`.
      max_grad_norm: The limit of the gradient's global norm. 0 turns clipping off.
      gradient_checkpointing: By default the model config's, which is "nothing_saveable".
      dtype: The dtype to compute and export in. By default it is the model's, or else bfloat16.
      param_dtype: The dtype of trained weights. By default it is the model's, or else float32.
      save_steps: The micro-batches between checkpoints, rounded up to whole updates.
      use_wandb: By default it is True where Weights & Biases is installed and logged in.

    Example:
      >>> arguments = TrainArguments("chat", 1, model_huggingface_repo_id="my-model")
    """

    _unsupported = UNSUPPORTED

    model_name: str
    num_train_epochs: float
    model_class: type | None = None
    model_huggingface_repo_id: str | None = None
    _: dataclasses.KW_ONLY
    configs_to_initialize_model_class: Mapping[str, Any] | None = None
    loaded_model_config_kwargs: Mapping[str, Any] | None = None
    model_parameters: Tree = dataclasses.field(default=None, repr=False)
    is_fine_tuning: bool = True
    rapture_config: EasyDeLXRapTureConfig | None = None
    merge_lora_rapture_parameters: bool = True
    load_in_4bit: bool = False
    load_in_8bit: bool = False

    total_batch_size: int = 32
    gradient_accumulation_steps: int = 1
    force_batch_and_gradient_accumulation_steps_calculation: bool = False
    max_training_steps: int | None = None
    max_evaluation_steps: int | None = None
    max_sequence_length: int = 4096
    truncation_mode: str = "keep_end"
    train_on_inputs: bool = True
    do_train: bool = True
    do_eval: bool = False
    seed: int = 42

    optimizer: str | optax.GradientTransformation = EasyDelOptimizers.ADAMW
    scheduler: str = EasyDelSchedulers.NONE
    learning_rate: float = 5e-5
    learning_rate_end: float | None = 5e-6
    warmup_steps: int = 500
    weight_decay: float = 0.01
    extra_optimizer_kwargs: Mapping[str, Any] | None = None
    max_grad_norm: float = 0.0
    label_smoothing_factor: float = 0.0

    backend: str | None = None
    gradient_checkpointing: bool | str | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike | None = None

    save_dir: str = "EasyDel-Checkpoints"
    save_steps: int | None = None
    save_total_limit: int | None = None
    do_last_save: bool = True
    logging_steps: int = 1
    use_wandb: bool | None = None
    wandb_entity: str | None = None
    use_tensorboard: bool = False
