"""Writes and reads a flat dict of sharded arrays, with Orbax."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping

import jax
import orbax.checkpoint as ocp
from etils import epath

from easydel_like.io.durable import write_durably
from easydel_like.runtime.quiet import quieten_orbax

LONGEST_WRITE_SECONDS = 3600


class _Handler(ocp.StandardCheckpointHandler):
    """Adds our files after the arrays, while the folder still has its temporary name."""

    files: Mapping[str, bytes] = {}

    def finalize(self, directory: epath.Path) -> None:
        super().finalize(directory)
        for name, content in self.files.items():
            write_durably(directory / name, content)


@ocp.args.register_with_handler(_Handler, for_save=True)
@dataclasses.dataclass
class _Save(ocp.args.StandardSave):
    """The arguments that select `_Handler`."""


@ocp.args.register_with_handler(_Handler, for_restore=True)
@dataclasses.dataclass
class _Restore(ocp.args.StandardRestore):
    """Unused, but Orbax wants a handler registered both ways."""


class ArrayWriter:
    """Writes one folder at a time, in the background."""

    def __init__(self) -> None:
        quieten_orbax()
        self._handler = _Handler()
        # If making the folders failed in the background, each write would wait until its deadline.
        options = ocp.options.AsyncOptions(
            timeout_secs=LONGEST_WRITE_SECONDS, create_directories_asynchronously=False
        )
        self._checkpointer = ocp.AsyncCheckpointer(self._handler, async_options=options)

    def start(
        self, path: epath.Path, arrays: Mapping[str, jax.Array], files: Mapping[str, bytes]
    ) -> None:
        """Returns once the arrays are on the host. `files` are written after them, in order."""
        self._handler.files = files
        self._checkpointer.save(path, args=_Save(dict(arrays)), force=True)

    def raise_failure(self) -> None:
        self._checkpointer.check_for_errors()

    def wait(self) -> None:
        self._checkpointer.wait_until_finished()

    def close(self) -> None:
        self._checkpointer.close()


def read_arrays(path: epath.Path, wanted: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """Reads the arrays that `wanted` names, into its shardings. It runs no collective."""
    quieten_orbax()
    wanted = dict(wanted)
    # Orbax holds no more than this on the host at once, and refuses an array that is larger.
    gigabytes = math.ceil(2 * max(x.size * x.dtype.itemsize for x in wanted.values()) / 1e9)
    arguments = ocp.args.PyTreeRestore(
        wanted,
        restore_args=ocp.checkpoint_utils.construct_restore_args(wanted),
        partial_restore=True,
    )
    # A checkpointer would end in a barrier, which a host that has met damage never reaches.
    with contextlib.closing(
        ocp.PyTreeCheckpointHandler(restore_concurrent_gb=gigabytes)
    ) as handler:
        arrays = handler.restore(path, args=arguments)
    for name in wanted:
        if not isinstance(arrays.get(name), jax.Array):
            raise ValueError(f"it has no {name}")
    return {name: arrays[name] for name in wanted}
