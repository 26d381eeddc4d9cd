"""Which keys a compiled program depends on. Runs that agree on those can share it."""

from collections.abc import Hashable

from easydel_like.config.schema import OutputKeys, RunConfig

# These reach a program as arrays: among a step's dials, or beside the adapter's factors.
VALUE_KEYS = {
    *("learning_rate", "lr_scheduler", "warmup_steps", "warmup_ratio", "min_lr_ratio"),
    *("decay_steps", "decay_type", "max_steps", "num_epochs"),
    *("weight_decay", "max_grad_norm", "rl_beta", "seed"),
    *("lora_r", "lora_alpha", "lora_alpha_pattern", "peft_use_rslora", "lora_dropout"),
}
# These choose the batches, whose shape is all that a program knows of them.
BATCH_KEYS = {"datasets", "test_datasets", "val_set_size", "shuffle"}


def fixed_settings(config: RunConfig, *also_free: str) -> Hashable:
    """Returns a value that is equal for two runs if they differ only in values and batches."""
    free = {*VALUE_KEYS, *BATCH_KEYS, *OutputKeys.model_fields, *also_free}
    return config.model_dump_json(exclude=free), id(config.optax_transform)
