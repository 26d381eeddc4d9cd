"""Exporting a learner's weights, on request and at the end of a run."""

import dataclasses
import uuid
from collections.abc import Mapping
from functools import partial
from typing import NoReturn

from etils import epath

from easydel_core.errors import UserError
from easydel_like.assembly.assembly import Assembly
from easydel_like.assembly.weights import TrainedOn, Weights
from easydel_like.config import RunConfig
from easydel_like.console import log
from easydel_like.hub.export_files import holds_export
from easydel_like.io.ledger import Origin
from easydel_like.outputs import exporting, storage
from easydel_like.outputs.destination import exporting_to, record_origin
from easydel_like.runtime import hosts
from easydel_like.runtime.background import on_first_host


@dataclasses.dataclass(frozen=True)
class Exporter:
    """A run's model as it is at one step, ready to be written."""

    config: RunConfig  # it names the inputs, which an export must not replace
    assembly: Assembly
    weights: Weights | None  # None if they have not been loaded
    origin: Origin
    objective: str
    metrics: Mapping[str, float | str | None]  # for the model card

    def write(self, folder: epath.Path, *, merge: bool = False, owes_merge: bool = False) -> None:
        """Writes the adapter, or the whole model if there is none or with `merge`."""
        assembly = self.assembly
        origin = self.origin._replace(owes_merge=owes_merge)
        overwrite = self.config.overwrite_output_dir
        with exporting_to(folder, self.config, assembly.files, origin, overwrite=overwrite):
            exporting.export(
                assembly,
                self.weights or exporting.load_for_export(assembly, None),
                folder,
                merge=merge,
                step=origin.step or None,
                objective=self.objective,
                results=self.metrics,
                trained_on=self._trained_on,
            )

    @property
    def _trained_on(self) -> TrainedOn | None:
        """The base as it was loaded, whose files may have changed since."""
        if self.weights is None or self.assembly.source.given_params is not None:
            return None
        return TrainedOn(self.weights.base_checksums, "this model", remedy="Put the original back.")

    def write_result(self, folder: epath.Path) -> None:
        """Writes all that a finished run leaves, in a new subfolder if `folder` refuses it."""
        try:
            self._write_with_merged(folder)
        except UserError as refusal:  # something came into the folder while the run trained
            self._write_elsewhere(folder, refusal)

    def _write_with_merged(self, folder: epath.Path) -> None:
        merged = folder / storage.MERGED
        self.write(folder, owes_merge=self.config.merge_lora)
        if self.config.merge_lora:
            self.write(merged, merge=True)
            on_first_host(partial(record_origin, folder, self.origin))
        elif holds_export(merged):
            log.warning("%s is not of these weights. Set merge_lora: true to renew it.", merged)
        exporting.announce_saved(self.assembly, folder)
        if self.assembly.exports_adapter() and (obstacle := self.assembly.obstacle_to_serving):
            command = f"what `easydel-like export {folder} OUT --merge` writes"
            served = merged if self.config.merge_lora else command
            log.info("Serve %s, since vLLM would leave out the adapter's %s.", served, obstacle)

    def _write_elsewhere(self, folder: epath.Path, refusal: UserError) -> NoReturn:
        """Exports to a new subfolder. It raises an `OSError`, after which the weights are kept."""
        name = hosts.from_all_hosts(f"export-{self.origin.step}-{uuid.uuid4().hex[:6]}")[0]
        try:
            self._write_with_merged(folder / name)
        except UserError as error:
            raise OSError(f"The export failed. {error}") from None
        raise OSError(f"{refusal} The result is in {folder / name} instead.") from None
