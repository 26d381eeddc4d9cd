"""Finds fast settings that fit: a rough model ranks all, and the compiler judges the best few."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterator

from easydel_core.mesh import slice_count
from easydel_like.config import RunConfig
from easydel_like.console import log
from easydel_like.models.architecture import attention_heads
from easydel_like.models.execution import KEPT
from easydel_like.planning.plan import compile_plan, memory_limit
from easydel_like.planning.prediction import Choice, Predictor
from easydel_like.planning.result import Plan
from easydel_like.runtime.chips import GIB
from easydel_like.step.job import Job

MOST_COMPILATIONS = 4
HEADROOM = 0.95  # near the limit the compiler gives up overlap, and recomputes on its own
SHORTEST_SHARD = 256  # tokens of a row on one device
STARTING_VALUES = {
    "micro_batch_size": None,
    "sharding_array": (1, -1, 1, 1),
    "gradient_accumulation_steps": 1,
    "gradient_checkpointing": True,
}


def search(job_for: Callable[[RunConfig], Job], config: RunConfig, keys: Collection[str]) -> Plan:
    """Returns the plan of the fastest settings found to fit, or else of the smallest.

    Args:
      job_for: Makes the job of a configuration.
      config: The configuration to start from. Its rows in an update stay as they are.
      keys: The keys that may change.
    """
    starting = {
        key: value for key, value in STARTING_VALUES.items() if getattr(config, key) == "auto"
    }
    config = config.replace(**starting)
    start = job_for(config)
    config = config.replace(global_batch_size=start.rows_per_update, micro_batch_size=None)
    predictor = Predictor(start)
    limit = memory_limit(start)
    choices = sorted(_choices(start, keys), key=predictor.time)

    underestimate = 0.0  # how many bytes the predictor missed in the last compilation
    for attempt in range(1, MOST_COMPILATIONS + 1):
        room = HEADROOM * limit - underestimate
        likely = [choice for choice in choices if predictor.memory(choice) <= room]
        is_last = not likely or attempt == MOST_COMPILATIONS
        choice = min(choices, key=predictor.memory) if is_last else likely[0]
        settings = dataclasses.asdict(choice)
        log.info("Trying %s", ", ".join(f"{key}: {value}" for key, value in settings.items()))
        plan = compile_plan(job_for(config.replace(**settings)))
        if plan.fits or is_last:
            break
        log.info("That needs %.2f GiB of %.2f.", plan.peak_hbm_bytes / GIB, limit / GIB)
        underestimate = plan.peak_hbm_bytes - predictor.memory(choice)
    return plan


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _meshes(job: Job) -> Iterator[tuple[int, ...]]:
    """Yields each `(dp, fsdp, tp, sp)` that suits the devices, the heads and the rows."""
    devices = job.mesh.size
    slices = slice_count(job.mesh.devices.flat)
    heads = attention_heads(job.arch)
    for dp, tp, sp in itertools.product(_divisors(devices), repeat=3):
        divides = devices % (dp * tp * sp) == 0 and dp % slices == 0 and heads % tp == 0
        if divides and (sp == 1 or job.config.sequence_len >= SHORTEST_SHARD * sp):
            yield dp, devices // (dp * tp * sp), tp, sp


def _choices(job: Job, keys: Collection[str]) -> Iterator[Choice]:
    config = job.config
    meshes = _meshes(job) if "sharding_array" in keys else [job.mesh.devices.shape]
    policies = list(KEPT) if "gradient_checkpointing" in keys else [config.gradient_checkpointing]
    scans = (False, True) if "use_scan_mlp" in keys else (config.use_scan_mlp,)
    for mesh, policy, scan in itertools.product(meshes, policies, scans):
        for micro_batches in _micro_batch_counts(job, keys, mesh):
            yield Choice(
                sharding_array=mesh,
                gradient_accumulation_steps=micro_batches,
                gradient_checkpointing=policy,
                use_scan_mlp=scan,
            )


def _micro_batch_counts(job: Job, keys: Collection[str], mesh: tuple[int, ...]) -> list[int]:
    is_searched = "micro_batch_size" in keys or "gradient_accumulation_steps" in keys
    # The experts' balance loss is that of each micro-batch, so another split would change it.
    if not is_searched or job.aux_loss_coefficient:
        return [int(job.config.gradient_accumulation_steps)]
    dp, fsdp, _, _ = mesh
    return _divisors(math.ceil(job.rows_per_update / (dp * fsdp)))
