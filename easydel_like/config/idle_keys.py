"""The keys of the objectives that a run sets, and has no use for."""

from easydel_like.config.objectives import KEYS_READ, SMOOTHED_LOSSES
from easydel_like.config.online import SAMPLING_KEYS
from easydel_like.config.schema import RunConfig


def idle_keys(config: RunConfig, own: object = None) -> list[str]:
    """Returns each such key, with the reason. `own` is the user's objective, if the run has one."""
    method = config.rl or config.method
    read = set(KEYS_READ[method])
    reason = f"{method} does not use it"
    if config.is_online:
        read |= set(SAMPLING_KEYS)
    if config.is_online and config.rl and not config.beta:
        read.remove("ref_model")
    if own is not None and not config.is_online:
        read &= {"max_prompt_len"}
        if getattr(own, "uses_reference", False):
            read |= {"ref_model", "precompute_ref_log_probs"}
        reason = "the objective is your own"

    def is_set(key: str) -> bool:
        return getattr(config, key) != RunConfig.model_fields[key].default

    keys = dict.fromkeys(key for keys in KEYS_READ.values() for key in keys)
    idle = [f"{key} ({reason})" for key in keys if is_set(key) and key not in read]
    if config.datasets and not config.has_tools:  # `generate` and a `Learner` are given theirs
        of_calls = ("max_tool_calling_iterations", "tool_timeout", "max_concurrent_tool_calls")
        idle += [f"{key} (the job has no tools)" for key in of_calls if is_set(key)]
    if is_set("max_observation_length") and not config.has_own_prompts:
        idle.append("max_observation_length (the job has no environment)")
    is_unsmoothed = method == "dpo" and set(config.dpo_loss_type).isdisjoint(SMOOTHED_LOSSES)
    if own is None and is_unsmoothed and config.dpo_label_smoothing:
        idle.append(f"dpo_label_smoothing (only {' and '.join(SMOOTHED_LOSSES)} use it)")
    if config.rl or config.reward_model:
        of_masks = filter(is_set, ("train_on_inputs", "ignore_token_zero"))
        idle += [f"{key} (whole answers are scored)" for key in of_masks]
    if config.is_online:
        of_rows = filter(is_set, ("sample_packing", "eval_sample_packing", "pad_to_sequence_len"))
        idle += [f"{key} (completions are always packed)" for key in of_rows]
        if config.eval_batch_size and (config.test_datasets or config.val_set_size):
            idle.append("eval_batch_size (held-out completions are batched as in training)")
    return idle
