"""Everything that one run reads from and writes to its output folder while it trains."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
from etils import epath

from easydel_like import __version__
from easydel_like.console import log
from easydel_like.hub.files import as_path, is_same_folder
from easydel_like.hub.writing import as_json, write_atomically
from easydel_like.reporting.callback import Record
from easydel_like.reporting.metrics_file import MetricsFile, read_metrics
from easydel_like.reporting.runs import RUN_FILE
from easydel_like.training import resume, storage
from easydel_like.training.evaluation import Best
from easydel_like.training.exporting import export_bytes
from easydel_like.training.hosts import require_agreement, together
from easydel_like.training.step import TrainState, TrainStep
from easydel_like.training.timeline import Timeline
from easydel_like.training.tuned import TunedModel

if TYPE_CHECKING:  # Orbax takes a second to import
    from easydel_like.training.checkpoints import CheckpointWriter

RUN_FORMAT_VERSION = 1


class Outputs:
    def __init__(self, timeline: Timeline, tuned: TunedModel, step: TrainStep, data_fingerprint: str) -> None:
        """Checks the folder, and changes no result in it."""
        self._tuned, self.step, self._data_fingerprint = tuned, step, data_fingerprint
        config, self.folder = timeline.config, as_path(timeline.config.output_dir)
        for folder in (self.folder, self.folder / storage.MERGED):
            together(storage.refuse_base_folder, config, folder)
        self.is_shared = storage.probe(self.folder)
        self.config = config if self.is_shared else storage.without_shared_storage(config)
        self.timeline = dataclasses.replace(timeline, config=self.config)
        self._candidates = together(resume.candidates, config, self.folder)
        require_agreement({"the checkpoint to resume from": " or ".join(path.name for path in self._candidates)})
        self._goes_on_here = any(is_same_folder(path.parent, self.folder) for path in self._candidates)
        together(self._check_folder)
        self.best, self.first_step, self.owes_evaluation = Best(), 0, False
        self.history: list[Record] = []
        self.newest: epath.Path | None = None  # checkpoint
        self._metrics: MetricsFile | None = None
        self._writer: CheckpointWriter | None = None

    def _check_folder(self) -> None:
        if jax.process_index() > 0:
            return
        config, steps = self.config, range(1, min(self.timeline.total_steps, 10**5) + 1)
        if not self._goes_on_here and not config.overwrite_output_dir:
            storage.refuse_overwriting(self.folder)
        storage.remove_leftovers(self.folder)
        saves = sum(map(self.timeline.saves, steps))
        most = len(steps) if config.save_interval or config.load_best_model_at_end else saves
        at_once = min(most, config.save_total_limit + 1 + self._follows_best) if config.save_total_limit else saves
        added = max(at_once - len(storage.checkpoint_steps(self.folder)), min(saves, 1))
        size = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(self.step.abstract_state))
        storage.require_room(self.folder, export_bytes(self._tuned), size, added)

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
            "data_fingerprint": self._data_fingerprint,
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
        self.best, self.first_step = Best(**manifest["best"]), manifest["step"]
        self.owes_evaluation = manifest["owes_evaluation"]
        self.history += filter(self._is_saved, together(read_metrics, self.newest.parent))
        log.info("Resuming from %s.", self.newest)
        return state

    def _is_saved(self, line: Record) -> bool:
        """Whether a line of metrics is from before the checkpoint."""
        is_last = line["step"] == self.first_step
        return line["step"] < self.first_step or (is_last and ("loss" in line or not self.owes_evaluation))

    def restore_best(self) -> TrainState:
        from easydel_like.training.checkpoints import read_manifest, restore

        assert self.best.step is not None
        folders = [self.folder, *(path.parent for path in self._candidates[:1])]
        paths = [storage.checkpoint_path(folder, self.best.step) for folder in folders]
        path = next((path for path in paths if path.exists()), paths[0])
        return restore(path, read_manifest(path), self.step.abstract_state)

    def begin(self, header: dict[str, str]) -> None:
        """Clears what the run replaces. Every host has finished reading by the time that it does."""
        if jax.process_index() > 0:
            return
        if self._goes_on_here:
            for step in storage.checkpoint_steps(self.folder):
                if step > self.first_step:
                    storage.set_aside(storage.checkpoint_path(self.folder, step))
        else:
            storage.remove_results(self.folder)
        self._metrics = MetricsFile(self.folder, self.history)
        run = {"format_version": RUN_FORMAT_VERSION, "library_version": __version__, "header": header}
        write_atomically(self.folder / RUN_FILE, as_json(run | {"config": self.config.model_dump(mode="json")}))

    def write(self, record: Record) -> None:
        self.history.append(record)
        if self._metrics:
            self._metrics.append(record)

    def save(self, step: int, state: TrainState) -> None:
        """Needs shared storage."""
        from easydel_like.training.checkpoints import CheckpointWriter

        if self._metrics:
            self._metrics.flush()
        self._writer = self._writer or CheckpointWriter(self.folder, self.config.save_total_limit)
        keep = self.best.step if self._follows_best else None
        self.newest = self._writer.save(step, state, self._manifest(), self._tuned.assets, keep)

    def poll(self) -> None:
        if self._writer:
            self._writer.poll()

    def wait(self) -> None:
        if self._writer:
            self._writer.wait()

    def close(self) -> None:
        if self._metrics:
            self._metrics.flush()
        if self._writer and jax.process_count() == 1:  # after an error, other hosts may never finish
            self._writer.close()
