"""Rows that bring their own token ids, and masks or labels."""

import re

import numpy as np

from easydel_like.data.example import IGNORED, Example
from easydel_like.data.reading.row import Row

PROMPT_MASKS = ("completion_mask", "assistant_masks")


def pretokenized_example(row: Row, train_on_inputs: bool) -> Example:
    """Returns a row's tokens without padding, supervised where all its masks and labels allow."""
    ids = _integers(row, "input_ids")
    is_real = _mask(row, "attention_mask", ids)
    supervised = np.ones(len(ids), bool)
    if row.fields.get("labels") is not None:
        labels = _aligned(row, "labels", ids)
        supervised &= labels != IGNORED
        wrong = np.flatnonzero(supervised & is_real & (labels != ids))
        if len(wrong):
            index = wrong[0]
            raise row.error(
                f"labels[{index}] is {labels[index]}, and input_ids[{index}] is {ids[index]}. "
                f"Labels are the ids themselves, not shifted, or {IGNORED}."
            )
    for column in PROMPT_MASKS:
        mask = _mask(row, column, ids)
        if not train_on_inputs:
            supervised &= mask
    if re.search(b"\x01\x00+\x01", is_real.tobytes()):
        raise row.error(
            "attention_mask has zeros between its ones. Pad only at the start or the end."
        )
    return Example(ids[is_real], supervised[is_real])


def _mask(row: Row, column: str, ids: np.ndarray) -> np.ndarray:
    """Returns a column of zeros and ones as booleans. A missing column is true throughout."""
    if row.fields.get(column) is None:
        return np.ones(len(ids), bool)
    values = _aligned(row, column, ids)
    if ((values != 0) & (values != 1)).any():
        raise row.error(
            f"{column} holds values other than 0 and 1. Give one example a row; "
            "packing comes later."
        )
    return values == 1


def _aligned(row: Row, column: str, ids: np.ndarray) -> np.ndarray:
    """Returns a column that has an integer for each token."""
    values = _integers(row, column)
    if len(values) != len(ids):
        raise row.error(
            f"{column} has {len(values)} items, and input_ids has {len(ids)}. Make them equal."
        )
    return values


def _integers(row: Row, column: str) -> np.ndarray:
    given = row.parsed(column, row.required(column))
    try:
        values = np.asarray(given)
    except ValueError:  # lists of different lengths
        values = np.asarray(None)
    if values.ndim == 2 and len(values) == 1:  # as a tokenizer returns tensors
        values = values[0]
    if values.ndim != 1 or (values.size and values.dtype.kind not in "iub"):
        raise row.error(f"{column} is {given!r:.60}. Expected a list of whole numbers.")
    return values.astype(np.int64)
