"""Tensors exactly as a safetensors file holds them, also in dtypes that its NumPy reader lacks."""

import json
import math

import ml_dtypes
import numpy as np

from easydel_core.errors import UserError
from easydel_like.hub.tensors import StoredTensor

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


def raw_dtype(tensor: StoredTensor) -> np.dtype:
    if tensor.stored_dtype not in DTYPES:
        raise UserError(
            f"{tensor.key} in {tensor.file} is {tensor.stored_dtype}, which cannot be read. Use "
            "the unquantised checkpoint."
        )
    return np.dtype(DTYPES[tensor.stored_dtype])


def read_raw(tensor: StoredTensor, index: tuple[slice, ...] = ()) -> np.ndarray:
    """Returns a slice in the file's own dtype. Only the pages that hold it are read."""
    dtype = raw_dtype(tensor)
    if not math.prod(tensor.shape):
        return np.empty(tensor.shape, dtype)[index]
    with tensor.file.open("rb") as file:
        length = int.from_bytes(file.read(LENGTH_BYTES), "little")
        start, end = json.loads(file.read(length))[tensor.key]["data_offsets"]
        mapped = np.memmap(file, np.uint8, "r", LENGTH_BYTES + length + start, end - start)
    return np.array(mapped.view(dtype).reshape(tensor.shape)[index])
