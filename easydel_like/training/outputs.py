"""Everything that one run reads from and writes to its output folder while it trains."""

import dataclasses
from functools import cached_property
from typing import Any

import jax
from etils import epath

from easydel_like import __version__
from easydel_like.config import RunConfig
from easydel_like.console import log
from easydel_like.hub.writing import as_json, write_atomically
from easydel_like.reporting.callback import Record
from easydel_like.reporting.metrics_file import MetricsFile, read_metrics
from easydel_like.training import resume, storage
from easydel_like.training.evaluation import Best
from easydel_like.training.exporting import export_bytes
from easydel_like.training.hosts import together
from easydel_like.training.recipe import RECIPE
from easydel_like.training.step import TrainState, TrainStep
from easydel_like.training.timeline import Timeline
from easydel_like.training.tuned import TunedModel

RUN_FORMAT_VERSION = 1


class Outputs:
    def __init__(
        self, config: RunConfig, tuned: TunedModel, step: TrainStep, timeline: Timeline, data_fingerprint: str
    ) -> None:
        """Checks the folder, and changes nothing in it."""
        self.folder = epath.Path(config.output_dir).expanduser()
        self._tuned, self._step, self._data_fingerprint = tuned, step, data_fingerprint
        self._candidates = together(resume.candidates, config, self.folder)
        together(storage.refuse_overwriting, config, self.folder, self._candidates)
        self.is_shared = storage.probe(self.folder)
        self.config = config if self.is_shared else storage.without_shared_storage(config)
        self.best, self.first_step, self._resumed_from = Best(), 0, None
        self._metrics: MetricsFile | None = None
        self._history: list[Record] = []
        saves = sum(
            map(dataclasses.replace(timeline, config=self.config).saves, range(1, min(step.total_steps, 10**5) + 1))
        )
        at_once = min(saves, config.save_total_limit + 1 if config.save_total_limit else saves)
        size = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(step.abstract_state))
        added = max(at_once - len(storage.checkpoint_steps(self.folder)), min(saves, 1))
        together(storage.require_room, self.folder, export_bytes(tuned), size, added)

    def _manifest(self) -> dict[str, Any]:
        tuned, job = self._tuned, self._tuned.job
        return {
            "library_version": __version__,
            "config": self.config.model_dump(mode="json"),
            "total_steps": self._step.total_steps,
            "rows_per_update": job.rows_per_update,
            "data_fingerprint": self._data_fingerprint,
            "architecture": {path: list(parameter.shape) for path, parameter in job.parameters.items()},
            "vocab_size": job.arch.vocab_size,
            "base_config": tuned.base_config.as_given(),
            "base_location": tuned.files and tuned.files.location,
            "base_dtypes": tuned.base_dtypes,
            "base_checksums": tuned.base_checksums,
            "best": dataclasses.asdict(self.best),
        }

    def restore(self) -> TrainState | None:
        """The state to go on from, if there is one. Its weights become the tuned model's."""
        if not self._candidates:
            return None
        self._tuned.trained = None
        path, state, manifest = resume.resume(self._candidates, self._step, self._manifest())
        self._tuned.trained, self._tuned.expected_checksums = state.trained, (manifest["base_checksums"], path)
        self._tuned.require_same_base()
        self.best, self.first_step, self._resumed_from = Best(**manifest["best"]), manifest["step"], path
        log.info("Resuming from %s.", path)
        return state

    def restore_best(self) -> TrainState:
        from easydel_like.training.checkpoints import restore

        assert self.best.step is not None
        folders = [self.folder, *([self._resumed_from.parent] if self._resumed_from else [])]
        paths = [storage.checkpoint_path(folder, self.best.step) for folder in folders]
        state = restore(next((path for path in paths if path.exists()), paths[0]), self._step.abstract_state)
        self._tuned.trained = state.trained
        return state

    def begin(self, header: dict[str, str]) -> list[Record]:
        """Clears what the run replaces, and returns its history, which goes on growing."""
        if self._resumed_from:
            earlier = read_metrics(self._resumed_from.parent)
            self._history += [line for line in earlier if line["step"] <= self.first_step]
        if jax.process_index() == 0:
            storage.remove_leftovers(self.folder)
            goes_on_here = self._resumed_from and self._resumed_from.parent.resolve() == self.folder.resolve()
            for number in storage.checkpoint_steps(self.folder):
                if not goes_on_here or number > self.first_step:
                    (storage.set_aside if goes_on_here else storage.remove_checkpoint)(
                        storage.checkpoint_path(self.folder, number)
                    )
            if not goes_on_here:
                storage.remove_export(self.folder)
            self._metrics = MetricsFile(self.folder, self._history)
            run = {"format_version": RUN_FORMAT_VERSION, "library_version": __version__, "header": header}
            write_atomically(
                self.folder / storage.RUN_FILE, as_json(run | {"config": self.config.model_dump(mode="json")})
            )
        return self._history

    def write(self, record: Record) -> None:
        self._history.append(record)
        if self._metrics:
            self._metrics.append(record)

    @cached_property
    def _writer(self) -> Any:
        from easydel_like.training.checkpoints import CheckpointWriter  # Orbax takes a second to import

        return CheckpointWriter(self.folder, self.config.save_total_limit)

    def save(self, step: int, state: TrainState) -> str | None:
        if not self.is_shared:
            return None
        if self._metrics:
            self._metrics.flush()
        assets = self._tuned.assets
        files = {f"{storage.ASSETS}/{name}": content for name, content in assets.items()}
        files |= {RECIPE: assets[RECIPE]} if RECIPE in assets else {}
        follows_best = self.config.load_best_model_at_end or self.config.early_stopping_patience
        return str(self._writer.save(step, state, self._manifest(), files, self.best.step if follows_best else None))

    def poll(self) -> None:
        if "_writer" in self.__dict__:
            self._writer.poll()

    def wait(self) -> None:
        if "_writer" in self.__dict__:
            self._writer.wait()

    def close(self) -> None:
        if self._metrics:
            self._metrics.flush()
        if "_writer" in self.__dict__ and jax.process_count() == 1:  # after an error, other hosts may never finish
            self._writer.close()

    def newest(self) -> str | None:
        steps = storage.checkpoint_steps(self.folder)
        return str(storage.checkpoint_path(self.folder, steps[-1])) if steps else None
