"""Checkpoints: Orbax's arrays and our manifest, written in the background and made visible at once.

docs/checkpoints.md describes the format.
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
import math
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from easydel_core.checksum import checksum
from easydel_core.errors import UserError, some_of
from easydel_like.hub.durable import as_json, write_durably
from easydel_like.training.checkpoint_folders import ASSETS, MANIFEST, checkpoint_path, prune
from easydel_like.training.hosts import from_all_hosts
from easydel_like.training.inputs import Inputs
from easydel_like.training.recipe import RECIPE
from easydel_like.training.step import TrainState

FORMAT_VERSION = 1
LONGEST_WRITE_SECONDS = 3600

Manifest = dict[str, Any]


class DamagedCheckpoint(UserError):
    def __init__(self, path: epath.Path, cause: object) -> None:
        self.problem = f"The checkpoint {path} is damaged or incomplete ({_briefly(cause)})."
        super().__init__(f"{self.problem} Use an earlier one.")


def _briefly(cause: object) -> str:
    """TensorStore appends its whole specification in brackets."""
    brief = re.sub(r'"/[^"]*/', '"', str(cause).split(" [")[0])  # long paths would push the reason out
    return " ".join(brief.split())[:300]


def named_arrays(state: TrainState) -> dict[str, Any]:
    """Names that do not depend on how the optimiser is put together, such as `mu.model.norm.scale`."""
    seen: Counter[str] = Counter()
    arrays = {} if state.step is None else {"step": state.step}
    arrays |= {f"trained.{name}": array for name, array in sorted(state.trained.items())}
    for path, array in jax.tree.leaves_with_path(state.opt_state):
        fields = [part.name for part in path if isinstance(part, jax.tree_util.GetAttrKey)]
        keys = [str(part.key) for part in path if isinstance(part, jax.tree_util.DictKey)]
        name = ".".join([*fields[-1:], *keys]) or "state"
        arrays[f"{name}.{seen[name]}" if seen[name] else name] = array
        seen[name] += 1
    return {name.replace("/", "."): array for name, array in arrays.items()}


@jax.jit
def _checksum_each(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return jax.tree.map(checksum, arrays)


def _checksums(arrays: Mapping[str, jax.Array]) -> dict[str, int]:
    on_devices = {name: array for name, array in arrays.items() if array.sharding.memory_kind != "pinned_host"}
    return {name: int(value) for name, value in jax.device_get(_checksum_each(on_devices)).items()}


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _digest(manifest: Manifest) -> str:
    rest = {key: value for key, value in manifest.items() if key != "digest"}
    return _sha256(json.dumps(rest, sort_keys=True).encode())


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
    pass


@ocp.args.register_with_handler(_Handler, for_restore=True)
@dataclasses.dataclass
class _Restore(ocp.args.StandardRestore):
    """Orbax wants a handler registered both ways."""


@cache
def _quieten_orbax() -> None:
    """Failures reach the user as errors. After one, each read or write that was under way would add a traceback."""
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    report = sys.unraisablehook
    sys.unraisablehook = lambda event: None if str(event.exc_value) == "Event loop is closed" else report(event)


class CheckpointWriter:
    def __init__(self, output_dir: epath.Path, limit: int, inputs: Inputs | None = None) -> None:
        """Keeps the newest `limit` checkpoints (all for 0), and any among `inputs`."""
        _quieten_orbax()
        self._inputs = inputs or Inputs()
        self._unprunable: set[int] = set()
        self._output_dir, self._limit, self._handler = output_dir, limit, _Handler()
        # If making the folders failed in the background, every write would wait for them until its deadline.
        options = ocp.options.AsyncOptions(timeout_secs=LONGEST_WRITE_SECONDS, create_directories_asynchronously=False)
        self._checkpointer = ocp.AsyncCheckpointer(self._handler, async_options=options)
        self._unfinished: tuple[epath.Path, int | None] | None = None

    def save(
        self, step: int, state: TrainState, facts: Mapping[str, Any], assets: Mapping[str, bytes], keep: int | None
    ) -> epath.Path:
        """Returns once the arrays are copied to the host. `keep` is a step that pruning spares."""
        self.wait()
        path, arrays = checkpoint_path(self._output_dir, step), named_arrays(state)
        checksums = _checksums(arrays)
        described = {
            name: {"shape": array.shape, "dtype": str(array.dtype), "checksum": checksums.get(name)}
            for name, array in arrays.items()
        }
        contents = {"arrays": described, "assets": {name: _sha256(content) for name, content in assets.items()}}
        manifest = json.loads(as_json({"format_version": FORMAT_VERSION, "step": step, **facts, **contents}))
        files = {f"{ASSETS}/{name}": content for name, content in assets.items()}
        files |= {RECIPE: assets[RECIPE]} if RECIPE in assets else {}
        self._handler.files = files | {MANIFEST: as_json(manifest | {"digest": _digest(manifest)})}
        self._unfinished = path, keep
        with self._explaining():
            self._checkpointer.save(path, args=_Save(arrays), force=True)
        return path

    def poll(self) -> None:
        """Raises a background failure, and prunes as soon as the new checkpoint is whole."""
        with self._explaining():
            self._checkpointer.check_for_errors()
        if self._unfinished and jax.process_index() == 0 and (self._unfinished[0] / MANIFEST).exists():
            self.wait()

    def wait(self) -> None:
        with self._explaining():
            self._checkpointer.wait_until_finished()
        if self._unfinished and jax.process_index() == 0 and self._limit:
            _, best = self._unfinished
            spared = self._unprunable if best is None else self._unprunable | {best}
            self._unprunable |= prune(self._output_dir, self._limit, spared, self._inputs)
        self._unfinished = None

    def close(self) -> None:
        self.wait()
        self._checkpointer.close()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            if "Gloo" in str(error):  # and JAX a lost host
                raise
            self._unfinished = None
            raise OSError(
                f"A checkpoint could not be written to {self._output_dir}; earlier ones are intact. {_briefly(error)}"
            ) from None


@contextlib.contextmanager
def _reading(path: epath.Path) -> Iterator[None]:
    """Hosts read different files, so all must hear of damage that one finds. Allows no collectives inside."""
    damage = None
    try:
        yield
    except Exception as error:  # Orbax wraps what TensorStore raises in a plain Exception
        if "RESOURCE_EXHAUSTED" in str(error):
            raise
        damage = _briefly(error) or type(error).__name__
    if damage := next(filter(None, from_all_hosts(damage)), None):
        raise DamagedCheckpoint(path, damage)


def read_manifest(path: epath.Path) -> Manifest:
    with _reading(path):
        if not (path / MANIFEST).exists():
            raise ValueError(f"it has no {MANIFEST}")
        manifest = json.loads((path / MANIFEST).read_bytes())
        version = int(manifest["format_version"])
        if version <= FORMAT_VERSION and manifest.get("digest") != _digest(manifest):
            raise ValueError(f"{MANIFEST} fails its checksum")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade easydel-like."
        )
    return manifest


def read_assets(path: epath.Path, manifest: Manifest) -> dict[str, bytes]:
    """The small files that an export needs."""
    with _reading(path):
        assets = {name: (path / ASSETS / name).read_bytes() for name in manifest["assets"]}
        if damaged := [name for name, content in assets.items() if _sha256(content) != manifest["assets"][name]]:
            raise ValueError(f"{damaged[0]} fails its checksum")
    return assets


def restore(path: epath.Path, manifest: Manifest, abstract: TrainState) -> TrainState:
    """Onto any mesh. With None for the step and the optimiser, reads the weights alone."""
    _quieten_orbax()
    wanted, stored = named_arrays(abstract), manifest["arrays"]
    if unfit := [name for name, x in wanted.items() if name not in stored or tuple(stored[name]["shape"]) != x.shape]:
        raise UserError(f"{path} has no {some_of(unfit)} of this run's shape. Use the same model and optimizer.")
    # Orbax holds no more than this on the host at once, and refuses an array that is larger.
    gigabytes = math.ceil(2 * max(x.size * x.dtype.itemsize for x in wanted.values()) / 1e9)
    places = ocp.checkpoint_utils.construct_restore_args(wanted)
    # A bare handler, since a checkpointer ends in a barrier, which a host that has met damage would never reach.
    with _reading(path), contextlib.closing(ocp.PyTreeCheckpointHandler(restore_concurrent_gb=gigabytes)) as handler:
        arrays = handler.restore(path, args=ocp.args.PyTreeRestore(wanted, restore_args=places, partial_restore=True))
        if absent := [name for name in wanted if not isinstance(arrays.get(name), jax.Array)]:
            raise ValueError(f"it has no {absent[0]}")
    checksums = _checksums(arrays)
    with _reading(path):
        if damaged := [name for name, value in checksums.items() if stored[name]["checksum"] not in (value, None)]:
            raise ValueError(f"{damaged[0]} fails its checksum")
    return jax.tree.unflatten(jax.tree.structure(abstract), [arrays[name] for name in wanted])
