"""The environment variables that we set for other libraries, and the hiding of torch.

This module imports nothing heavy, since the command uses it before JAX reads its variables.
"""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping


def prepare_command() -> None:
    """Makes the `easydel-like` command quiet and quick to start. The user's own values win."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("USE_TORCH", "0")  # importing it would take seconds, for nothing


def leave_chips_free() -> None:
    """Keeps JAX, which must not be imported yet, on the CPU, so that a run can have the chips."""
    os.environ["JAX_PLATFORMS"] = "cpu"


@contextlib.contextmanager
def offline_compiler(accelerator_type: str) -> Iterator[None]:
    """While libtpu loads, keeps it from asking a metadata service and from locking the chips."""
    variables = {
        "TPU_SKIP_MDS_QUERY": "1",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "TPU_ACCELERATOR_TYPE": accelerator_type,
        "TPU_WORKER_HOSTNAMES": "localhost",
    }
    with _default_variables(variables):
        yield


@contextlib.contextmanager
def importing_transformers() -> Iterator[None]:
    """While transformers loads, hides its advice to install torch, and honours `USE_TORCH=0`."""
    with _default_variables({"TRANSFORMERS_NO_ADVISORY_WARNINGS": "1"}), _hiding_torch():
        yield


@contextlib.contextmanager
def _hiding_torch() -> Iterator[None]:
    """Hides torch if `USE_TORCH=0`, as transformers 4 does, which saves seconds.

    transformers looks for torch once, so it has no torch models for the rest of the process.
    """
    is_too_late = "torch" in sys.modules or "transformers" in sys.modules
    if os.environ.get("USE_TORCH") != "0" or is_too_late:
        yield
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["torch"]


@contextlib.contextmanager
def _default_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets those of the variables that the user has not, and unsets them afterwards."""
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
