"""Axolotl's `trl:` block, whose keys stand at the top level of the run configuration."""

from collections.abc import Mapping
from typing import Any

from easydel_core.errors import did_you_mean
from easydel_like.config.objectives import ONLINE_METHODS
from easydel_like.config.online import OnlineKeys
from easydel_like.config.refusals import Refusals
from easydel_like.config.tools import ToolKeys

KEYS = (*OnlineKeys.model_fields, *ToolKeys.model_fields)
RENAMED = {
    "epsilon": "clip_epsilon",
    "epsilon_high": "clip_epsilon_high",
    "delta": "clip_delta",
    "loss_type": "grpo_loss_type",
}
SCALES = {True: "group", False: "none"}
# They are for vLLM, or for logs that are always written.
NO_EFFECT = ("log_completions", "num_completions_to_print", "wandb_log_unique_prompts")
UNSUPPORTED = {
    **dict.fromkeys(
        ("sync_ref_model", "ref_model_mixup_alpha", "ref_model_sync_steps"),
        "To renew the reference, start a new run from the export.",
    ),
    "steps_per_generation": "Set updates_per_generation, which counts updates.",
    "vllm_guided_decoding_regex": "Sampling follows no grammar. Reward the format instead.",
}


def flattened(keys: Mapping[str, Any], no_effect: list[str], refusals: Refusals) -> dict[str, Any]:
    """Moves the block's keys to the top level, but for `beta`. A flag may say `trl.top_p`."""
    result = {key: value for key, value in keys.items() if not str(key).startswith("trl.")}
    block = result.get("trl") or {}
    if not isinstance(block, Mapping):  # the caller refuses it
        return result
    dotted = {key.removeprefix("trl."): keys[key] for key in keys.keys() - result.keys()}
    result.pop("trl", None)
    for name, value in {**block, **dotted}.items():
        key = RENAMED.get(name, name)
        if value is None or value == "":
            continue
        if name == "beta":
            result["trl"] = {"beta": value}
        elif name in UNSUPPORTED:
            if value:
                refusals.add(f"trl.{name} is not supported. {UNSUPPORTED[name]}")
        elif "vllm" in str(name) or name in NO_EFFECT:
            no_effect.append(f"trl.{name}")
        elif key not in KEYS:
            hint = did_you_mean(str(name), ["beta", *RENAMED, *KEYS])
            refusals.add(
                f"trl.{name} is not supported.{hint or ' docs/guides/grpo.md lists the keys.'}"
            )
        elif result.setdefault(key, value) != value:
            refusals.add(f"trl.{name} and {key} mean the same but differ. Keep one.")
    if isinstance(result.get("scale_rewards"), bool):
        result["scale_rewards"] = SCALES[result["scale_rewards"]]
    if result.pop("vllm", None):
        no_effect.append("vllm (the run samples with its own weights)")
    return result


def with_transforms(entries: list[Any], rl: object) -> list[Any]:
    """Reads an online run's `type: module.function` as the entry's `transform`."""

    def moved(entry: Any) -> Any:
        kind = entry.get("type") if isinstance(entry, dict) else None
        if rl in ONLINE_METHODS and isinstance(kind, str) and "." in kind:
            return entry | {"type": None, "transform": kind}
        return entry

    return list(map(moved, entries))
