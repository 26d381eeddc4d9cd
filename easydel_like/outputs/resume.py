"""Finding the checkpoint to go on from, and refusing one that belongs to another run."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from easydel_core.errors import UserError
from easydel_like.config import RunConfig
from easydel_like.config.schema import KEYS_FIXED_ON_RESUME
from easydel_like.console import log
from easydel_like.evaluation.best import Best
from easydel_like.io import migrations
from easydel_like.io.durable import as_json
from easydel_like.io.paths import as_path
from easydel_like.outputs.checkpoint_folders import (
    checkpoint_path,
    checkpoint_steps,
    is_checkpoint,
    is_in_parts,
)
from easydel_like.outputs.checkpoints import DamagedCheckpoint, read_manifest, restore
from easydel_like.outputs.manifest import Manifest
from easydel_like.runtime.filesystems import stop_caching_listings
from easydel_like.runtime.hosts import from_all_hosts, require_agreement, together
from easydel_like.step.state import TrainState

# Fields of a model's config.json that say only how it was saved.
INCIDENTAL = {"_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache"}
# A run chooses this key's value itself where it is unset, and unset then means none.
TOKENS = "peft_trainable_token_indices"


class Resumed(NamedTuple):
    path: epath.Path
    state: TrainState
    manifest: Manifest


def candidates(config: RunConfig) -> list[epath.Path]:
    """Returns the checkpoints that a run may go on from, newest first. All hosts call it.

    One that is in parts counts if any host has a part. Every host must see any other.
    """
    given = config.resume_from_checkpoint
    if not given and not config.auto_resume_from_checkpoints:
        return []
    folder = as_path(given or config.output_dir)
    own = together(_own_candidates, folder, is_given=bool(given))
    in_parts = [path.name for path in own if is_in_parts(path)]
    in_parts = list(set().union(*from_all_hosts(in_parts)))
    if given and not in_parts:
        together(_require_folder, folder)
    # A host whose disk was replaced may have an empty folder, and no checkpoint.
    own = [path for path in own if not in_parts or is_checkpoint(path)]
    whole = [path.name for path in own if path.name not in in_parts]
    require_agreement({"the checkpoint to resume from": " or ".join(whole)})
    if any(from_all_hosts(own == [folder])):
        return [folder]
    steps = [int(name.rpartition("-")[2]) for name in [*whole, *in_parts]]
    return [checkpoint_path(folder, step) for step in sorted(steps, reverse=True)]


def _own_candidates(folder: epath.Path, *, is_given: bool) -> list[epath.Path]:
    stop_caching_listings(folder)
    return _newest_first(folder) or ([folder] if is_given and folder.is_dir() else [])


def _require_folder(path: epath.Path) -> None:
    if not path.is_dir():
        raise UserError(
            f"resume_from_checkpoint is {path}, which is no folder. Give a checkpoint-N folder."
        )


def _newest_first(folder: epath.Path) -> list[epath.Path]:
    return [checkpoint_path(folder, step) for step in reversed(checkpoint_steps(folder))]


def stored_config(paths: Sequence[epath.Path]) -> Mapping[str, Any]:
    """Returns the configuration in the first sound manifest, or nothing if there is none."""
    for path in paths:
        with contextlib.suppress(DamagedCheckpoint):  # `resume` reports it
            return read_manifest(path)["config"]
    return {}


def resume(paths: Sequence[epath.Path], abstract: TrainState, facts: Manifest) -> Resumed:
    """Restores the first of `paths` that is sound, if it is of the run that `facts` describe."""
    path, *earlier = paths
    try:
        manifest = read_manifest(path)
        _check_same_run(path, manifest, json.loads(as_json(facts)))
        return Resumed(path, restore(path, manifest, abstract), manifest)
    except DamagedCheckpoint as error:
        if not earlier:
            raise UserError(
                f"{error.problem} Resume from a sound checkpoint, or start in a new output_dir."
            ) from None
        log.warning("%s Falling back to %s.", error.problem, earlier[0].name)
    return resume(earlier, abstract, facts)


def run_identity(
    config: RunConfig, data_fingerprint: str, rows_per_update: int, objective: str
) -> str:
    """Returns a hash that is the same for a run and for every attempt to carry it on."""
    keys = (KEYS_FIXED_ON_RESUME - {TOKENS}) | {"base_model", "lora_model_dir"}
    # Without the defaults, so that a key which a later release adds leaves the hash as it is.
    settings = config.model_dump(mode="json", include=set(keys), exclude_defaults=True)
    folder = str(as_path(config.output_dir))
    facts = [settings, folder, data_fingerprint, rows_per_update, objective]
    return hashlib.sha256(as_json(facts, sort_keys=True)).hexdigest()[:32]


def comparable_best(then: Manifest, now: Manifest) -> Best:
    """Returns a manifest's best evaluation, or none if this run's would not compare with it."""
    best = Best(**then["best"])
    if migrations.has_same_evaluation(then, now) or best.step is None:
        return best
    log.warning(
        "The evaluation data differs from the checkpoint's, so its best evaluation (step %d) is "
        "forgotten. Early stopping and load_best_model_at_end start again from here.",
        best.step,
    )
    return Best()


def _check_same_run(path: epath.Path, then: Manifest, now: Manifest) -> None:
    # A change of the model or the data would follow from a changed setting, so it comes second.
    if changes := _changed_settings(then, now) or _changed_inputs(then, now):
        raise UserError(
            f"Cannot resume from {path}: {'; '.join(changes)}. Restore that, or start in a new "
            "output_dir."
        )
    if then["step"] > now["total_steps"]:
        raise UserError(
            f"{path} is past this run's {now['total_steps']} steps. Raise max_steps or num_epochs."
        )
    if then["data_fingerprint"] != now["data_fingerprint"]:
        log.warning(
            "The training tokens or masks differ from those of %s. Release %s wrote it, and its "
            "masks and examples have been corrected since, so the run goes on with the new ones. "
            "If you have changed datasets, the tokenizer or chat_template, restore them.",
            path,
            then["library_version"],
        )
    if then["total_steps"] != now["total_steps"]:
        log.warning(
            "max_steps or num_epochs changed the run from %d steps to %d. The learning rate "
            "follows the new length.",
            then["total_steps"],
            now["total_steps"],
        )


def _changed_settings(then: Manifest, now: Manifest) -> list[str]:
    defaults = RunConfig(base_model="").model_dump(mode="json")  # for keys newer than `then`

    def settings(manifest: Manifest) -> dict[str, Any]:
        config = defaults | manifest["config"]
        return config | {TOKENS: config[TOKENS] or [], "objective": manifest["objective"]}

    changes = _differences({*KEYS_FIXED_ON_RESUME, "objective"}, settings(then), settings(now))
    for key in ("lora_rank_pattern", "lora_alpha_pattern") if migrations.keeps_order(then) else ():
        old, new = then["config"][key], now["config"][key]
        if old == new and list(old) != list(new):  # the first pattern that matches wins
            changes.append(f"{key} was in the order {list(old)}")
    has_ref_model = [bool(manifest["config"].get("ref_model")) for manifest in (then, now)]
    if any(has_ref_model) and not all(has_ref_model):
        changes += _differences(["ref_model"], then["config"], now["config"])
    rows = then["rows_per_update"]
    if rows != now["rows_per_update"]:
        changes.append(
            f"the batch was {rows} rows and is {now['rows_per_update']} (micro_batch_size is per "
            f"device; global_batch_size: {rows} holds on any mesh)"
        )
    return changes


def _changed_inputs(then: Manifest, now: Manifest) -> list[str]:
    fields = {*then["base_config"], *now["base_config"]} - INCIDENTAL
    of_base = _differences(fields, then["base_config"], now["base_config"])
    changes = [f"base_model's {change}" for change in of_base]
    has_other_tokens = then["data_fingerprint"] != now["data_fingerprint"]
    if has_other_tokens and migrations.fixes_its_tokens(then):
        changes.append(
            "the training tokens or masks differ (check datasets, the tokenizer, chat_template "
            "and chat_template_date)"
        )
    return changes


def _differences(keys: Iterable[str], then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [
        f"{key} was {then.get(key)!r} and is {now.get(key)!r}"
        for key in sorted(keys)
        if then.get(key) != now.get(key)
    ]
