"""Checkpoints: Orbax's arrays and our manifest, written in the background and made visible at once.

docs/checkpoints.md describes the format.
"""

import dataclasses
import json
import logging
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from easydel_core.checksum import checksum
from easydel_core.errors import UserError
from easydel_like.hub.writing import as_json
from easydel_like.training.step import TrainState
from easydel_like.training.storage import MANIFEST, checkpoint_path, checkpoint_steps, remove_checkpoint

FORMAT_VERSION = 1


class DamagedCheckpoint(UserError):
    def __init__(self, path: epath.Path, cause: object) -> None:
        reason = re.sub(r"\s+", " ", str(cause))[:200]
        super().__init__(f"The checkpoint {path} is damaged or incomplete ({reason}). Use an earlier one.")


class _Handler(ocp.StandardCheckpointHandler):
    """Adds our files while the folder still has its temporary name."""

    files: Mapping[str, bytes] = {}

    def finalize(self, directory: epath.Path) -> None:
        super().finalize(directory)
        for name, content in self.files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content)


@ocp.args.register_with_handler(_Handler, for_save=True)
@dataclasses.dataclass
class _Save(ocp.args.StandardSave):
    pass


@ocp.args.register_with_handler(_Handler, for_restore=True)
@dataclasses.dataclass
class _Restore(ocp.args.StandardRestore):
    """Orbax wants a handler registered both ways."""


def named_arrays(state: TrainState) -> dict[str, Any]:
    """Names that do not depend on how the optimiser is put together, such as `mu.model.norm.scale`."""
    seen: Counter[str] = Counter()
    arrays = {} if state.step is None else {"step": state.step}
    arrays |= {f"trained.{name}": array for name, array in sorted(state.trained.items())}
    for path, array in jax.tree.leaves_with_path(state.opt_state):
        fields = [part.name for part in path if isinstance(part, jax.tree_util.GetAttrKey)]
        name = ".".join([*fields[-1:], *(str(part.key) for part in path if isinstance(part, jax.tree_util.DictKey))])
        arrays[f"{name}.{seen[name]}" if seen[name] else name] = array
        seen[name] += 1
    return {name.replace("/", "."): array for name, array in arrays.items()}


@jax.jit
def _checksum_each(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return jax.tree.map(checksum, arrays)


def _checksums(arrays: Mapping[str, jax.Array]) -> dict[str, int]:
    on_devices = {name: array for name, array in arrays.items() if array.sharding.memory_kind != "pinned_host"}
    return {name: int(value) for name, value in jax.device_get(_checksum_each(on_devices)).items()}


class CheckpointWriter:
    def __init__(self, output_dir: epath.Path, limit: int) -> None:
        logging.getLogger("absl").setLevel(logging.CRITICAL)  # failures reach the user as errors
        self._output_dir, self._limit, self._handler = output_dir, limit, _Handler()
        self._checkpointer = ocp.AsyncCheckpointer(
            self._handler, async_options=ocp.options.AsyncOptions(timeout_secs=3600)
        )
        self._unfinished: tuple[int, int | None] | None = None

    def save(
        self, step: int, state: TrainState, manifest: Mapping[str, Any], files: Mapping[str, bytes], keep: int | None
    ) -> epath.Path:
        """Returns once the arrays are copied to the host. `keep` is a step that pruning spares."""
        self.wait()
        path, arrays = checkpoint_path(self._output_dir, step), named_arrays(state)
        manifest = {"format_version": FORMAT_VERSION, "step": step, "checksums": _checksums(arrays), **manifest}
        self._handler.files = {**files, MANIFEST: as_json(manifest)}
        self._unfinished = step, keep
        self._guarded(lambda: self._checkpointer.save(path.resolve(), args=_Save(arrays), force=True))
        return path

    def poll(self) -> None:
        """Raises a background failure, and prunes as soon as the new checkpoint is whole."""
        self._guarded(self._checkpointer.check_for_errors)
        if self._unfinished and jax.process_index() == 0:
            step, keep = self._unfinished
            if (checkpoint_path(self._output_dir, step) / MANIFEST).exists():
                self._guarded(self._checkpointer.wait_until_finished)
                self._unfinished = None
                for old in checkpoint_steps(self._output_dir)[: -self._limit] if self._limit else ():
                    if old != keep:
                        remove_checkpoint(checkpoint_path(self._output_dir, old))

    def wait(self) -> None:
        self._guarded(self._checkpointer.wait_until_finished)
        self.poll()

    def close(self) -> None:
        self.wait()
        self._checkpointer.close()

    def _guarded(self, action: Any) -> None:
        try:
            action()
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            self._unfinished = None
            reason = str(error).split(" [")[0][:300]
            raise OSError(
                f"A checkpoint could not be written to {self._output_dir}; earlier ones are intact. {reason}"
            ) from None


def read_manifest(path: epath.Path) -> dict[str, Any]:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        version = int(manifest["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(path, error) from None
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade easydel-like."
        )
    return manifest


def restore(path: epath.Path, abstract: TrainState) -> TrainState:
    """Onto any mesh. With None for the step and the optimiser, reads the weights alone."""
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    wanted, recorded = named_arrays(abstract), read_manifest(path).get("checksums", {})
    places = ocp.checkpoint_utils.construct_restore_args(wanted)
    try:
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
            arguments = ocp.args.PyTreeRestore(wanted, restore_args=places, partial_restore=True)
            arrays = checkpointer.restore(path.resolve(), args=arguments)
    except Exception as error:  # Orbax wraps what TensorStore raises in a plain Exception
        if "RESOURCE_EXHAUSTED" in str(error):
            raise
        raise DamagedCheckpoint(path, error) from None
    for name in (name for name, array in arrays.items() if not isinstance(array, jax.Array)):
        raise DamagedCheckpoint(path, f"it has no {name}")
    for name in (name for name, value in _checksums(arrays).items() if recorded.get(name, value) != value):
        raise DamagedCheckpoint(path, f"{name} fails its checksum")
    return jax.tree.unflatten(jax.tree.structure(abstract), [arrays[name] for name in wanted])
