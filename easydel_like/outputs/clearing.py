"""What a starting run does to its output folder: first the refusals, and then the changes."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from etils import epath

from easydel_core.errors import UserError
from easydel_like.config import RunConfig
from easydel_like.hub.export_files import (
    holds_export,
    plan_replacement,
    record_export,
    remove_export,
)
from easydel_like.hub.staging import STAGING
from easydel_like.io.ledger import Ledger, files_in_the_way, is_taken
from easydel_like.io.paths import entries
from easydel_like.outputs import checkpoint_folders as folders
from easydel_like.outputs import run_files
from easydel_like.outputs.inputs import Inputs
from easydel_like.outputs.storage import MERGED, PROBE
from easydel_like.reporting.metrics_file import METRICS
from easydel_like.reporting.runs import ANSWERS, COMPLETIONS, RUN_FILE, SAMPLES

LEFTOVER = re.compile(rf"({re.escape(folders.DISCARDED)}|{re.escape(PROBE)})[0-9a-f]+")
ORBAX_LEFTOVER = re.compile(r"checkpoint-\d+\.orbax-checkpoint-tmp(-\d+)?")


class Clearing(NamedTuple):
    """All that a run removes or sets aside as it starts."""

    folder: epath.Path
    checkpoints: list[epath.Path]
    exports: dict[epath.Path, list[str]]  # the names of files, by folder
    files: list[epath.Path]
    set_aside: list[epath.Path]

    def carry_out(self) -> None:
        for folder in (self.folder, self.folder / MERGED):
            record_export(folder)
        for path in self.set_aside:
            folders.set_aside(path)
        for path in self.checkpoints:
            folders.remove_checkpoint(path)
        for folder, names in self.exports.items():
            remove_export(folder, names)
        for path in self.files:
            path.unlink(missing_ok=True)


def refuse_earlier_result(folder: epath.Path, run: str | None = None) -> None:
    """Refuses a folder with a result, but for an export that this `run` was killed amid."""
    origin = Ledger.read(folder).origin
    is_unfinished = origin is not None and origin.run == run and origin.owes_merge
    has_export = holds_export(folder) or holds_export(folder / MERGED)
    if folders.checkpoint_steps(folder) or (has_export and not is_unfinished):
        raise UserError(
            f"output_dir {folder} holds an earlier result. Choose another folder, go on with "
            "auto_resume_from_checkpoints: true if it has a checkpoint, or replace it with "
            "overwrite_output_dir: true."
        )


def plan_clearing(
    config: RunConfig,
    folder: epath.Path,
    assets: Mapping[str, bytes],
    inputs: Inputs,
    resumed_step: int | None,
) -> Clearing:
    """Refuses a run that would touch a user's file or an input, now or at its end.

    Args:
      config: The run's configuration.
      folder: Its output folder, which this function leaves as it is.
      assets: The small files that it will export.
      inputs: What it reads.
      resumed_step: The step that it goes on from, or None if it starts afresh in this folder.
    """
    clearing = Clearing(folder, checkpoints=[], exports={}, files=[], set_aside=[])
    is_fresh = resumed_step is None
    written = [RUN_FILE, METRICS]
    if config.sample_prompts or config.eval_table_size:
        written.append(SAMPLES)
    if config.has_rewards:
        written.append(COMPLETIONS)
    if config.eval_tasks:
        written.append(ANSWERS)
    in_the_way = [name for name in written if run_files.is_in_the_way(folder, name)]
    replaced = [folder / name for name in written if is_taken(folder / name)]
    for name in (SAMPLES, COMPLETIONS, ANSWERS):
        if is_fresh and run_files.is_ours(folder, name):
            clearing.files.append(folder / name)

    unfinished = _leftovers(folder)
    for step, path in folders.numbered(folder).items():
        if path in unfinished:
            continue
        if folders.is_half_set_aside(path):
            clearing.set_aside.append(path)
        elif not folders.is_checkpoint(path):
            in_the_way.append(path.name)
        elif resumed_step is None:
            in_the_way += folders.users_files(path)
            clearing.checkpoints.append(path)
        elif step > resumed_step:
            clearing.set_aside.append(path)

    for prefix, is_exported in (("", True), (f"{MERGED}/", config.merge_lora)):
        export = plan_replacement(folder / prefix, assets if is_exported else {})
        if is_fresh:
            clearing.exports[folder / prefix] = export.removed
        if is_exported:
            in_the_way += [prefix + name for name in export.in_the_way]
        if is_fresh or is_exported:
            replaced += [folder / prefix / name for name in export.removed]
    if config.merge_lora and is_taken(folder / MERGED) and not (folder / MERGED).is_dir():
        in_the_way.append(MERGED)

    if in_the_way:
        raise files_in_the_way(folder, in_the_way)
    changed = {*replaced, *clearing.checkpoints, *clearing.files, *clearing.set_aside}
    inputs.refuse_changing(sorted(changed))
    return clearing


def remove_leftovers(folder: epath.Path, inputs: Inputs) -> None:
    """Removes what is left of writes and removals that a kill or a full disk cut short."""
    for path in _leftovers(folder):
        if inputs.key_within(path):
            continue
        if os.path.islink(path) or not path.is_dir():
            path.unlink()
        else:
            path.rmtree()


def _leftovers(folder: epath.Path) -> list[epath.Path]:
    paths = [*entries(folder), *entries(folder / MERGED)]
    found = [path for path in paths if path.name == STAGING or LEFTOVER.fullmatch(path.name)]
    if run_files.is_ours(folder, RUN_FILE):  # otherwise they are another user of Orbax's
        found += [path for path in entries(folder) if ORBAX_LEFTOVER.fullmatch(path.name)]
        found += filter(folders.is_half_written, folders.numbered(folder).values())
    return found
