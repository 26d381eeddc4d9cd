"""The one run configuration, into which every front end translates.

docs/reference/configuration.md is generated from the fields and their docstrings.
"""

from datetime import date
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    ValidationError,
    field_serializer,
    model_validator,
)
from pydantic import NonNegativeFloat as NonNegative
from pydantic import PositiveFloat as Positive
from pydantic_core import ErrorDetails

from easydel_core.errors import UserError, did_you_mean
from easydel_like.config.dataset import DatasetSpec
from easydel_like.config.objectives import ObjectiveKeys
from easydel_like.config.online import DEFAULT_GENERATIONS, OnlineKeys
from easydel_like.config.rules import broken_rules
from easydel_like.config.section import (
    MOST_ROWS,
    Count,
    Fixed,
    FixedOnResume,
    Rank,
    Rows,
    Section,
    Share,
    Steps,
    TokenId,
    Tokens,
)
from easydel_like.config.task import TaskSpec
from easydel_like.config.tools import ToolKeys

Auto = Literal["auto"]
Recomputation = Literal["save_attention", "save_projections", "save_gate"]
Schedule = Literal["constant", "constant_with_warmup", "linear", "cosine", "warmup_stable_decay"]
FULL_RATE = 2e-5


def default_rate(*, has_adapter: bool, has_rl: bool) -> float:
    """Returns the learning rate of a job that names none. A whole model's are TRL's."""
    if has_rl:
        return 1e-5 if has_adapter else 1e-6
    return 2e-4 if has_adapter else FULL_RATE


class ModelKeys(Section):
    """Model"""

    base_model: str
    """The model to start from: a Hugging Face hub id or a folder."""
    revision_of_model: str | None = None
    """The hub branch, tag or commit."""
    overrides_of_model_config: Fixed[dict[str, Any]] = {}
    """Fields that replace those of the model's `config.json`."""
    bf16: bool | Auto = "auto"
    """Compute and hold frozen weights in bfloat16. `false` is float32 throughout; `auto` is `true`
    except on a CPU."""
    param_dtype: Fixed[Literal["float32", "bfloat16"]] = "float32"
    """The dtype of trained weights and their moments. bfloat16 loses small updates."""
    load_in_4bit: Fixed[bool] = False
    """Hold the frozen base in 4 bits. Needs an adapter."""
    int8_matmul: Fixed[bool] = False
    """Hold the frozen projections in 8 bits, and multiply them in 8 bits too. It changes the
    maths."""
    load_in_8bit: Fixed[bool] = False
    """Hold the frozen base in 8 bits. Needs an adapter."""


class TokenizerKeys(Section):
    """Tokenizer"""

    tokenizer_config: str | None = None
    """A hub id or folder to take the tokenizer from, instead of `base_model`."""
    trust_remote_code: bool = False
    """Allow the tokenizer's own Python code. A model's code is never run."""
    special_tokens: dict[str, str | list[str]] = {}
    """Special tokens to set: `pad_token`, `eos_token`, `bos_token`, `unk_token` and
    `additional_special_tokens`. New ones grow the embeddings."""
    tokens: list[str] = []
    """Plain tokens to add."""
    resize_token_embeddings_to_32x: Fixed[bool] = False
    """Grow the embeddings and the head to a multiple of 32 rows."""
    fix_untrained_tokens: Fixed[bool | list[TokenId]] = False
    """Start the added tokens that the data uses and the base never learnt at the mean of the other
    tokens' vectors. A list of ids resets those too."""
    chat_template: str | None = None
    """A named template, or Jinja text. Unset, the tokenizer's own."""
    chat_template_jinja: str | None = None
    """A template as Jinja text, or the path of a file that holds one."""
    chat_template_date: date | None = None
    """The day that a template writes as today, such as `2025-06-30`. Unset, the run's first."""
    eot_tokens: list[str] = []
    """Tokens that end a turn. Unset, they are found from the template."""


Side = Annotated[int, Field(ge=1, le=8192)]  # of an image, in pixels


class DataKeys(Section):
    """Data"""

    datasets: list[DatasetSpec] = []
    """Training data; entries are concatenated, or mixed by their `weight`."""
    test_datasets: list[DatasetSpec] = []
    """Evaluation data."""
    val_set_size: Fixed[NonNegative] = 0
    """A share (below 1) or a count of the data's different rows to hold out for evaluation."""
    train_on_test_rows: Fixed[bool] = False
    """Keep the training rows that `test_datasets` has too, and so measure the fit to them."""
    dataset_exact_deduplication: Fixed[bool] = False
    """Keep only the first of the examples that have the same tokens and mask."""
    min_sample_len: Fixed[Tokens | None] = None
    """Drop the examples that have fewer tokens."""
    streaming_buffer_size: Fixed[Annotated[int, Field(ge=1, le=10**7)]] = 10_000
    """The rows of a stream that are read, shuffled and packed together."""
    load_vision_tower: Fixed[bool] = False
    """Load the base's vision tower. A run whose data has images sets it itself."""
    image_size: Fixed[Side | tuple[Side, Side] | None] = None
    """Resize each image before its processor does: a number pads it to a black square of that side,
    and `[width, height]` stretches it."""
    image_resize_algorithm: Fixed[Literal["bilinear", "bicubic", "lanczos"]] = "bilinear"
    """How `image_size` resamples."""
    processor_kwargs: Fixed[dict[str, Any]] = {}
    """Settings that replace those of the base's image processor, such as `max_pixels` or `size`.
    Exports hold them."""
    allow_image_urls: bool = False
    """Fetch the images that rows give as `http` or `https` addresses."""
    dataset_prepared_path: str | None = None
    """A folder that caches tokenised data between runs."""
    sequence_len: Fixed[Annotated[Tokens, Field(ge=2)]] = 512
    """Tokens in a row. With preference data, the most tokens in a prompt with one answer."""
    excess_length_strategy: Literal["drop", "truncate", "truncate_start", "raise"] = "drop"
    """What to do with an example longer than `sequence_len`. `truncate` keeps its start, and
    `truncate_start` its end."""
    sample_packing: Fixed[bool] = False
    """Fill each row with several examples, which do not see each other."""
    eval_sample_packing: bool | None = None
    """Pack the evaluation data. Unset, it follows `sample_packing`."""
    pad_to_sequence_len: bool = False
    """Without packing, give each example a whole row. Otherwise an update's examples share as few
    as can be."""
    train_on_inputs: Fixed[bool] = False
    """Supervise prompts too."""
    ignore_token_zero: Fixed[bool] = False
    """Leave label 0 out of the loss."""
    shuffle: Fixed[bool] = True
    """Shuffle the examples in every epoch. `false` keeps file order."""
    seed: Fixed[Annotated[int, Field(ge=0, lt=2**32)]] = 42
    """The seed of the data order, new weights and dropout."""
    data_version: Literal[1, 2] = 2
    """The rules by which rows become tokens and are held out. Leave it unset: a run that was
    started before release 0.3.0 is resumed and measured with version 1."""


class BatchKeys(Section):
    """Batch and duration"""

    global_batch_size: Rows | None = None
    """Rows, after packing, in an update, whatever the mesh. Instead of `micro_batch_size`."""
    micro_batch_size: Rows | Auto | None = None
    """Rows per data-parallel device in a micro-batch; 1 if neither size is set. `auto` needs
    `global_batch_size`."""
    gradient_accumulation_steps: Rows | Auto = 1
    """Micro-batches in an update. It multiplies `micro_batch_size`, and splits
    `global_batch_size`."""
    num_epochs: Annotated[float, Field(gt=0, le=10**5)] = 1
    """Epochs to train for, which may be fractional."""
    max_steps: Count | None = None
    """Updates to make, instead of `num_epochs`."""


class AdapterKeys(Section):
    """Adapter"""

    adapter: Fixed[Literal["lora", "qlora"] | None] = None
    """The kind of adapter. Unset, every weight is trained. `qlora` is `lora` with
    `load_in_4bit`."""
    unfrozen_parameters: Fixed[list[str]] = []
    """Train only the tensors whose names start with one of these patterns, and of a pattern that
    ends in `[a:b]` only those rows. With an adapter, only these modules get one."""
    freeze_mm_modules: Fixed[bool] = False
    """Leave the vision tower and its projector frozen in a full fine-tune on images."""
    lora_model_dir: str | None = None
    """A PEFT adapter to start from. Its configuration replaces the `lora_*` and `peft_*` keys."""
    lora_r: Fixed[Rank | None] = None
    """The adapter's rank."""
    lora_alpha: Fixed[Positive | None] = None
    """The update is scaled by `lora_alpha / lora_r`."""
    lora_dropout: Fixed[Share] = 0
    """The dropout rate on the adapter's input."""
    lora_target_modules: Fixed[list[str] | str | None] = None
    """The modules to adapt: names or their endings, or one regular expression for the whole
    name."""
    lora_target_linear: Fixed[bool] = False
    """Adapt every linear layer but the output head."""
    lora_target_parameters: Fixed[list[str]] = []
    """The experts' tensors and the routers to adapt, by the endings of their names, such as
    `[experts.gate_up_proj, experts.down_proj]`."""
    lora_exclude_modules: Fixed[list[str] | str | None] = None
    """Modules to leave out, written like `lora_target_modules`."""
    lora_modules_to_save: Fixed[list[str]] = []
    """Modules to train whole and save with the adapter."""
    lora_rank_pattern: Fixed[dict[str, Rank]] = {}
    """A rank for the modules that match each key."""
    lora_alpha_pattern: Fixed[dict[str, Positive]] = {}
    """An alpha for the modules that match each key."""
    peft_layers_to_transform: Fixed[list[int] | int | None] = None
    """Adapt only these layers."""
    peft_use_rslora: Fixed[bool] = False
    """Scale by `lora_alpha / sqrt(lora_r)`."""
    peft_use_dora: Fixed[bool] = False
    """Also train each output's magnitude."""
    peft_init_lora_weights: Fixed[Literal[True, "gaussian"]] = True
    """How the A factor starts: uniform, or normal with deviation `1 / lora_r`."""
    peft_ensure_weight_tying: Fixed[bool] = False
    """Keep tied embeddings one tensor when `lora_modules_to_save` trains them."""
    peft_trainable_token_indices: Fixed[list[TokenId] | dict[str, list[TokenId]] | None] = None
    """Token ids whose embeddings are trained, or such a list for `embed_tokens` and for `lm_head`.
    Unset, the added tokens in the data that the base model never learnt; `[]` is none."""
    merge_lora: bool = False
    """Also write the merged model to `merged/`. Unset, that is done if a server could not load
    the adapter as it was trained."""
    recipe: Fixed[str | None] = None
    """An llm-compressor recipe, as a path or as text."""


class OptimizerKeys(Section):
    """Optimiser"""

    optimizer: Fixed[Literal["adamw", "lion", "adafactor", "sgd"]] = "adamw"
    """The optimiser. Axolotl's spellings, such as `adamw_torch`, work too. From Python it may be an
    optax transform."""
    optax_transform: Any = Field(default=None, exclude=True)
    """From Python, instead of `optimizer`: an optax transform, or a function from the schedule to
    one."""
    learning_rate: Fixed[NonNegative] = FULL_RATE
    """The peak learning rate. Unset, 2e-5, or 1e-6 with `rl`; with an adapter, ten times that."""
    lr_scheduler: Fixed[Schedule] = "cosine"
    """The schedule after the warm-up. `constant` has a warm-up only if a key asks for one."""
    warmup_steps: Fixed[Steps | None] = None
    """Updates of linear warm-up from 0. With neither warm-up key: 3% of the run, at most 100."""
    warmup_ratio: Fixed[Annotated[float, Field(ge=0, le=1)] | None] = None
    """The warm-up as a share of the run."""
    min_lr_ratio: Fixed[Annotated[float, Field(ge=0, le=1)]] = 0
    """The final rate as a share of the peak. Also spelled `cosine_min_lr_ratio`."""
    decay_steps: Fixed[Count | None] = None
    """Updates in the last phase of `warmup_stable_decay`. Unset, a tenth of the run."""
    decay_type: Fixed[Literal["cosine", "linear", "1-sqrt"]] = "cosine"
    """The shape of the last phase of `warmup_stable_decay`."""
    weight_decay: Fixed[NonNegative] = 0
    """Decoupled weight decay. Norms, biases and DoRA magnitudes get none."""
    adam_beta1: Fixed[Share] = 0.9
    """The first beta of AdamW and Lion."""
    adam_beta2: Fixed[Share | None] = None
    """The second beta. Unset, 0.999 for AdamW and 0.99 for Lion."""
    adam_epsilon: Fixed[Positive] = 1e-8
    """AdamW's epsilon."""
    momentum: Fixed[Share] = 0
    """SGD's momentum."""
    max_grad_norm: Fixed[NonNegative] = 1.0
    """The limit of the gradient's global norm; 0 turns clipping off."""
    embedding_lr: Fixed[Positive | None] = None
    """The peak rate of what is trained of the embeddings and the head. They then do not decay."""
    embedding_lr_scale: Fixed[Positive | None] = None
    """The same, as a factor on `learning_rate`."""
    loraplus_lr_ratio: Fixed[Positive | None] = None
    """LoRA+: the B factors' rate over the A factors'."""
    loraplus_lr_embedding: Fixed[Positive | None] = None
    """LoRA+: the rate of embedding adapters."""
    selective_updates: Fixed[bool] = False
    """Where an element's gradient is 0, leave it and its moments alone."""
    record_update_metrics: Fixed[bool] = False
    """Log each tensor's step norm and maximum, and Lion's cosine similarity."""
    max_skipped_steps: Count = 5
    """Stop after this many updates in a row with a non-finite gradient."""


class LossKeys(Section):
    """Loss"""

    loss_type: Fixed[Literal["nll", "dft"]] = "nll"
    """The loss of supervised fine-tuning. `dft` weights each token's cross-entropy by its
    probability. Axolotl's `use_dynamic_finetuning: true` chooses it too."""
    label_smoothing_factor: Fixed[Share] = 0
    """The probability moved off the target."""
    label_smoothing_style: Fixed[Literal["pytorch", "t5x"]] = "pytorch"
    """Whose label smoothing to use. `t5x` spreads it over the other classes only, and subtracts the
    smoothed target's entropy."""
    z_loss: Fixed[NonNegative] = 0
    """The coefficient of logsumexp²."""
    neftune_noise_alpha: Fixed[NonNegative] = 0
    """NEFTune: the strength of the uniform noise that training adds to the embeddings."""
    router_aux_loss_coef: Fixed[NonNegative | None] = None
    """The coefficient of the experts' load-balancing loss. Unset, the model's own if its config has
    `output_router_logits`."""


class ExecutionKeys(Section):
    """Mesh, kernels and memory"""

    sharding_array: tuple[int, int, int, int] | Auto = (1, -1, 1, 1)
    """Sizes of the mesh axes `(dp, fsdp, tp, sp)`; one may be -1."""
    kernels: Literal["auto", "xla", "pallas"] = "auto"
    """The kernels to use. `auto` takes the best for the mesh's devices. `pallas` is interpreted
    where there is no TPU."""
    attn_mechanism: Literal["auto", "vanilla", "flash", "splash", "ring"] = "auto"
    """The implementation of attention. All give the same numbers."""
    block_q: Tokens | None = None
    """Queries in an attention block."""
    block_k: Tokens | None = None
    """Keys in an attention block."""
    block_k_major: Tokens | None = None
    """Keys that splash attention fetches at once."""
    use_scan_mlp: bool = False
    """Run the MLP over slices of the sequence, to save memory."""
    scan_mlp_chunk_size: Tokens = 1024
    """Positions in a slice of `use_scan_mlp`, per device."""
    gradient_checkpointing: bool | Recomputation | Auto = False
    """What the backward pass recomputes: everything (`true`), no matmul (`false`), or a policy
    between them."""
    fsdp_offload_params: bool = False
    """Keep optimiser state in pinned host memory, on a TPU."""
    activation_offloading: bool = False
    """Keep what the layers save for the backward pass in pinned host memory, on a TPU."""
    expert_parallel: bool | Auto = "auto"
    """Send tokens to the devices that store their experts, instead of gathering the experts. `auto`
    takes the way that moves fewer bytes."""
    decode_batch_size: Rows | None = None
    """Answers that are written at once, on all devices. Unset, as many as 2 GiB of cache on each
    device hold, up to 32 for each."""


class EvaluationKeys(Section):
    """Evaluation"""

    eval_strategy: Literal["no", "steps", "epoch", "end"] | None = None
    """When to evaluate. Unset, `steps` with `eval_steps` or `evals_per_epoch`, or else `epoch`. All
    but `no` also evaluate at the end."""
    eval_steps: Positive | None = None
    """Updates between evaluations; below 1, a share of the run."""
    evals_per_epoch: Count | None = None
    """Evaluations in an epoch, instead of `eval_steps`."""
    eval_on_start: bool = False
    """Evaluate before the first update too."""
    eval_batch_size: Rows | None = None
    """Rows per data-parallel device in evaluation. Unset, as in training."""
    max_eval_steps: Count | None = None
    """Evaluate on at most this many batches."""
    eval_tasks: list[TaskSpec] = []
    """Tasks to score: multiple choice, or answers that the model writes."""
    metric_for_best_model: Fixed[str] = "eval_loss"
    """The metric that early stopping and the best checkpoint follow. In GRPO and RLOO the default
    stands for `eval_reward`."""
    greater_is_better: Fixed[bool | None] = None
    """Whether a higher `metric_for_best_model` is better. Unset, true for accuracies."""
    early_stopping_patience: Count | None = None
    """Stop after this many evaluations without improvement."""
    load_best_model_at_end: bool = False
    """Keep the best checkpoint, and export it rather than the last."""
    sample_prompts: list[str] = []
    """Prompts to answer before and after training, for the report."""
    eval_table_size: Annotated[int, Field(ge=0, le=MOST_ROWS)] = 0
    """Also answer this many prompts from the data."""
    eval_max_new_tokens: Tokens = 64
    """The most tokens in an answer to a sample prompt."""


class OutputKeys(Section):
    """Output and checkpoints"""

    output_dir: str = "./model-out"
    """Where the run writes: a folder, or a `gs://` path."""
    overwrite_output_dir: bool = False
    """Allow a fresh run to replace the results of an earlier one."""
    export_dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The dtype of an exported or merged model. `auto` is the checkpoint's own, or float32 with
    `bf16: false`."""
    logging_steps: Count | None = None
    """Updates between lines of `metrics.jsonl`. Unset, 0.5% of the run, from 1 to 10."""
    save_strategy: Literal["no", "steps", "epoch", "end"] | None = None
    """When to write a checkpoint. Unset, `steps` with `save_steps` or `saves_per_epoch`, or else
    `epoch`. All but `no` also save at the end."""
    save_steps: Positive | None = None
    """Updates between checkpoints; below 1, a share of the run."""
    saves_per_epoch: Count | None = None
    """Checkpoints in an epoch, instead of `save_steps`."""
    save_interval: Positive | None = None
    """Time between checkpoints: seconds, or text such as `30min`."""
    save_total_limit: Annotated[int, Field(ge=0)] = 4
    """Checkpoints to keep; 0 keeps all."""
    resume_from_checkpoint: str | None = None
    """The checkpoint folder to go on from."""
    auto_resume_from_checkpoints: bool = False
    """Go on from the newest sound checkpoint in `output_dir`, if there is one."""
    training_time: Positive | None = None
    """Save and stop after this long: seconds, or text such as `23h`."""
    hub_model_id: str | None = None
    """The repository on the Hugging Face hub to upload the export to, as OWNER/NAME or NAME."""
    push_to_hub: bool | None = None
    """Upload the export. Unset, true if `hub_model_id` is set. Without that key, the repository has
    the name of `output_dir`."""
    hub_private_repo: bool = True
    """Make a new repository private, and refuse to upload to a public one."""
    profiler_steps: Count | None = None
    """Write a JAX trace of so many updates to `output_dir/profile`."""
    profiler_steps_start: Steps = 0
    """The updates to make before the trace starts."""
    use_tensorboard: bool = False
    """Log to TensorBoard, under `output_dir/runs`."""
    use_wandb: bool | None = None
    """Log to Weights & Biases. Unset, true if `wandb_project` is set."""
    wandb_project: str | None = None
    """The Weights & Biases project."""
    wandb_entity: str | None = None
    """The Weights & Biases team or user."""
    wandb_name: str | None = None
    """The run's name in Weights & Biases."""
    wandb_mode: Literal["online", "offline", "disabled"] | None = None
    """Whether to send the logs. Unset, Weights & Biases decides."""


SECTIONS = (
    ModelKeys,
    TokenizerKeys,
    DataKeys,
    BatchKeys,
    AdapterKeys,
    OptimizerKeys,
    LossKeys,
    ObjectiveKeys,
    OnlineKeys,
    ToolKeys,
    ExecutionKeys,
    EvaluationKeys,
    OutputKeys,
)


# Pydantic takes the bases' fields from last to first.
class RunConfig(
    OutputKeys,
    EvaluationKeys,
    ExecutionKeys,
    OnlineKeys,
    ToolKeys,
    ObjectiveKeys,
    LossKeys,
    OptimizerKeys,
    AdapterKeys,
    BatchKeys,
    DataKeys,
    TokenizerKeys,
    ModelKeys,
):
    """Everything that defines a run, checked and frozen.

    Each key in docs/reference/configuration.md is an attribute. Make one with `load_config`, which
    also reads axolotl's spellings and turns mistakes into clear errors.

    Example:
      >>> config = easydel_like.load_config("job.yaml")
      >>> config.learning_rate
    """

    @property
    def quantization_bits(self) -> int | None:
        """The bits in which the frozen base is held: 4, 8, or None if it is not quantised."""
        if self.load_in_8bit:
            return 8
        if self.load_in_4bit or self.adapter == "qlora":
            return 4
        return None

    @property
    def objective_name(self) -> str:
        """`method`, or the loss that stands in for supervised fine-tuning's."""
        return "dft" if (self.method, self.loss_type) == ("sft", "dft") else self.method

    @property
    def samples_per_prompt(self) -> int:
        """`num_generations`, or else the method's default. Without rewards it is 1."""
        if not self.has_rewards:
            return 1
        return self.num_generations or DEFAULT_GENERATIONS[self.method]

    @property
    def decodes(self) -> bool:
        """Whether the run's training or its metrics rest on answers that the model writes."""
        return self.is_online or not all(task.is_multiple_choice for task in self.eval_tasks)

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with some keys changed, checked as a new configuration would be.

        Args:
          **changes: New values, under the names in docs/reference/configuration.md.

        Raises:
          UserError: A key is unknown, or its value is not allowed.

        Example:
          >>> slower = config.replace(learning_rate=1e-5)
        """
        try:
            return type(self)(**given_keys(self) | changes)
        except ValidationError as error:
            raise UserError("\n".join(map(self._describe, error.errors()))) from None

    @classmethod
    def _describe(cls, problem: ErrorDetails) -> str:
        reason = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            return reason
        key = str(problem["loc"][0])
        if key not in cls.model_fields:
            return f"Unknown key {key!r}.{did_you_mean(key, cls.model_fields)}"
        return f"{key} is {problem['input']!r:.80}: {reason}."

    @field_serializer("optimizer")
    def _name_custom_optimizer(self, name: str) -> str:
        return name if self.optax_transform is None else "optax"

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        if "learning_rate" not in self.model_fields_set:  # it stays unset, to follow later changes
            rate = default_rate(has_adapter=bool(self.adapter), has_rl=bool(self.rl))
            self.__dict__["learning_rate"] = rate
        if faults := list(broken_rules(self)):
            raise ValueError("\n".join(faults))
        return self


def given_keys(config: RunConfig) -> dict[str, Any]:
    """Returns the keys that were set, without those left at their defaults."""
    return {key: getattr(config, key) for key in config.model_fields_set}


KEYS_FIXED_ON_RESUME = frozenset(
    key for key, field in RunConfig.model_fields.items() if FixedOnResume in field.metadata
)
