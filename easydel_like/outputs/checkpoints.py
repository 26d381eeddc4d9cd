"""Checkpoints: Orbax's arrays and our manifest, written in the background and shown at once.

docs/guides/checkpoints.md describes the format.
"""

import contextlib
import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
from etils import epath

from easydel_core.checksum import checksum
from easydel_core.errors import UserError, some_of
from easydel_core.lora import Tensors
from easydel_like.hub.export_files import RECIPE
from easydel_like.io import migrations
from easydel_like.io.durable import as_json
from easydel_like.outputs.checkpoint_folders import (
    ASSETS,
    MANIFEST,
    checkpoint_path,
    is_in_parts,
    prune,
)
from easydel_like.outputs.inputs import Inputs
from easydel_like.outputs.manifest import Manifest
from easydel_like.outputs.part_store import MissingPart, PartWriter, read_parts
from easydel_like.runtime.failures import is_lost_host, is_out_of_memory
from easydel_like.runtime.hosts import from_all_hosts
from easydel_like.step.state import TrainState, is_on_host

FORMAT_VERSION = 1
LONGEST_CAUSE = 300  # characters


class DamagedCheckpoint(UserError):
    def __init__(self, path: epath.Path, cause: object) -> None:
        self.problem = f"The checkpoint {path} is damaged or incomplete ({_briefly(cause)})."
        super().__init__(f"{self.problem} Use an earlier one.")


def _briefly(cause: object) -> str:
    """Shortens an error, to which TensorStore appends its whole specification in brackets."""
    reason = str(cause).split(" [")[0]
    without_folders = re.sub(r'"/[^"]*/', '"', reason)
    return " ".join(without_folders.split())[:LONGEST_CAUSE]


def named_arrays(state: TrainState) -> dict[str, jax.Array]:
    """Names a state's arrays, in its order, by field and tensor: `mu.model.norm.scale`."""
    arrays = {"step": state.step} | _named_tensors(state.trained)
    seen: Counter[str] = Counter()
    for path, array in jax.tree.leaves_with_path(state.opt_state):
        fields = [part.name for part in path if isinstance(part, jax.tree_util.GetAttrKey)]
        keys = [str(part.key) for part in path if isinstance(part, jax.tree_util.DictKey)]
        name = ".".join([*fields[-1:], *keys]).replace("/", ".") or "state"
        arrays[f"{name}.{seen[name]}" if seen[name] else name] = array
        seen[name] += 1
    return arrays


def _named_tensors(trained: Tensors) -> dict[str, jax.Array]:
    return {f"trained.{path.replace('/', '.')}": trained[path] for path in sorted(trained)}


@jax.jit
def _checksum_each(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return jax.tree.map(checksum, arrays)


def _checksums(arrays: Mapping[str, jax.Array]) -> dict[str, int]:
    """Returns the checksum of each array that is on the devices."""
    on_devices = {name: array for name, array in arrays.items() if not is_on_host(array)}
    return {name: int(x) for name, x in jax.device_get(_checksum_each(on_devices)).items()}


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _digest(manifest: Manifest) -> str:
    rest = {key: value for key, value in manifest.items() if key != "digest"}
    return _sha256(json.dumps(rest, sort_keys=True).encode())


class _Unfinished(NamedTuple):
    path: epath.Path
    spared_step: int | None


class CheckpointWriter:
    """Writes a run's checkpoints. Every host calls each method together.

    Args:
      output_dir: Where they go.
      limit: How many of the newest to keep, or 0 for all.
      inputs: What pruning must spare.
      in_parts: Whether each host has a folder of its own, and writes its part there.
    """

    def __init__(
        self,
        output_dir: epath.Path,
        limit: int,
        inputs: Inputs | None = None,
        *,
        in_parts: bool = False,
    ) -> None:
        from easydel_like.outputs.array_store import ArrayWriter  # Orbax takes a second to import

        self._output_dir = output_dir
        self._limit = limit
        self._inputs = inputs or Inputs()
        self._in_parts = in_parts
        self._arrays = PartWriter() if in_parts else ArrayWriter()
        self._unprunable: set[int] = set()
        self._unfinished: _Unfinished | None = None

    def save(
        self,
        step: int,
        state: TrainState,
        facts: Manifest,
        assets: Mapping[str, bytes],
        spared_step: int | None,
    ) -> epath.Path:
        """Starts a checkpoint, and returns its path once the arrays are copied to the host."""
        self.wait()
        path = checkpoint_path(self._output_dir, step)
        arrays = named_arrays(state)
        files = {f"{ASSETS}/{name}": content for name, content in assets.items()}
        if RECIPE in assets:
            files[RECIPE] = assets[RECIPE]
        if self._in_parts:
            facts = {**facts, "is_in_parts": True}
        files[MANIFEST] = _manifest_file(step, facts, arrays, assets)  # it is written last
        self._unfinished = _Unfinished(path, spared_step)
        with self._explaining():
            self._arrays.start(path, arrays, files)
        return path

    def poll(self) -> None:
        """Raises a background failure, and prunes as soon as the new checkpoint is whole."""
        with self._explaining():
            self._arrays.raise_failure()
        # A host cannot see the others' parts, so those are pruned only before the next save.
        can_see_all = jax.process_index() == 0 and not self._in_parts
        if self._unfinished and can_see_all and (self._unfinished.path / MANIFEST).exists():
            self.wait()

    def wait(self) -> None:
        """Waits until the last checkpoint is whole, and then prunes."""
        with self._explaining():
            self._arrays.wait()
        if self._unfinished and (jax.process_index() == 0 or self._in_parts):
            spared = set(self._unprunable)
            if self._unfinished.spared_step is not None:
                spared.add(self._unfinished.spared_step)
            self._unprunable |= prune(self._output_dir, self._limit, spared, self._inputs)
        self._unfinished = None

    def close(self) -> None:
        self.wait()
        self._arrays.close()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            if is_lost_host(error):
                raise
            self._unfinished = None
            raise OSError(
                f"A checkpoint could not be written to {self._output_dir}; earlier ones are "
                f"intact. {_briefly(error)}"
            ) from None


def _manifest_file(
    step: int, facts: Manifest, arrays: Mapping[str, jax.Array], assets: Mapping[str, bytes]
) -> bytes:
    checksums = _checksums(arrays)
    manifest = {
        "format_version": FORMAT_VERSION,
        "step": step,
        **facts,
        "arrays": {
            name: {"shape": x.shape, "dtype": str(x.dtype), "checksum": checksums.get(name)}
            for name, x in arrays.items()
        },
        "assets": {name: _sha256(content) for name, content in assets.items()},
    }
    as_read = json.loads(as_json(manifest))
    return as_json(as_read | {"digest": _digest(as_read)})


@contextlib.contextmanager
def _reading(path: epath.Path) -> Iterator[None]:
    """Raises on all hosts the damage that any finds in its files. It allows no collectives."""
    damage = None
    try:
        yield
    except Exception as error:  # Orbax wraps what TensorStore raises in a plain Exception
        if is_out_of_memory(error):
            raise
        damage = _briefly(error) or type(error).__name__
    if damage := next(filter(None, from_all_hosts(damage)), None):
        raise DamagedCheckpoint(path, damage)


def read_manifest(path: epath.Path) -> Manifest:
    """Reads and verifies a checkpoint's manifest, and gives it the keys that its release lacked."""
    own = None
    with contextlib.suppress(Exception):  # it is read again below, unless another host's serves
        own = _verified_manifest(path) if is_in_parts(path) else None
    manifest = next(filter(None, from_all_hosts(own)), None)
    with _reading(path):
        manifest = manifest or _verified_manifest(path)
        version = int(manifest["format_version"])
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade "
            "easydel-like."
        )
    return migrations.current_manifest(manifest)


def _verified_manifest(path: epath.Path) -> Manifest:
    if not (path / MANIFEST).exists():
        raise ValueError(f"it has no {MANIFEST}")
    manifest = json.loads((path / MANIFEST).read_bytes())
    is_known = int(manifest["format_version"]) <= FORMAT_VERSION
    if is_known and manifest.get("digest") != _digest(manifest):
        raise ValueError(f"{MANIFEST} fails its checksum")
    return manifest


def read_assets(path: epath.Path, manifest: Manifest) -> dict[str, bytes]:
    """Reads and verifies the small files that an export needs."""
    assets = {}
    with _reading(path):
        for name, digest in manifest["assets"].items():
            if name.startswith("/") or ".." in name.split("/"):  # an export would write it there
                raise ValueError(f"{name} lies outside it")
            assets[name] = (path / ASSETS / name).read_bytes()
            if _sha256(assets[name]) != digest:
                raise ValueError(f"{name} fails its checksum")
    return assets


def restore(path: epath.Path, manifest: Manifest, abstract: TrainState) -> TrainState:
    """Reads a whole state, onto any mesh."""
    arrays = _read_arrays(path, manifest, named_arrays(abstract))
    return jax.tree.unflatten(jax.tree.structure(abstract), arrays)


def restore_trained(path: epath.Path, manifest: Manifest, abstract: Tensors) -> Tensors:
    """Reads the trained tensors alone, onto any mesh."""
    arrays = _read_arrays(path, manifest, _named_tensors(abstract))
    return jax.tree.unflatten(jax.tree.structure(abstract), arrays)


def _read_arrays(
    path: epath.Path, manifest: Manifest, wanted: Mapping[str, jax.Array]
) -> list[jax.Array]:
    from easydel_like.outputs.array_store import read_arrays  # Orbax takes a second to import

    stored = manifest["arrays"]
    unfit = [
        name
        for name, array in wanted.items()
        if name not in stored or tuple(stored[name]["shape"]) != array.shape
    ]
    if unfit:
        raise UserError(
            f"{path} has no {some_of(unfit)} of this run's shape. Use the same model and optimizer."
        )
    if manifest.get("is_in_parts"):
        try:
            arrays = read_parts(path, wanted)
        except MissingPart as error:
            raise DamagedCheckpoint(path, error) from None
    else:
        with _reading(path):
            arrays = read_arrays(path, wanted)
    checksums = _checksums(arrays)
    with _reading(path):
        for name, value in checksums.items():
            if stored[name]["checksum"] not in (value, None):
                raise ValueError(f"{name} fails its checksum")
    return [arrays[name] for name in wanted]
