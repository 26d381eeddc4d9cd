"""The rules between keys. Each function yields a message for every rule that is broken."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from easydel_like.config.objectives import objective_faults
from easydel_like.config.online import online_faults
from easydel_like.config.section import MOST_ROWS, MOST_TOKENS_IN_AN_UPDATE
from easydel_like.config.tools import tool_faults

if TYPE_CHECKING:
    from easydel_like.config.schema import RunConfig

MUTUALLY_EXCLUSIVE = (
    ("load_in_4bit", "load_in_8bit"),
    ("int8_matmul", "load_in_4bit"),
    ("int8_matmul", "load_in_8bit"),
    ("teacher_load_in_4bit", "teacher_load_in_8bit"),
    ("test_datasets", "val_set_size"),
    ("warmup_steps", "warmup_ratio"),
    ("embedding_lr", "embedding_lr_scale"),
    ("embedding_lr", "loraplus_lr_embedding"),
    ("embedding_lr_scale", "loraplus_lr_embedding"),
    ("eval_steps", "evals_per_epoch"),
    ("save_steps", "saves_per_epoch"),
)
NEED_AN_ADAPTER = (
    "load_in_4bit",
    "load_in_8bit",
    "int8_matmul",
    "lora_model_dir",
    "merge_lora",
    "loraplus_lr_ratio",
)
NEED_GENERATION = ("sample_prompts", "eval_table_size", "eval_tasks")


def broken_rules(config: "RunConfig") -> Iterator[str]:
    """Yields the faults of a configuration whose keys are each valid by themselves."""
    for first, second in MUTUALLY_EXCLUSIVE:
        if getattr(config, first) and getattr(config, second):
            yield f"{first} and {second} are both set. Keep one."
    yield from _batch_faults(config)
    if len({spec.weight is None for spec in config.datasets}) > 1:
        yield "Only some entries of datasets have a weight. Give each its share of the mix."
    if config.val_set_size >= 1 and config.val_set_size % 1:
        yield "val_set_size is a share below 1, or a whole number of examples."
    for key in ("label_smoothing_factor", "z_loss"):
        if config.loss_type == "dft" and getattr(config, key):
            yield f"{key} goes with loss_type: nll, and not with dft. Keep one."
    if config.embedding_lr and not config.learning_rate:
        yield (
            "embedding_lr follows the schedule of learning_rate, which is 0. To train the "
            "embeddings alone, name them in unfrozen_parameters."
        )
    yield from _interval_faults(config)
    yield from _adapter_faults(config)
    yield from objective_faults(config)
    yield from online_faults(config)
    yield from tool_faults(config)
    for key in NEED_GENERATION:
        if config.reward_model and getattr(config, key):
            yield (
                f"{key} needs a model that predicts tokens, and reward_model is set. To measure "
                "it, hold pairs out with val_set_size or test_datasets."
            )


def _batch_faults(config: "RunConfig") -> Iterator[str]:
    size = config.micro_batch_size
    accumulation = config.gradient_accumulation_steps
    per_device = 1 if "auto" in (size, accumulation) else int(size or 1) * int(accumulation)
    rows = config.global_batch_size or per_device
    rows = config.generation_batch_size or rows * (config.updates_per_generation or 1)
    if rows > MOST_ROWS or rows * config.sequence_len > MOST_TOKENS_IN_AN_UPDATE:
        yield (
            f"A batch would have {rows:,} rows of sequence_len {config.sequence_len:,}, and the "
            f"limits are {MOST_ROWS:,} rows and {MOST_TOKENS_IN_AN_UPDATE:,} tokens. Lower the "
            "batch size or sequence_len."
        )
    if "auto" not in (size, accumulation):
        if size and config.global_batch_size:
            yield "micro_batch_size and global_batch_size are both set. Keep one."
        return
    if isinstance(size, int) or accumulation not in (1, "auto"):
        yield "`auto` chooses both micro_batch_size and gradient_accumulation_steps. Keep only it."
    if config.global_batch_size is None:
        yield "An `auto` micro-batch must not change the maths. Set global_batch_size."


def _interval_faults(config: "RunConfig") -> Iterator[str]:
    for kind in ("eval", "save"):
        strategy = getattr(config, f"{kind}_strategy")
        interval = getattr(config, f"{kind}_steps") or getattr(config, f"{kind}s_per_epoch")
        if strategy is not None and bool(interval) != (strategy == "steps"):
            yield (
                f"{kind}_strategy is {strategy!r}, but {kind}_steps or {kind}s_per_epoch goes "
                "with 'steps', and only with it."
            )
    if config.save_strategy == "no" and (config.save_interval or config.load_best_model_at_end):
        yield (
            "save_interval and load_best_model_at_end need checkpoints. Remove save_strategy: 'no'."
        )


def _adapter_faults(config: "RunConfig") -> Iterator[str]:
    if config.adapter is None:
        for key in NEED_AN_ADAPTER:
            if getattr(config, key):
                yield f"{key} needs an adapter. Set adapter: lora, or remove it."
    elif config.lora_model_dir is None:
        if config.lora_r is None or config.lora_alpha is None:
            yield "An adapter needs lora_r and lora_alpha (16 and 32 are usual), or lora_model_dir."
        has_names = config.lora_target_modules or config.lora_target_parameters
        if not has_names and not config.lora_target_linear:
            yield (
                "An adapter needs lora_target_modules, or lora_target_linear: true, or "
                "lora_target_parameters."
            )
    if config.adapter == "qlora" and config.load_in_8bit:
        yield "adapter: qlora means 4 bits. For load_in_8bit, set adapter: lora."
    if config.adapter == "qlora" and config.int8_matmul:
        yield "adapter: qlora means 4 bits. For int8_matmul, set adapter: lora."
