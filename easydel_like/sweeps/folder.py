"""A sweep's output folder: what an earlier attempt left there, and the record of this one."""

import json
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from etils import epath

from easydel_core.errors import UserError
from easydel_like.config import RunConfig
from easydel_like.hub.export_files import holds_export
from easydel_like.io.durable import as_json
from easydel_like.io.ledger import files_in_the_way
from easydel_like.io.paths import as_path
from easydel_like.outputs import clearing, run_files, storage
from easydel_like.outputs.checkpoint_folders import checkpoint_steps
from easydel_like.reporting.sweep_file import SWEEP_FILE, SweepRecord, Trial
from easydel_like.runtime.filesystems import stop_caching_listings
from easydel_like.runtime.hosts import from_all_hosts, gather_bytes, together
from easydel_like.sweeps.grid import Point, described

START_AGAIN = "Restore that, or choose another output_dir."


class SweepFolder:
    """Every host calls each method together.

    Attributes:
      earlier: The record of the sweep that this one goes on with, if it does.
    """

    def __init__(self, config: RunConfig) -> None:
        """Reads the folder, and refuses one that cannot take the sweep. It changes nothing."""
        self.path = as_path(config.output_dir)
        self._config = config
        self._is_keeper: bool | None = None
        stored = self._newest_record()
        self.earlier = stored if config.auto_resume_from_checkpoints else None
        if stored and not self.earlier and not config.overwrite_output_dir:
            raise UserError(
                f"output_dir {self.path} holds an earlier sweep. Choose another folder, go on with "
                "auto_resume_from_checkpoints: true, or replace it with overwrite_output_dir: true."
            )
        self._revision = stored.revision if stored else 0

    def _newest_record(self) -> SweepRecord | None:
        """On disks of their own, one host's copy may be older or lost."""
        content = together(self._own_record)
        own = SweepRecord.parse(content, self.path / SWEEP_FILE) if content else None
        revisions = from_all_hosts(own.revision if own else 0)
        if min(revisions) == max(revisions):
            return own
        sent = content if jax.process_index() == revisions.index(max(revisions)) else b""
        return SweepRecord.parse(gather_bytes(np.frombuffer(sent, np.uint8)).tobytes(), SWEEP_FILE)

    def _own_record(self) -> bytes:
        stop_caching_listings(self.path)
        if holds_export(self.path) or checkpoint_steps(self.path):
            raise UserError(f"output_dir {self.path} holds a single run. Give the sweep another.")
        if run_files.is_in_the_way(self.path, SWEEP_FILE):
            raise files_in_the_way(self.path, [SWEEP_FILE])
        file = self.path / SWEEP_FILE
        return file.read_bytes() if file.exists() else b""

    def trials_for(self, points: Sequence[Point]) -> list[Trial]:
        """Returns each point's trial. One that the earlier sweep had keeps its folder."""
        known = {_canonical(x.settings): x for x in self.earlier.trials} if self.earlier else {}
        count = len(known)
        trials = []
        for point in points:
            if (trial := known.pop(_canonical(point.settings), None)) is None:
                count += 1
                trial = Trial(f"trial-{count}", json.loads(as_json(point.settings)))
                together(self._require_free, self.path / trial.folder)
            trials.append(trial)
        for lost in known.values():
            raise UserError(
                f"The sweep in {self.path} has a trial with {described(lost.settings)}, and this "
                f"grid has none. {START_AGAIN}"
            )
        return trials

    def _require_free(self, folder: epath.Path) -> None:
        goes_on = self._config.auto_resume_from_checkpoints and checkpoint_steps(folder)
        if not goes_on and not self._config.overwrite_output_dir:
            clearing.refuse_earlier_result(folder)

    def write(self, record: SweepRecord) -> None:
        """Stores the record. The caller holds the folder."""
        if self._is_keeper is None:
            is_apart = storage.probe(self.path) is storage.Disks.SEPARATE
            self._is_keeper = jax.process_index() == 0 or is_apart
        record.revision = self._revision = self._revision + 1
        content = as_json(record.to_dict())
        together(
            lambda: run_files.write(self.path, SWEEP_FILE, content) if self._is_keeper else None
        )


def _canonical(settings: dict[str, Any]) -> bytes:
    return as_json(settings, sort_keys=True)
