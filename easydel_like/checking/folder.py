"""Tests a save and a restore in the output folder, and leaves the folder as it was."""

import contextlib
import itertools
import os
import uuid
from collections.abc import Callable, Iterator

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from easydel_like.checking.collectives import holds
from easydel_like.checking.outcome import Outcome, timed
from easydel_like.io.paths import is_remote
from easydel_like.runtime.hosts import from_all_hosts, together

VALUES_PER_DEVICE = 2**16
LONGEST_SAVE_SECONDS = 120
MARKER = "written-by-host-0"


def check_folder(output_dir: epath.Path, mesh: Mesh) -> Outcome:
    """Every host must call this together."""
    name = f"save and restore in {output_dir}"
    try:
        with _scratch_folder(output_dir) as scratch:
            if not _is_shared(scratch):
                detail = "the hosts do not share it, so each keeps its own part of a checkpoint"
                return Outcome(name, "skipped", detail)
            is_intact, seconds = _save_and_restore(scratch / "checkpoint", mesh)
    except Exception as error:  # Orbax, TensorStore and a bucket's client raise kinds of their own
        return Outcome.of_exception(name, error)
    if not is_intact:
        return Outcome(name, "failed", "the restored values are not the saved ones", seconds)
    return Outcome(name, "ok", seconds=seconds)


@contextlib.contextmanager
def _scratch_folder(output_dir: epath.Path) -> Iterator[epath.Path]:
    """A new folder in `output_dir`. It is removed afterwards, with any parents made for it."""
    scratch = output_dir / from_all_hosts(f".check-{uuid.uuid4().hex}")[0]
    absent: list[epath.Path] = []
    if not is_remote(scratch):
        absent += itertools.takewhile(lambda path: not os.path.lexists(path), scratch.parents)

    def create() -> None:
        scratch.mkdir(parents=True)
        (scratch / MARKER).write_text("`easydel-like check` made this folder. It can be removed.\n")

    def remove() -> None:
        if scratch.exists():
            scratch.rmtree()
        for parent in absent:
            with contextlib.suppress(OSError):  # it was never made, or is in use by now
                os.rmdir(parent)

    try:
        together(_on_first_host, create)
        yield scratch
    finally:
        together(_on_first_host, remove)


def _on_first_host(action: Callable[[], None]) -> None:
    try:
        if jax.process_index() == 0:
            action()
    except Exception as error:  # as an OSError, it reaches the other hosts
        raise OSError(str(error)) from error


def _is_shared(scratch: epath.Path) -> bool:
    if len(set(from_all_hosts(os.fspath(scratch)))) == 1 and is_remote(scratch):
        return True
    return all(from_all_hosts((scratch / MARKER).exists()))


def _save_and_restore(path: epath.Path, mesh: Mesh) -> tuple[bool, dict[str, float]]:
    """Whether an array with a shard on every device comes back, and how long each way took."""
    values = np.random.default_rng(0).random((mesh.size, VALUES_PER_DEVICE), np.float32)
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    array = jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])
    abstract = {"values": jax.ShapeDtypeStruct(values.shape, values.dtype, sharding=sharding)}
    options = ocp.options.AsyncOptions(
        timeout_secs=LONGEST_SAVE_SECONDS,
        create_directories_asynchronously=False,
    )
    with ocp.StandardCheckpointer(async_options=options) as checkpointer:

        def save() -> None:
            checkpointer.save(path, {"values": array})
            checkpointer.wait_until_finished()

        _, save_seconds = timed(save)
        restored, restore_seconds = timed(checkpointer.restore, path, abstract)
    is_intact = all(from_all_hosts(holds(restored["values"], values)))
    return is_intact, {"save": save_seconds, "restore": restore_seconds}
