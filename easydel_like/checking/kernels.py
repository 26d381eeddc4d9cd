"""Proves a job's Pallas kernels on its TPU before the first step, and remembers that they held."""

import hashlib
import json
import os
from pathlib import Path

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from easydel_core.errors import UserError
from easydel_like.checking.cases import Case, Workload, cases_of
from easydel_like.checking.comparison import compare
from easydel_like.checking.environment import compiler_flags, versions
from easydel_like.console import log, stage
from easydel_like.models.architecture import Architecture
from easydel_like.models.execution import Execution
from easydel_like.runtime.hosts import from_all_hosts

CHECKED_PLATFORMS = ("tpu",)  # elsewhere Pallas kernels are only interpreted
COMPILER_VERSIONS = ("easydel-like", "jax", "jaxlib", "libtpu", "backend")


def require_sound_kernels(
    architecture: Architecture,
    execution: Execution,
    dtype: DTypeLike,
    mesh: Mesh,
    decodes: bool = False,
) -> None:
    """On a TPU, compares each Pallas kernel of a job with its reference, unless it passed before.

    Every host must call this together.

    Raises:
        UserError: if a kernel gives other numbers than its reference, or cannot run.
    """
    if mesh.devices.flat[0].platform not in CHECKED_PLATFORMS:
        return
    workload = Workload(architecture, execution, jnp.dtype(dtype), mesh, decodes)
    for case in cases_of(workload):
        if case.pallas:
            _require_sound(case)


def _require_sound(case: Case) -> None:
    facts = _facts(case)
    record = _records_folder() / f"{hashlib.sha256(facts.encode()).hexdigest()[:32]}.json"
    # A comparison has collectives, so if one host must run it, all do.
    if all(from_all_hosts(os.path.isfile(record))):
        return
    with stage(f"Checking the {case.name} kernel, once for this chip and version"):
        outcome = compare(case)
    if outcome.failed:
        raise UserError(
            f"A kernel failed its check on this {case.mesh.devices.flat[0].device_kind}.\n"
            f"  {outcome.name}\n  {outcome.detail}\n"
            "Set `kernels: xla` to train without it, and please report the output of "
            "`easydel-like check CONFIG`."
        )
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(facts)
    except OSError as error:
        log.warning("The kernel passed, but the next run will check it again: %s", error)


def _facts(case: Case) -> str:
    """All that a pass depends on."""
    installed = versions()
    facts = {name: installed[name] for name in COMPILER_VERSIONS}
    facts |= {"chip": case.mesh.devices.flat[0].device_kind, "kernel": str(case)}
    return json.dumps(facts | compiler_flags(), indent=2)


def _records_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "easydel-like", "checked-kernels")
