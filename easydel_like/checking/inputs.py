"""Tests that every host can read a job's models and data. It downloads no weights."""

import time
from collections.abc import Callable
from functools import partial

from easydel_core.errors import UserError
from easydel_like.checking.outcome import Outcome
from easydel_like.config import DatasetSpec, RunConfig
from easydel_like.data.reading.sources import EVALUATION_SPLITS, TRAINING_SPLITS, open_source
from easydel_like.hub.files import ModelFiles
from easydel_like.hub.tensors import model_tensors, read_bytes
from easydel_like.runtime.chips import GIB
from easydel_like.runtime.hosts import together

SAMPLE_BYTES = 2**24
MODEL_KEYS = ("base_model", "ref_model", "teacher_model")


def check_inputs(config: RunConfig) -> list[Outcome]:
    """Every host must call this together."""
    reads: dict[str, Callable[[], str]] = {}
    for key in MODEL_KEYS:
        if name := getattr(config, key):
            revision = config.revision_of_model if key == "base_model" else None
            reads[f"{key} {name}"] = partial(_read_model, name, revision)
    for key, splits in (("datasets", TRAINING_SPLITS), ("test_datasets", EVALUATION_SPLITS)):
        for number, spec in enumerate(getattr(config, key), start=1):
            reads[f"entry {number} of {key}"] = partial(_read_data, spec, splits)
    return [_outcome(f"read {name}", read) for name, read in reads.items()]


def _outcome(name: str, read: Callable[[], str]) -> Outcome:
    started = time.perf_counter()
    try:
        detail = together(read)
    except (UserError, OSError) as error:
        return Outcome(name, "failed", str(error))
    return Outcome(name, "ok", detail, {"read": time.perf_counter() - started})


def _read_model(name: str, revision: str | None) -> str:
    tensors = model_tensors(ModelFiles(name, revision, downloads_weights=False)).values()
    largest = max(tensors, key=lambda tensor: tensor.stop - tensor.start)
    read_bytes(largest.file, largest.start, min(largest.stop, largest.start + SAMPLE_BYTES)).sum()
    size = sum(tensor.stop - tensor.start for tensor in tensors)
    return f"{size / GIB:.2f} GiB in {len({tensor.file for tensor in tensors})} file(s)"


def _read_data(spec: DatasetSpec, splits: tuple[str, ...]) -> str:
    # As a stream and without any slice, a hub's data set is not downloaded.
    split = spec.split and spec.split.partition("[")[0]
    source = open_source(spec.model_copy(update={"streaming": True, "split": split}), splits)
    if not source.holds_tokens and next(source.rows(), None) is None:
        raise UserError(f"{source.name} has no rows. Check the file, and split.")
    return source.name
