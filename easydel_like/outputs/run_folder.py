"""A run's output folder. It takes and returns values, and holds no state of the training."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from etils import epath

from easydel_like import __version__
from easydel_like.config import RunConfig
from easydel_like.console import log
from easydel_like.hub.export_files import plan_replacement, remove_export
from easydel_like.io.durable import as_json, json_object
from easydel_like.io.ledger import Ledger, Origin, is_taken
from easydel_like.io.paths import as_path, is_same_folder
from easydel_like.outputs import clearing, resume, run_files, storage
from easydel_like.outputs.checkpoint_folders import checkpoint_path, checkpoint_steps, is_checkpoint
from easydel_like.outputs.checkpoints import (
    CheckpointWriter,
    DamagedCheckpoint,
    named_arrays,
    read_manifest,
    restore,
)
from easydel_like.outputs.destination import record_origin
from easydel_like.outputs.inputs import Inputs
from easydel_like.outputs.manifest import Manifest
from easydel_like.outputs.part_store import part_bytes, total_bytes
from easydel_like.reporting.callback import Record
from easydel_like.reporting.metrics_file import MetricsFile, stream_metrics
from easydel_like.reporting.runs import ANSWERS, COMPLETIONS, RUN_FILE, SAMPLES
from easydel_like.runtime.hosts import from_all_hosts, gather_bytes, together
from easydel_like.step.state import TrainState

RUN_FORMAT_VERSION = 1
MOST_SHOWN_ROUNDS = 16


class RoomNeeded(NamedTuple):
    export_bytes: int
    state: TrainState  # its shapes
    checkpoints: int  # the most that are there at one time


class ResumePoint(NamedTuple):
    checkpoint: epath.Path
    step: int
    owes_evaluation: bool


class RunFolder:
    """An output folder that the caller holds. Every host calls each method together.

    Attributes:
      path: The folder.
      config: The run's configuration.
      keeps_checkpoints: Whether all hosts can write a checkpoint there.
      candidates: The checkpoints that the run may go on from, newest first.
    """

    def __init__(self, config: RunConfig, origin: Origin, inputs: Inputs) -> None:
        """Probes the folder, and changes no result in it."""
        self.path = as_path(config.output_dir)
        self._origin = origin
        self._inputs = inputs
        self.config = config
        disks = storage.probe(self.path)
        self._in_parts = disks is storage.Disks.SEPARATE
        # Any host may be the first after a restart, so each keeps the run's files on its own disk.
        self._is_keeper = jax.process_index() == 0 or self._in_parts
        self.keeps_checkpoints = disks is not storage.Disks.MIXED and storage.renames_folders(
            self.path, self._is_keeper
        )
        if not self.keeps_checkpoints:
            storage.refuse_checkpoints(config, disks)
        self.candidates = resume.candidates(config)
        self._goes_on_here = any(is_same_folder(each.parent, self.path) for each in self.candidates)
        self._metrics: MetricsFile | None = None
        self._writer: CheckpointWriter | None = None
        self._shown_rounds: list[dict[str, Any]] | None = None

    def check(self, files: Mapping[str, bytes], last_step: int, room: RoomNeeded) -> None:
        """Refuses a run that would replace a user's file or an earlier result, or fill the disk."""

        def on_keeper() -> None:
            if self._goes_on_here:
                for _ in stream_metrics(self.path):  # a damaged line has a remedy of its own
                    pass
            self._plan_clearing(files, resumed_step=last_step)
            if not self._goes_on_here and not self.config.overwrite_output_dir:
                clearing.refuse_earlier_result(self.path, self._origin.run)
            clearing.remove_leftovers(self.path, self._inputs)
            present = len(checkpoint_steps(self.path))
            added = max(room.checkpoints - present, min(room.checkpoints, 1))
            arrays = named_arrays(room.state)
            size = part_bytes(arrays) if self._in_parts else total_bytes(arrays)
            exported = room.export_bytes if jax.process_index() == 0 else 0
            storage.require_room(self.path, exported, size, added)

        together(lambda: on_keeper() if self._is_keeper else None)

    def _plan_clearing(self, files: Mapping[str, bytes], resumed_step: int) -> clearing.Clearing:
        step = resumed_step if self._goes_on_here else None
        return clearing.plan_clearing(self.config, self.path, files, self._inputs, step)

    def metrics_until(self, resumed: ResumePoint | None) -> Iterator[Record]:
        """Returns the lines of metrics that were written before a checkpoint."""
        if resumed is None:
            return iter(())
        if not self._in_parts:
            return _metrics_until(resumed)
        own = together(lambda: list(_metrics_until(resumed)))
        counts = from_all_hosts(len(own))
        if min(counts) == max(counts):
            return iter(own)
        fullest = counts.index(max(counts))  # some host's disk has been replaced
        sent = json.dumps(own).encode() if jax.process_index() == fullest else b""
        return iter(json.loads(gather_bytes(np.frombuffer(sent, np.uint8)).tobytes()))

    def find_checkpoint(self, step: int, resumed: ResumePoint | None) -> epath.Path | None:
        """Finds this run's checkpoint of a step, here or beside the one that it resumed from."""
        paths = [checkpoint_path(self.path, step)]
        if resumed and step <= resumed.step:
            if not self._goes_on_here:  # what is here is an earlier run's
                paths.clear()
            beside = checkpoint_path(resumed.checkpoint.parent, step)
            paths.append(resumed.checkpoint if step == resumed.step else beside)
        enough = any if self._in_parts else all
        return next((path for path in paths if enough(from_all_hosts(is_checkpoint(path)))), None)

    def restore_best(
        self, step: int, resumed: ResumePoint | None, abstract: TrainState
    ) -> TrainState | None:
        """Returns the state at the best evaluation, or None, with a warning, if that is lost."""
        problem = f"The best checkpoint, of step {step}, is not there."
        if path := self.find_checkpoint(step, resumed):
            try:
                return restore(path, read_manifest(path), abstract)
            except DamagedCheckpoint as error:
                problem = error.problem
        log.warning("%s The last weights are exported instead of the best.", problem)
        return None

    def begin(
        self,
        header: Mapping[str, str],
        files: Mapping[str, bytes],
        resumed: ResumePoint | None,
    ) -> None:
        """Clears what the run replaces, and starts its files. It is the first change."""
        first_step = resumed.step if resumed else 0
        earlier_metrics = self.metrics_until(resumed)
        if self.config.auto_resume_from_checkpoints and not resumed:
            self._warn_of_lost_attempt()

        def on_keeper() -> None:
            self._plan_clearing(files, first_step).carry_out()
            origin = self._origin._replace(step=first_step, owes_merge=self.config.merge_lora)
            record_origin(self.path, origin)
            merged = self.path / storage.MERGED
            if self._goes_on_here and self.config.merge_lora and merged.exists():
                record_origin(merged, origin)
            run = {
                "format_version": RUN_FORMAT_VERSION,
                "library_version": __version__,
                "header": header,
                "config": self.config.model_dump(mode="json"),
            }
            run_files.write(self.path, RUN_FILE, as_json(run))
            self._metrics = MetricsFile(self.path, earlier_metrics)

        together(lambda: on_keeper() if self._is_keeper else None)

    def _warn_of_lost_attempt(self) -> None:
        def last_step() -> int:
            lines = stream_metrics(self.path) if self._is_keeper else ()
            return max((line["step"] for line in lines), default=0)

        if step := max(from_all_hosts(together(last_step))):
            log.warning(
                "An earlier run in %s reached step %d, but no host has a checkpoint of it. This "
                "one starts from the beginning.",
                self.path,
                step,
            )

    def append_metrics(self, record: Record) -> None:
        if self._metrics:
            self._metrics.append(record)

    def write_samples(
        self,
        moment: Literal["before", "after"],
        answers: Mapping[str, str],
        thumbnails: Mapping[str, list[str]],
    ) -> None:
        """Stores each prompt's answer. Those after training go beside those before."""
        if not self._is_keeper:
            return
        earlier = json_object(self.path / SAMPLES).get("samples", []) if moment == "after" else []
        known = {sample["prompt"]: sample for sample in earlier}
        samples = [
            known.get(prompt, {"prompt": prompt}) | {moment: answer}
            for prompt, answer in answers.items()
        ]
        for sample in samples:
            if thumbnails[sample["prompt"]]:
                sample["thumbnails"] = thumbnails[sample["prompt"]]
        run_files.write(self.path, SAMPLES, as_json({"samples": samples}))

    def write_answers(self, lines: bytes) -> None:
        """Stores the tasks' answers, in place of the last evaluation's."""
        together(lambda: run_files.write(self.path, ANSWERS, lines) if self._is_keeper else None)

    def write_completions(self, step: int, shown: Mapping[str, Any]) -> None:
        """Stores a few completions of the round that starts at a step, at ever wider intervals."""
        if not self._is_keeper:
            return
        if self._shown_rounds is None:
            stored = json_object(self.path / COMPLETIONS).get("rounds", [])
            self._shown_rounds = [each for each in stored if each["step"] < step]
        rounds = self._shown_rounds
        if len(rounds) > 1 and step - rounds[-1]["step"] < rounds[1]["step"] - rounds[0]["step"]:
            return
        rounds.append({"step": step, **shown})
        if len(rounds) > MOST_SHOWN_ROUNDS:
            del rounds[1::2]
        run_files.write(self.path, COMPLETIONS, as_json({"rounds": rounds}))

    def save_checkpoint(
        self,
        step: int,
        state: TrainState,
        facts: Manifest,
        files: Mapping[str, bytes],
        spared_step: int | None,
    ) -> epath.Path:
        """Starts a checkpoint, which is written in the background. Pruning spares `spared_step`."""
        if self._metrics:
            self._metrics.flush()
        together(self._require_free, checkpoint_path(self.path, step))
        if self._writer is None:
            self._writer = CheckpointWriter(
                self.path, self.config.save_total_limit, self._inputs, in_parts=self._in_parts
            )
        return self._writer.save(step, state, facts, files, spared_step)

    def _require_free(self, checkpoint: epath.Path) -> None:
        """Stops before a save that would replace another's files, as it may where no lock holds."""
        if not self._is_keeper:
            return
        try:
            origin = Ledger.read(self.path).origin
            has_other_files = is_taken(checkpoint)
        except Exception as error:  # a bucket's client raises its own kinds, and the save may work
            log.warning("%s could not be looked at before saving: %s", self.path, repr(error))
            return
        if origin and origin.trainer != self._origin.trainer:
            raise OSError(f"Another run has started in {self.path}, so this one stops.")
        if has_other_files:
            raise OSError(f"{checkpoint} is not this run's. Move it, and resume.")

    def poll(self) -> None:
        """Raises the failure of a background save, and prunes once the save is whole."""
        if self._writer:
            self._writer.poll()

    def wait(self) -> None:
        """Waits until a background save is whole."""
        if self._writer:
            self._writer.wait()

    def remove_outdated_exports(self) -> None:
        """Removes what this host exported in an earlier attempt, when it was the first."""
        if self._in_parts and jax.process_index() > 0:
            for folder in (self.path, self.path / storage.MERGED):
                remove_export(folder, plan_replacement(folder, {}).removed)

    def close(self) -> None:
        if self._metrics:
            self._metrics.close()
        # After an error, other hosts may never finish their part of a save.
        if self._writer and jax.process_count() == 1:
            self._writer.close()


def _metrics_until(resumed: ResumePoint) -> Iterator[Record]:
    for line in stream_metrics(resumed.checkpoint.parent):
        is_owed = "loss" not in line and resumed.owes_evaluation
        if line["step"] < resumed.step or (line["step"] == resumed.step and not is_owed):
            yield line
