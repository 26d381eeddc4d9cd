"""TRL's and PEFT's argument classes, with their defaults."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any, TypeVar

from easydel_core.errors import UserError
from easydel_like.compat.arguments import CheckedKeywords, RunKeys, changed, unused_fields
from easydel_like.compat.flags import flag
from easydel_like.compat.trl.missing import ExplainsMissing

OLD_NAMES = {
    "max_seq_length": "max_length",
    "evaluation_strategy": "eval_strategy",
    "activation_checkpointing": "gradient_checkpointing",
}
# Switches for torch, CUDA or transformers' own plumbing, with their defaults.
NO_EFFECT = dict.fromkeys(
    """
    tf32 bf16_full_eval fp16_full_eval gradient_checkpointing_kwargs
    activation_checkpointing_kwargs torch_compile torch_compile_backend
    torch_compile_mode torch_empty_cache_steps use_liger_kernel use_liger liger_kernel_config
    use_cache use_cpu no_cuda use_mps_device padding_free dataset_num_proc dataset_batch_size
    num_of_sequences chars_per_token shuffle_dataset group_by_length dataloader_num_workers
    dataloader_persistent_workers dataloader_prefetch_factor dataloader_multiprocessing_context
    ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph
    ddp_backend fsdp fsdp_config deepspeed accelerator_config parallelism_config tpu_num_cores
    debug disable_tqdm logging_dir label_names full_determinism do_train do_eval do_predict
    prediction_loss_only eval_accumulation_steps eval_use_gather_object batch_eval_metrics
    include_for_metrics include_tokens_per_second save_only_model save_on_each_node
    enable_jit_checkpoint restore_callback_states_from_checkpoint hub_always_push
    trackio_space_id trackio_bucket_id trackio_static_space_id save_compressed
    """.split()  # noqa: SIM905
) | {
    "remove_unused_columns": True,
    "dataloader_pin_memory": True,
    "dataloader_in_order": True,
    "save_safetensors": True,
    "average_tokens_across_devices": True,
    "log_on_each_node": True,
    "logging_nan_inf_filter": True,
    "skip_memory_metrics": True,
    "eval_do_concat_batches": True,
    "log_level": "passive",
    "local_rank": -1,
    "log_level_replica": "warning",
    "ddp_timeout": 1800,
    "hub_strategy": "every_save",
    "length_column_name": "length",
    "include_num_input_tokens_seen": "no",
    "pad_to_multiple_of": "auto",
    "half_precision_backend": "auto",
}
# Refused when set, each with its remedy.
UNSUPPORTED = {
    "auto_find_batch_size": "`easydel-like plan --auto` finds a batch that fits.",
    "dataloader_drop_last": (
        "A short last batch is filled with weightless rows, so every batch has one shape. To leave "
        "its examples out, cut the data to a multiple of the batch."
    ),
    "ignore_data_skip": (
        "A resumed run finds its place in the data at no cost. To start the data again, export "
        "the checkpoint and pass that folder as model."
    ),
    "recipe_args": "Write the values into the recipe.",
    "optim_target_modules": (
        "It is for GaLore and APOLLO. To save the optimiser's memory, use optim='adafactor' or a "
        "peft_config."
    ),
    "eval_delay": "Set control.should_evaluate in a TrainerCallback, at the steps that you want.",
}

_UnusedFields: Any = unused_fields(NO_EFFECT | dict.fromkeys([*UNSUPPORTED, *OLD_NAMES]))


@dataclasses.dataclass
class BaseConfig(RunKeys, _UnusedFields, ExplainsMissing):
    """The fields that all of TRL's configs have. Each trainer has a subclass."""

    _unsupported = UNSUPPORTED
    _remedy = "A config holds only settings. For the hosts, use trainer.accelerator."

    output_dir: str | None = None
    _: dataclasses.KW_ONLY
    model_init_kwargs: dict[str, Any] | None = flag()
    trust_remote_code: bool = False
    chat_template_path: str | None = None
    eos_token: str | None = None
    pad_token: str | None = None
    bf16: bool | None = flag()
    fp16: bool | None = flag()
    gradient_checkpointing: bool | str | None = flag()

    max_length: int | None = 1024
    truncation_mode: str = "keep_start"
    packing: bool = False
    eval_packing: bool | None = flag()
    train_sampling_strategy: str = "random"
    seed: int = 42
    data_seed: int | None = None

    per_device_train_batch_size: int = 8
    per_device_eval_batch_size: int = 8
    gradient_accumulation_steps: int = 1
    num_train_epochs: float = 3.0
    max_steps: int = -1

    optim: str = "adamw_torch_fused"
    optim_args: str | None = None
    learning_rate: float = 2e-5
    lr_scheduler_type: str = "linear"
    lr_scheduler_kwargs: dict[str, Any] | None = flag()
    warmup_steps: float = 0
    warmup_ratio: float | None = None
    weight_decay: float = 0.0
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8
    max_grad_norm: float | None = 1.0
    label_smoothing_factor: float = 0.0
    router_aux_loss_coef: float | None = None

    logging_strategy: str = "steps"
    logging_steps: float = 10
    logging_first_step: bool = False
    report_to: list[str] | str | None = flag("none")
    run_name: str | None = None
    project: str = "huggingface"
    eval_strategy: str = "no"
    eval_steps: float | None = None
    eval_on_start: bool = False
    save_strategy: str = "steps"
    save_steps: float = 500
    save_total_limit: int | None = None
    load_best_model_at_end: bool = False
    metric_for_best_model: str | None = None
    greater_is_better: bool | None = flag()

    push_to_hub: bool | None = flag()
    hub_model_id: str | None = None
    hub_private_repo: bool | None = flag()
    hub_revision: str | None = None
    hub_token: str | None = dataclasses.field(default=None, repr=False)

    @classmethod
    def _check_keywords(cls, keywords: Mapping[str, object]) -> None:
        # Only here can a value that was passed be told from the default. A parser passes them all.
        is_from_parser = OLD_NAMES.keys() <= keywords.keys()
        for old, new in OLD_NAMES.items():
            differs = keywords.get(new) not in (None, keywords.get(old))
            if keywords.get(old) is not None and differs and not is_from_parser:
                raise _conflict(old, new)
        super()._check_keywords(keywords)

    def __post_init__(self) -> None:
        for old, new in OLD_NAMES.items():
            value = getattr(self, old)
            if value is None:
                continue
            if changed(self, new) and getattr(self, new) != value:
                raise _conflict(old, new)
            setattr(self, new, value)
        self.output_dir = self.output_dir or "trainer_output"
        if self.load_best_model_at_end:
            self.metric_for_best_model = self.metric_for_best_model or "loss"
        if self.metric_for_best_model and self.greater_is_better is None:
            self.greater_is_better = not self.metric_for_best_model.endswith("loss")

    def to_dict(self) -> dict[str, Any]:
        """Returns every field's value, by its name. The token is hidden, since these get logged."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return values | {"hub_token": self.hub_token and "<HUB_TOKEN>"}


@dataclasses.dataclass(kw_only=True)
class SFTConfig(BaseConfig):
    """The settings of an `SFTTrainer`, with the fields and defaults of TRL's class.

    The most used fields are below, and docs/start/trl.md says what differs from TRL. Switches for
    torch are accepted, and noted as having no effect. Keys of the run configuration that are fields
    here, such as `sharding_array`, mean what docs/reference/configuration.md says.

    Args:
      output_dir: Where the run writes. By default it is "trainer_output".
      model_init_kwargs: May set `dtype`, `revision`, `quantization_config` and fields of the
        model's config.
      max_length: The tokens in a row. A longer example is truncated.
      packing: Whether to fill each row with several examples, which do not see each other.
      completion_only_loss: Whether to leave prompts out of the loss. By default they are left out
        of rows that have a `prompt` and a `completion`.
      assistant_only_loss: Whether to train on only the assistant's turns of a chat.
      loss_type: "nll", or "dft" to weigh each token's loss by its probability.
      neftune_noise_alpha: The strength of the noise that training adds to the embeddings.
      per_device_train_batch_size: The rows of one data-parallel device in a micro-batch.
      gradient_accumulation_steps: The micro-batches in an update.
      num_train_epochs: The length of the run.
      max_steps: If positive, the length of the run in updates.
      learning_rate: The peak learning rate.
      warmup_steps: The updates of warm-up, or a share of the run if below 1.
      eval_strategy: When to evaluate: "no", "steps" or "epoch".
      save_strategy: When to write a checkpoint, with the same choices.
      report_to: "tensorboard", "wandb", or a list of those.
      push_to_hub: Whether `train` uploads its result to `hub_model_id`.
      hub_private_repo: It must be False to upload to a public repository.

    Example:
      >>> args = SFTConfig("out", learning_rate=2e-4, num_train_epochs=1, packing=True)
    """

    dataset_text_field: str | None = "text"
    dataset_kwargs: dict[str, Any] | None = flag()
    packing_strategy: str = "bfd"
    completion_only_loss: bool | None = flag()
    assistant_only_loss: bool = False
    loss_type: str = "nll"


Config = TypeVar("Config", bound=BaseConfig)


def _conflict(old: str, new: str) -> UserError:
    return UserError(f"{old} and {new} mean the same but differ. Keep one.")


def as_config(
    kind: type[Config], args: object, overrides: dict[str, Any]
) -> tuple[Config, list[str]]:
    """Makes a plain config of this kind from a subclass, or from any object with such fields.

    Returns:
      The settings, and the names of the object's other fields that are set.
    """
    if dataclasses.is_dataclass(args):
        own_names = [field.name for field in dataclasses.fields(args)]
    elif hasattr(args, "output_dir"):
        own_names = list(vars(args))
    else:
        raise UserError(
            f"args is {args!r:.60}: expected an instance of {kind.__name__}, or an object with its "
            "fields."
        )
    names = [field.name for field in dataclasses.fields(kind)]
    values = {name: _plain(getattr(args, name)) for name in names if hasattr(args, name)}
    for old, new in OLD_NAMES.items():
        if old in overrides or new in overrides:  # either spelling replaces both
            values.pop(old, None)
            values.pop(new, None)
        elif values.get(old) is None:
            values.pop(old, None)
        elif new in values and not changed(args, new):
            del values[new]
    others = [
        name
        for name in own_names
        if name not in names and not name.startswith("_") and hasattr(args, name)
    ]
    return kind(**values | overrides), changed(args, *others)


def _plain(value: object) -> Any:
    return value.value if isinstance(value, enum.Enum) else value


class TaskType(enum.StrEnum):
    """The values of `LoraConfig.task_type`. "SEQ_CLS" is for a `RewardTrainer`.

    Example:
      >>> LoraConfig(task_type=TaskType.CAUSAL_LM)
    """

    CAUSAL_LM = "CAUSAL_LM"
    SEQ_CLS = "SEQ_CLS"


# `keys_from_peft` refuses those that it does not know to be harmless.
_UnusedLoraFields: Any = unused_fields(
    dict.fromkeys(
        """
        base_model_name_or_path revision inference_mode fan_in_fan_out layers_pattern lora_bias
        loftq_config eva_config corda_config megatron_config layer_replication
        use_qalora alora_invocation_tokens
        """.split()  # noqa: SIM905
    )
)


@dataclasses.dataclass(kw_only=True)
class LoraConfig(CheckedKeywords, _UnusedLoraFields):
    """The settings of a LoRA adapter, with PEFT's defaults. PEFT's own class works too.

    Args:
      task_type: "CAUSAL_LM", or "SEQ_CLS" for a reward model, or None.
      r: The rank.
      lora_alpha: The update is scaled by `lora_alpha / r`.
      lora_dropout: The dropout rate on the adapter's input.
      target_modules: Module names or their endings, a regular expression, or "all-linear". By
        default they are the family's query and value projections.
      exclude_modules: Modules to leave out, written in the same way.
      modules_to_save: Modules to train whole and save with the adapter.
      layers_to_transform: The only layers to adapt.
      rank_pattern: A rank for the modules that match each key.
      alpha_pattern: An alpha for the modules that match each key.
      bias: It must be "none".
      use_rslora: Whether to scale by `lora_alpha / sqrt(r)`.
      use_dora: Whether to train each output's magnitude too.
      init_lora_weights: How the A factor starts: True for uniform, or "gaussian".
      ensure_weight_tying: Whether tied embeddings stay one tensor when they are trained.
      trainable_token_indices: The token ids whose embeddings are trained. By default they are the
        added tokens in the data that the base model never learnt, and `[]` trains none.
      target_parameters: The experts' tensors and the routers to adapt, such as
        "experts.down_proj". Give `target_modules=[]` to adapt nothing else.

    Example:
      >>> peft_config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    """

    task_type: str | None = None
    r: int = 8
    lora_alpha: float = 8
    lora_dropout: float = 0.0
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    modules_to_save: list[str] | None = None
    layers_to_transform: list[int] | int | None = None
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    bias: str = "none"
    use_rslora: bool = False
    use_dora: bool = False
    init_lora_weights: bool | str = True
    ensure_weight_tying: bool = False
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    target_parameters: list[str] | None = None
