"""EasyDeL's argument classes, with its defaults."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from easydel_like.compat.arguments import CheckedKeywords, RunKeys, fields_with

NO_EFFECT = {
    "init_input_shape": (1, 1), "loss_re_mat": "", "loss_chunk": 1024, "remove_ckpt_after_load": False,
    "fully_sharded_data_parallel": True, "custom_rule": None, "step_partition_spec": None, "do_shard_fns": True,
    "ids_to_pop_from_dataset": None, "remove_unused_columns": True, "dataloader_num_workers": 0,
    "dataloader_pin_memory": False, "track_memory": False, "performance_mode": False, "log_grad_norms": True,
    "log_all_workers": False, "verbose": True, "offload_device": None, "save_optimizer_state": False,
    "use_pjit_attention_force": False, "do_test": False, "extra_configs": None,
}  # fmt: skip
UNSUPPORTED = {
    "neftune_noise_alpha": "EasyDeL 0.0.61 never applied it. Remove it.",
    "step_start_point": "Set auto_resume_from_checkpoints=True, which also restores the position in the data.",
    "jax_distributed_config": "A pod's hosts find each other. Elsewhere, set JAX_COORDINATOR_ADDRESS.",
    "state_apply_fn_kwarguments_to_model": "",
}


class EasyDelOptimizers(enum.StrEnum):
    ADAMW = "adamw"
    LION = "lion"
    ADAFACTOR = "adafactor"


class EasyDelSchedulers(enum.StrEnum):
    NONE = "none"
    LINEAR = "linear"
    COSINE = "cosine"
    WARM_UP_COSINE = "warm_up_cosine"
    WARM_UP_LINEAR = "warm_up_linear"


class EasyDelGradientCheckPointers(enum.StrEnum):
    EVERYTHING_SAVEABLE = "everything_saveable"
    NOTHING_SAVEABLE = "nothing_saveable"
    CHECKPOINT_DOTS = "checkpoint_dots"
    CHECKPOINT_DOTS_WITH_NO_BATCH_DMIS = "checkpoint_dots_with_no_batch_dims"  # EasyDeL's spelling


@dataclasses.dataclass
class EasyDeLXRapTureConfig(CheckedKeywords):
    """LoRA on `parameters`, scaled by `1 / lora_dim`. A name in either list is one part of a weight's path."""

    parameters: Any = dataclasses.field(repr=False)
    lora_dim: int
    fully_fine_tune_parameters: list[str] | None = None
    lora_fine_tune_parameters: list[str] | None = None
    tune_vectors: bool = True
    verbose: bool = True
    dtype: DTypeLike = jnp.float32


_OtherFields: Any = fields_with(NO_EFFECT | dict.fromkeys(UNSUPPORTED))


@dataclasses.dataclass
class TrainArguments(RunKeys, _OtherFields):
    """docs/easydel.md gives each field's meaning."""

    _unsupported = UNSUPPORTED

    model_name: str
    num_train_epochs: float
    model_class: Any = None
    model_huggingface_repo_id: str | None = None
    _: dataclasses.KW_ONLY
    configs_to_initialize_model_class: Mapping[str, Any] | None = None
    loaded_model_config_kwargs: Mapping[str, Any] | None = None
    model_parameters: Any = dataclasses.field(default=None, repr=False)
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

    optimizer: Any = EasyDelOptimizers.ADAMW
    scheduler: str = EasyDelSchedulers.NONE
    learning_rate: float = 5e-5
    learning_rate_end: float | None = 5e-6
    warmup_steps: int = 500
    weight_decay: float = 0.01
    extra_optimizer_kwargs: Mapping[str, Any] | None = None
    max_grad_norm: float = 0.0
    label_smoothing_factor: float = 0.0

    backend: str | None = None
    gradient_checkpointing: bool | str | None = None  # unset, the model config's: nothing_saveable
    dtype: DTypeLike | None = None  # unset, the model's, or else bfloat16
    param_dtype: DTypeLike | None = None  # unset, the model's, or else float32

    save_dir: str = "EasyDel-Checkpoints"
    save_steps: int | None = None
    save_total_limit: int | None = None
    do_last_save: bool = True
    logging_steps: int = 1
    use_wandb: bool | None = None  # unset, true where it is installed and logged in
    wandb_entity: str | None = None
    use_tensorboard: bool = False
