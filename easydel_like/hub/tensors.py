"""Reading slices of safetensors files."""

from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from easydel_core.errors import UserError
from easydel_like.hub.files import ModelFiles

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
FLOATS = {"F64": np.float32, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


class StoredTensor(NamedTuple):
    """A tensor in a safetensors file, not yet read."""

    file: Path
    key: str
    shape: tuple[int, ...]
    stored_dtype: str

    @property
    def dtype(self) -> np.dtype:
        """The dtype that `read` returns. Only floats can be read."""
        if self.stored_dtype not in FLOATS:
            raise UserError(
                f"{self.key} in {self.file} is {self.stored_dtype}. Use the unquantised checkpoint."
            )
        return np.dtype(FLOATS[self.stored_dtype])

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        """Returns a slice of the tensor, or all of it."""
        # Opened for each read, since a mapped file's pages count as memory until it is closed.
        with safe_open(self.file, "numpy") as file:
            part = file.get_slice(self.key)[index] if index else file.get_tensor(self.key)
        return part.astype(self.dtype, copy=False)


def list_tensors(paths: Iterable[Path]) -> dict[str, StoredTensor]:
    """Returns the tensors in safetensors files by name. It reads only their headers."""
    tensors = {}
    for path in paths:
        try:
            with safe_open(path, "numpy") as file:
                for key in file.keys():  # noqa: SIM118 (it is no dict)
                    view = file.get_slice(key)
                    tensors[key] = StoredTensor(
                        path, key, tuple(view.get_shape()), view.get_dtype()
                    )
        except SafetensorError as error:
            raise UserError(
                f"{path} is damaged or incomplete ({error}). Download or copy it again."
            ) from None
    return tensors


def model_tensors(files: ModelFiles) -> dict[str, StoredTensor]:
    """Returns a model's tensors by name, whether they are in one file or in shards."""
    if single := files.find(WEIGHTS):
        return list_tensors([single])
    if files.find(INDEX) is None:
        if files.is_offline:
            raise UserError(f"The weights of {files.name} are not cached. Unset HF_HUB_OFFLINE.")
        raise UserError(
            f"{files.name} has no {WEIGHTS} and no index of shards. If its weights are .bin "
            "files, which are pickles, load them with transformers and call save_pretrained."
        )
    return list_tensors(files.require_all(_shard_names(files)))


def _shard_names(files: ModelFiles) -> list[str]:
    """Returns the index's files. It may be a stranger's, so each must lie in the folder."""
    weight_map = files.json(INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise UserError(f"{files.name}/{INDEX} has no weight_map. Restore the file.")
    for name in weight_map.values():
        if not _stays_in_folder(name):
            raise UserError(
                f"{files.name}/{INDEX} lists the shard {name!r}, which is no file inside that "
                "folder. Put the shards beside the index, and list them by name."
            )
    return sorted(set(weight_map.values()))


def _stays_in_folder(name: object) -> bool:
    if not isinstance(name, str) or not name.isprintable() or "://" in name:
        return False
    path = PurePosixPath(name.replace("\\", "/"))
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts
