"""Everything that one run reads from and writes to its output folder while it trains."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
from etils import epath

from easydel_like import __version__
from easydel_like.console import log
from easydel_like.hub.durable import as_json
from easydel_like.hub.files import as_path, is_same_folder
from easydel_like.hub.ledger import Ledger, Origin, is_taken
from easydel_like.reporting.callback import Record
from easydel_like.reporting.compact_record import CompactRecord
from easydel_like.reporting.metrics_file import MetricsFile, stream_metrics
from easydel_like.reporting.runs import RUN_FILE
from easydel_like.training import clearing, resume, run_files, storage
from easydel_like.training.checkpoint_folders import is_checkpoint
from easydel_like.training.destination import record_origin
from easydel_like.training.evaluation import Best
from easydel_like.training.exporting import export_bytes
from easydel_like.training.hosts import from_all_hosts, require_agreement, together
from easydel_like.training.inputs import Inputs
from easydel_like.training.step import TrainState, TrainStep
from easydel_like.training.timeline import Timeline
from easydel_like.training.tuned import TunedModel

if TYPE_CHECKING:  # Orbax takes a second to import
    from easydel_like.training.checkpoints import CheckpointWriter

RUN_FORMAT_VERSION = 1


class Outputs:
    def __init__(
        self,
        timeline: Timeline,
        tuned: TunedModel,
        step: TrainStep,
        origin: Origin,
        inputs: Inputs,
        fingerprints: dict[str, str | None],
    ) -> None:
        """Checks the folder, which the caller holds, and changes no result in it.

        `fingerprints` are the manifest's entries for the training and the evaluation data.
        """
        self._tuned = tuned
        self.step = step
        self._origin = origin
        self._fingerprints = fingerprints
        config = timeline.config
        self.folder = as_path(config.output_dir)
        self._inputs = inputs
        self.is_shared = storage.probe(self.folder)
        self.config = config if self.is_shared else storage.without_shared_storage(config)
        if self.is_shared and not storage.renames_folders(self.folder):
            storage.refuse_checkpoints_without_renames(config)
            self.is_shared = False  # so that a signal ends in an export
        self.timeline = dataclasses.replace(timeline, config=self.config)
        self._candidates = together(resume.candidates, config, self.folder)
        require_agreement({"the checkpoint to resume from": " or ".join(path.name for path in self._candidates)})
        self._goes_on_here = any(is_same_folder(path.parent, self.folder) for path in self._candidates)
        together(self._check_folder)
        self.best, self.first_step, self.owes_evaluation = Best(), 0, False
        self.history: list[Record] = []
        self.newest: epath.Path | None = None  # checkpoint
        self._resumed_from: epath.Path | None = None
        self._metrics: MetricsFile | None = None
        self._writer: CheckpointWriter | None = None

    def _check_folder(self) -> None:
        if jax.process_index() > 0:
            return
        config, steps = self.config, range(1, min(self.timeline.total_steps, 10**5) + 1)
        if self._goes_on_here:
            for _ in stream_metrics(self.folder):  # a damaged line has a better remedy than a move
                pass
        self._plan_clearing(resumed_step=self.timeline.total_steps)
        if not self._goes_on_here and not config.overwrite_output_dir:
            clearing.refuse_earlier_result(self.folder, self._origin.run)
        clearing.remove_leftovers(self.folder, self._inputs)
        saves = sum(map(self.timeline.saves, steps))
        most = len(steps) if config.save_interval or config.load_best_model_at_end else saves
        at_once = min(most, config.save_total_limit + 1 + self._follows_best) if config.save_total_limit else saves
        added = max(at_once - len(storage.checkpoint_steps(self.folder)), min(saves, 1))
        size = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(self.step.abstract_state))
        storage.require_room(self.folder, export_bytes(self._tuned), size, added)

    def _plan_clearing(self, resumed_step: int) -> clearing.Clearing:
        step = resumed_step if self._goes_on_here else None
        assets = self._tuned.assets
        return clearing.plan_clearing(self.config, self.folder, assets, self._inputs, step)

    @property
    def _follows_best(self) -> bool:
        return bool(self.config.load_best_model_at_end or self.config.early_stopping_patience)

    def _manifest(self) -> dict[str, Any]:
        tuned, job = self._tuned, self._tuned.job
        return {
            "library_version": __version__,
            "config": self.config.model_dump(mode="json"),
            "total_steps": self.step.total_steps,
            "rows_per_update": job.rows_per_update,
            **self._fingerprints,
            "vocab_size": job.arch.vocab_size,
            "base_config": tuned.base_config.as_given(),
            "base_location": tuned.files and tuned.files.location,
            "base_dtypes": tuned.base_dtypes,
            "base_checksums": tuned.base_checksums,
            "best": dataclasses.asdict(self.best),
            "owes_evaluation": self.owes_evaluation,
        }

    def restore(self) -> TrainState | None:
        """The state to go on from, if there is one. Its weights become the tuned model's."""
        tuned = self._tuned
        tuned.expected_checksums = None
        if not self._candidates:
            return None
        tuned.trained = None
        self.newest, state, manifest = resume.resume(self._candidates, self.step.abstract_state, self._manifest())
        tuned.trained, tuned.expected_checksums = state.trained, (manifest["base_checksums"], self.newest)
        tuned.require_same_base()  # if it is loaded already; otherwise loading does
        self.first_step = manifest["step"]
        self.best = resume.comparable_best(manifest, self._manifest())
        self._resumed_from = self.newest
        if self.config.load_best_model_at_end and self.best.step and not self._best_checkpoint():
            log.warning(
                "The best checkpoint so far, of step %d, is not there. load_best_model_at_end "
                "chooses among the evaluations from here on.",
                self.best.step,
            )
            self.best = Best()
        self.owes_evaluation = manifest["owes_evaluation"]
        saved = filter(self._is_saved, stream_metrics(self.newest.parent))
        together(self.history.extend, map(CompactRecord, saved))
        log.info("Resuming from %s.", self.newest)
        return state

    def _is_saved(self, line: Record) -> bool:
        """Whether a line of metrics is from before the checkpoint."""
        is_last = line["step"] == self.first_step
        return line["step"] < self.first_step or (is_last and ("loss" in line or not self.owes_evaluation))

    def _best_checkpoint(self) -> epath.Path | None:
        """Finds it here, or beside the checkpoint resumed from. Every host calls this together."""
        assert self.best.step is not None
        paths = [storage.checkpoint_path(self.folder, self.best.step)]
        if self._resumed_from and self.best.step <= self.first_step:
            if not self._goes_on_here:  # what is here is an earlier run's
                paths.clear()
            beside = storage.checkpoint_path(self._resumed_from.parent, self.best.step)
            paths.append(self._resumed_from if self.best.step == self.first_step else beside)
        path = next(filter(is_checkpoint, paths), None)
        return path if all(from_all_hosts(path is not None)) else None

    def restore_best(self) -> TrainState | None:
        """Returns the state at the best evaluation, or None, with a warning, if that is lost."""
        from easydel_like.training.checkpoints import DamagedCheckpoint, read_manifest, restore

        problem = f"The best checkpoint, of step {self.best.step}, is not there."
        if path := self._best_checkpoint():
            try:
                return restore(path, read_manifest(path), self.step.abstract_state)
            except DamagedCheckpoint as error:
                problem = error.problem
        log.warning("%s The last weights are exported instead of the best.", problem)
        return None

    def begin(self, header: dict[str, str]) -> None:
        """Clears what the run replaces. Every host has finished reading by the time that it does."""
        if jax.process_index() > 0:
            return
        self._plan_clearing(self.first_step).carry_out()
        origin = self._origin._replace(step=self.first_step, owes_merge=self.config.merge_lora)
        record_origin(self.folder, origin)
        merged = self.folder / storage.MERGED
        if self._goes_on_here and self.config.merge_lora and merged.exists():
            record_origin(merged, origin)
        run = {
            "format_version": RUN_FORMAT_VERSION,
            "library_version": __version__,
            "header": header,
            "config": self.config.model_dump(mode="json"),
        }
        run_files.write(self.folder, RUN_FILE, as_json(run))
        self._metrics = MetricsFile(self.folder, self.history)

    def write(self, record: Record) -> None:
        self.history.append(CompactRecord(record))
        if self._metrics:
            self._metrics.append(record)

    def save(self, step: int, state: TrainState) -> None:
        """Needs shared storage."""
        from easydel_like.training.checkpoints import CheckpointWriter

        if self._metrics:
            self._metrics.flush()
        together(self._require_free, storage.checkpoint_path(self.folder, step))
        limit = self.config.save_total_limit
        self._writer = self._writer or CheckpointWriter(self.folder, limit, self._inputs)
        keep = self.best.step if self._follows_best else None
        self.newest = self._writer.save(step, state, self._manifest(), self._tuned.assets, keep)

    def _require_free(self, checkpoint: epath.Path) -> None:
        """Stops before a save that would replace another's files, as it may where no lock holds."""
        if jax.process_index() > 0:
            return
        origin = Ledger.read(self.folder).origin
        if origin and origin.trainer != self._origin.trainer:
            raise OSError(f"Another run has started in {self.folder}, so this one stops.")
        if is_taken(checkpoint):
            raise OSError(f"{checkpoint} is not this run's. Move it, and resume.")

    def poll(self) -> None:
        if self._writer:
            self._writer.poll()

    def wait(self) -> None:
        if self._writer:
            self._writer.wait()

    def close(self) -> None:
        if self._metrics:
            self._metrics.close()
        if self._writer and jax.process_count() == 1:  # after an error, other hosts may never finish
            self._writer.close()
