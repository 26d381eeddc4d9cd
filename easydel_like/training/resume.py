"""Finding the checkpoint to go on from, and refusing one that belongs to another run."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from etils import epath

from easydel_core.errors import UserError
from easydel_like.config import RunConfig, schema
from easydel_like.console import log
from easydel_like.training.hosts import from_all_hosts
from easydel_like.training.step import TrainState, TrainStep
from easydel_like.training.storage import checkpoint_path, checkpoint_steps

# Settings that shape the data order, the loss, the trained tensors or the optimiser's state.
BINDING = (
    *(schema.AdapterKeys.model_fields.keys() - {"lora_model_dir", "merge_lora"}),
    *(schema.OptimizerKeys.model_fields.keys() - {"optax_transform", "max_skipped_steps"}),
    *schema.LossKeys.model_fields,
    "load_in_4bit", "load_in_8bit", "param_dtype", "sequence_len", "sample_packing", "shuffle", "seed",
    "train_on_inputs", "val_set_size", "overrides_of_model_config",
)  # fmt: skip


class Resumed(NamedTuple):
    path: epath.Path
    state: TrainState
    manifest: dict[str, Any]


def candidates(config: RunConfig, output_dir: epath.Path) -> list[epath.Path]:
    """Newest first."""
    if config.resume_from_checkpoint:
        path = epath.Path(config.resume_from_checkpoint).expanduser()
        if not path.is_dir():
            raise UserError(f"resume_from_checkpoint is {path}, which is no folder. Give a checkpoint-N folder.")
        return [checkpoint_path(path, step) for step in reversed(checkpoint_steps(path))] or [path]
    steps = checkpoint_steps(output_dir) if config.auto_resume_from_checkpoints else []
    return [checkpoint_path(output_dir, step) for step in reversed(steps)]


def resume(paths: list[epath.Path], step: TrainStep, current: Mapping[str, Any]) -> Resumed:
    """From the first of `paths` that is sound. `current` is what this run would write in a manifest."""
    from easydel_like.training.checkpoints import DamagedCheckpoint, read_manifest, restore

    for path in paths:
        resumed, damage = None, None
        try:
            manifest = read_manifest(path)
            _refuse_changes(path, manifest, current)
            resumed = Resumed(path, restore(path, step.abstract_state), manifest)
        except DamagedCheckpoint as error:
            damage = str(error)
        damage = next(filter(None, from_all_hosts(damage)), None)
        if resumed and not damage:
            return resumed
        if path == paths[-1]:
            raise UserError(f"{damage} There is no sound checkpoint to resume from.")
        log.warning("%s Falling back to the one before.", damage)
    raise ValueError("There is no checkpoint to try.")


def _refuse_changes(path: epath.Path, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    defaults = RunConfig(base_model="").model_dump(mode="json")  # for keys that are newer than the checkpoint
    before, after = defaults | then["config"], now["config"]
    changes = [
        f"{key} was {before[key]!r} and is {after[key]!r}" for key in sorted(BINDING) if before[key] != after[key]
    ]
    if then["rows_per_update"] != now["rows_per_update"]:
        changes.append(
            f"the batch was {then['rows_per_update']} rows and is {now['rows_per_update']} (micro_batch_size is per "
            f"device; global_batch_size: {then['rows_per_update']} holds on any mesh)"
        )
    if then["data_fingerprint"] != now["data_fingerprint"] and not changes:
        changes.append("the training data's tokens or masks differ (check datasets, the tokenizer and chat_template)")
    if then["architecture"] != now["architecture"] and not changes:
        changes.append("base_model has another shape")
    if changes:
        raise UserError(f"Cannot resume from {path}: {'; '.join(changes)}. Restore that, or start in a new output_dir.")
    if then["step"] > now["total_steps"]:
        raise UserError(f"{path} is past this run's {now['total_steps']} steps. Raise max_steps or num_epochs.")
    if then["total_steps"] != now["total_steps"]:
        log.warning(
            "max_steps or num_epochs changed the run from %d steps to %d. The learning rate follows the new length.",
            then["total_steps"],
            now["total_steps"],
        )
