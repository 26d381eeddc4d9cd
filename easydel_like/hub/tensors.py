"""Reading slices of safetensors files, wherever they are."""

import json
import math
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import ml_dtypes
import numpy as np

from easydel_core.errors import UserError
from easydel_like.hub.files import ModelFiles, WeightFile

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
FLOATS = {"F64": np.float32, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
DTYPES = {
    "BOOL": np.bool_,
    "U8": np.uint8,
    "U16": np.uint16,
    "U32": np.uint32,
    "U64": np.uint64,
    "I8": np.int8,
    "I16": np.int16,
    "I32": np.int32,
    "I64": np.int64,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    "F64": np.float64,
    "C64": np.complex64,
}
LENGTH_BYTES = 8  # a file starts with the length of its JSON header
LONGEST_HEADER = 10**8  # as in the safetensors library


class StoredTensor(NamedTuple):
    """A tensor in a safetensors file, not yet read."""

    file: WeightFile
    key: str
    shape: tuple[int, ...]
    stored_dtype: str
    start: int  # its bytes' place in the file
    stop: int

    @property
    def dtype(self) -> np.dtype:
        """The dtype that `read` returns. Only floats can be read."""
        if self.stored_dtype not in FLOATS:
            raise UserError(
                f"{self.key} in {self.file} is {self.stored_dtype}. Use the unquantised checkpoint."
            )
        return np.dtype(FLOATS[self.stored_dtype])

    @property
    def raw_dtype(self) -> np.dtype:
        """The dtype that the file holds it in."""
        if self.stored_dtype not in DTYPES:
            raise UserError(
                f"{self.key} in {self.file} is {self.stored_dtype}, which cannot be read. Use "
                "the unquantised checkpoint."
            )
        return np.dtype(DTYPES[self.stored_dtype])

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        """Returns a slice of the tensor, or all of it."""
        return self.read_raw(index).astype(self.dtype, copy=False)

    def read_raw(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        """Returns a slice in the file's own dtype. Only the rows that hold it are read."""
        start, stop, shape = self.start, self.stop, self.shape
        if index and stop > start:
            first, last, stride = index[0].indices(shape[0])
            row_bytes = (stop - start) // shape[0]
            shape = (max(last - first, 0), *shape[1:])
            start += first * row_bytes
            stop = start + shape[0] * row_bytes
            index = (slice(None, None, stride), *index[1:])
        return np.array(
            read_bytes(self.file, start, stop).view(self.raw_dtype).reshape(shape)[index]
        )


def read_bytes(file: WeightFile, start: int, stop: int) -> np.ndarray:
    """Returns a range of a file's bytes, which the caller must not change."""
    if start == stop:
        return np.empty(0, np.uint8)
    if isinstance(file, Path):
        # Mapped for each read, since a mapped file's pages count as memory until it is closed.
        return np.memmap(file, np.uint8, "r", start, stop - start)
    return file.read(start, stop)


def list_tensors(files: Iterable[WeightFile]) -> dict[str, StoredTensor]:
    """Returns the tensors in safetensors files by name. It reads only their headers."""
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        try:
            tensors |= {tensor.key: tensor for tensor in _read_header(file)}
        except UserError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise UserError(
                f"{file} is damaged or incomplete ({error}). Download or copy it again."
            ) from None
    return tensors


def _read_header(file: WeightFile) -> list[StoredTensor]:
    size = file.stat().st_size if isinstance(file, Path) else file.size
    length = int.from_bytes(read_bytes(file, 0, min(size, LENGTH_BYTES)).tobytes(), "little")
    first = LENGTH_BYTES + length
    if length > LONGEST_HEADER or first > size:
        raise ValueError("it has no whole header")
    if not isinstance(file, Path):
        file.keep_start(first)
    header = json.loads(read_bytes(file, LENGTH_BYTES, first).tobytes())
    header.pop("__metadata__", None)
    tensors = []
    for key, facts in sorted(header.items()):
        start, stop = (first + offset for offset in facts["data_offsets"])
        tensors.append(StoredTensor(file, key, tuple(facts["shape"]), facts["dtype"], start, stop))
    _check_places(tensors, first, size)
    return tensors


def _check_places(tensors: list[StoredTensor], first: int, size: int) -> None:
    """Refuses tensors that do not fill their file, one after another."""
    end = first
    for tensor in sorted(tensors, key=lambda tensor: (tensor.start, tensor.stop)):
        length = tensor.stop - tensor.start
        is_known = tensor.stored_dtype in DTYPES
        if is_known and length != math.prod(tensor.shape) * tensor.raw_dtype.itemsize:
            raise ValueError(f"{tensor.key} has the wrong size")
        if tensor.start != end:
            raise ValueError(f"{tensor.key} is out of place")
        end = tensor.stop
    if end != size:
        raise ValueError(f"it has {size:,} bytes, and should have {end:,}")


def model_tensors(files: ModelFiles) -> dict[str, StoredTensor]:
    """Returns a model's tensors by name, whether they are in one file or in shards."""
    [single] = files.weight_files([WEIGHTS])
    if single:
        return list_tensors([single])
    if files.find(INDEX) is None:
        if files.is_offline:
            raise UserError(f"The weights of {files.name} are not cached. Unset HF_HUB_OFFLINE.")
        raise UserError(
            f"{files.name} has no {WEIGHTS} and no index of shards. If its weights are .bin "
            "files, which are pickles, load them with transformers and call save_pretrained."
        )
    names = _shard_names(files)
    shards = files.weight_files(names)
    if None in shards:
        raise files.missing(names[shards.index(None)])
    return list_tensors(filter(None, shards))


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
