"""Finding the checkpoint to go on from, and refusing one that belongs to another run."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from etils import epath

from easydel_core.errors import UserError
from easydel_like.config import RunConfig, schema
from easydel_like.console import log
from easydel_like.hub.files import as_path
from easydel_like.hub.writing import as_json
from easydel_like.training.evaluation import Best
from easydel_like.training.step import TrainState
from easydel_like.training.storage import checkpoint_path, checkpoint_steps, stop_caching_listings

# Settings that shape the data order, the loss, the trained tensors, the optimiser's state or the best evaluation.
BINDING = (
    *(schema.AdapterKeys.model_fields.keys() - {"lora_model_dir", "merge_lora"}),
    *(schema.OptimizerKeys.model_fields.keys() - {"optax_transform", "max_skipped_steps"}),
    *schema.LossKeys.model_fields,
    "load_in_4bit", "load_in_8bit", "param_dtype", "sequence_len", "sample_packing", "shuffle", "seed",
    "train_on_inputs", "ignore_token_zero", "val_set_size", "overrides_of_model_config", "metric_for_best_model",
    "greater_is_better",
)  # fmt: skip
# Fields of a model's config.json that say only how it was saved.
INCIDENTAL = {"_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache"}
# Later releases correct this one's masks and examples, so the same data may give other tokens.
FIRST_RELEASE = "0.1.0"


class Resumed(NamedTuple):
    path: epath.Path
    state: TrainState
    manifest: dict[str, Any]


def candidates(config: RunConfig, output_dir: epath.Path) -> list[epath.Path]:
    """Newest first."""
    if config.resume_from_checkpoint:
        path = as_path(config.resume_from_checkpoint)
        stop_caching_listings(path)
        if not path.is_dir():
            raise UserError(f"resume_from_checkpoint is {path}, which is no folder. Give a checkpoint-N folder.")
        return [checkpoint_path(path, step) for step in reversed(checkpoint_steps(path))] or [path]
    steps = checkpoint_steps(output_dir) if config.auto_resume_from_checkpoints else []
    return [checkpoint_path(output_dir, step) for step in reversed(steps)]


def resume(paths: list[epath.Path], abstract: TrainState, current: Mapping[str, Any]) -> Resumed:
    """From the first of `paths` that is sound. `current` is what this run would write in a manifest."""
    from easydel_like.training.checkpoints import DamagedCheckpoint, read_manifest, restore

    path, *earlier = paths
    try:
        manifest = read_manifest(path)
        _refuse_changes(path, manifest, json.loads(as_json(current)))
        return Resumed(path, restore(path, manifest, abstract), manifest)
    except DamagedCheckpoint as error:
        if not earlier:
            raise UserError(f"{error.problem} Resume from a sound checkpoint, or start in a new output_dir.") from None
        log.warning("%s Falling back to %s.", error.problem, earlier[0].name)
    return resume(earlier, abstract, current)


def run_identity(config: RunConfig, data_fingerprint: str) -> str:
    """Returns a hash that is the same for a run and for every attempt to carry it on."""
    settings = config.model_dump(mode="json", include={*BINDING, "base_model", "lora_model_dir"})
    folder = str(as_path(config.output_dir))
    return hashlib.sha256(as_json([settings, folder, data_fingerprint])).hexdigest()[:32]


def comparable_best(then: Mapping[str, Any], now: Mapping[str, Any]) -> Best:
    """Returns a manifest's best evaluation, or none if this run's would not compare with it."""
    best = Best(**then["best"])
    if "evaluation_fingerprint" in then:
        is_same = then["evaluation_fingerprint"] == now["evaluation_fingerprint"]
    else:  # all that the first release recorded
        keys = ("test_datasets", "eval_tasks", "max_eval_steps")
        has_same_keys = all(_agree(then["config"].get(key), now["config"][key]) for key in keys)
        is_same = has_same_keys and then["data_fingerprint"] == now["data_fingerprint"]
    if is_same or best.step is None:
        return best
    log.warning(
        "The evaluation data differs from the checkpoint's, so its best evaluation (step %d) is "
        "forgotten. Early stopping and load_best_model_at_end start again from here.",
        best.step,
    )
    return Best()


def _agree(old: Any, new: Any) -> bool:
    """Whether two settings are equal, but for fields that are newer than the old one."""
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_agree, old, new))
    if isinstance(old, dict) and isinstance(new, dict):
        return all(_agree(value, new.get(key)) for key, value in old.items())
    return bool(old == new)


def _differences(keys: Iterable[str], then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [
        f"{key} was {then.get(key)!r} and is {now.get(key)!r}" for key in sorted(keys) if then.get(key) != now.get(key)
    ]


def _refuse_changes(path: epath.Path, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    defaults = RunConfig(base_model="").model_dump(mode="json")  # for keys that are newer than the checkpoint
    changes = _differences(BINDING, defaults | then["config"], now["config"])
    if then["rows_per_update"] != now["rows_per_update"]:
        changes.append(
            f"the batch was {then['rows_per_update']} rows and is {now['rows_per_update']} (micro_batch_size is per "
            f"device; global_batch_size: {then['rows_per_update']} holds on any mesh)"
        )
    has_other_tokens = then["data_fingerprint"] != now["data_fingerprint"]
    if not changes:  # these would follow from the others
        bases = then["base_config"], now["base_config"]
        changes = [f"base_model's {change}" for change in _differences({*bases[0], *bases[1]} - INCIDENTAL, *bases)]
        if has_other_tokens and then["library_version"] != FIRST_RELEASE:
            changes.append("the training tokens or masks differ (check datasets, the tokenizer and chat_template)")
    if changes:
        raise UserError(f"Cannot resume from {path}: {'; '.join(changes)}. Restore that, or start in a new output_dir.")
    if then["step"] > now["total_steps"]:
        raise UserError(f"{path} is past this run's {now['total_steps']} steps. Raise max_steps or num_epochs.")
    if has_other_tokens:
        log.warning(
            "The training tokens or masks differ from those of %s. Release %s wrote it, and its "
            "masks and examples have been corrected since, so the run goes on with the new ones. "
            "If you have changed datasets, the tokenizer or chat_template, restore them.",
            path,
            FIRST_RELEASE,
        )
    if then["total_steps"] != now["total_steps"]:
        log.warning(
            "max_steps or num_epochs changed the run from %d steps to %d. The learning rate follows the new length.",
            then["total_steps"],
            now["total_steps"],
        )
