"""Guards the folder of an export, whether a run, `Trainer.save` or `export` writes it."""

import contextlib
import uuid
from collections.abc import Iterator, Mapping
from functools import partial

from etils import epath

from easydel_core.errors import UserError
from easydel_like.config import RunConfig
from easydel_like.hub.export_files import holds_export, plan_replacement
from easydel_like.io.ledger import Ledger, Origin, files_in_the_way
from easydel_like.outputs import storage
from easydel_like.outputs.inputs import Inputs, refuse_base_folder
from easydel_like.runtime.background import on_first_host
from easydel_like.runtime.hosts import together


@contextlib.contextmanager
def exporting_to(
    folder: epath.Path,
    config: RunConfig,
    assets: Mapping[str, bytes],
    origin: Origin | None,
    *,
    overwrite: bool,
) -> Iterator[None]:
    """Holds a folder for an export, or refuses before anything in it changes. All hosts call it.

    Args:
      folder: Where the export goes.
      config: Names the inputs, which must stay as they are.
      assets: The export's small files.
      origin: The trainer that exports, or None for a conversion of stored files.
      overwrite: Whether the user asked to replace an earlier export of ours.
    """

    def claim() -> None:
        replacement = plan_replacement(folder, assets)
        if replacement.in_the_way:
            raise files_in_the_way(folder, replacement.in_the_way)
        Inputs.of(config).refuse_changing(folder / name for name in replacement.removed)
        if holds_export(folder):
            refuse_replacing(folder, Ledger.read(folder).origin, origin, overwrite=overwrite)
        else:
            record_origin(folder, origin)  # now, so that a kill leaves no export without it

    together(refuse_base_folder, config, folder)
    with storage.held(folder, origin.trainer if origin else uuid.uuid4().hex):
        on_first_host(claim)
        yield
        on_first_host(partial(record_origin, folder, origin))


def record_origin(folder: epath.Path, origin: Origin | None) -> None:
    """Notes in the ledger whose result the folder holds."""
    ledger = Ledger.read(folder)
    if ledger.origin != origin:
        ledger.origin = origin
        ledger.write()


def refuse_replacing(
    folder: epath.Path, old: Origin | None, new: Origin | None, *, overwrite: bool
) -> None:
    """Refuses to replace an export of ours, unless the new one carries it on or the user asked."""
    if new and new.step == 0 and not (old and old.step == 0):
        raise UserError(
            f"{folder} holds a model already, and this Trainer has not trained. "
            "Call train() first, or save to another folder."
        )
    if old and new:
        is_as_far = old.run == new.run and new.step >= max(old.step, 1)
        if is_as_far or old.trainer == new.trainer:
            return
    if not overwrite:
        remedy = "set overwrite_output_dir: true" if new else "add --overwrite-output-dir true"
        raise UserError(f"{folder} holds a model already. Choose another folder, or {remedy}.")
