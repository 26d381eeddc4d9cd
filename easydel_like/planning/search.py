"""Finds fast settings that fit: a rough model ranks them all, and the compiler judges the best few."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator

from easydel_core.mesh import slice_count
from easydel_like.config import RunConfig
from easydel_like.console import log
from easydel_like.models.architecture import attention_heads
from easydel_like.models.execution import KEPT
from easydel_like.planning.plan import Plan, compile_plan, memory_limit
from easydel_like.planning.prediction import Choice, Predictor
from easydel_like.runtime.chips import GIB
from easydel_like.step.job import Job

MOST_COMPILATIONS = 4
HEADROOM = 0.95  # near the limit the compiler gives up overlap, and recomputes on its own
SHORTEST_SHARD = 256  # tokens of a row on one device
STARTING_VALUES = {"micro_batch_size": None, "sharding_array": (1, -1, 1, 1), "gradient_accumulation_steps": 1, "gradient_checkpointing": True}


def search(job_for: Callable[[RunConfig], Job], config: RunConfig, keys: Collection[str]) -> Plan:
    """Changes only `keys`, and keeps the rows in an update."""
    config = config.replace(**{key: value for key, value in STARTING_VALUES.items() if getattr(config, key) == "auto"})
    start = job_for(config)
    config = config.replace(global_batch_size=start.rows_per_update, micro_batch_size=None)
    predictor, limit = Predictor(start), memory_limit(start)
    choices, error = sorted(_choices(start, keys), key=predictor.time), 0.0
    for attempt in range(1, MOST_COMPILATIONS + 1):
        likely = [choice for choice in choices if predictor.memory(choice) + error <= HEADROOM * limit]
        is_last = not likely or attempt == MOST_COMPILATIONS
        choice = min(choices, key=predictor.memory) if is_last else likely[0]
        log.info("Trying %s", ", ".join(f"{key}: {value}" for key, value in dataclasses.asdict(choice).items()))
        plan = compile_plan(job_for(config.replace(**dataclasses.asdict(choice))))
        if plan.fits or is_last:
            break
        log.info("That needs %.2f GiB of %.2f.", plan.peak_hbm_bytes / GIB, limit / GIB)
        error = plan.peak_hbm_bytes - predictor.memory(choice)
    return plan


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _meshes(job: Job) -> Iterator[tuple[int, ...]]:
    devices, slices = job.mesh.size, slice_count(job.mesh.devices.flat)
    heads = attention_heads(job.arch)
    for dp, tp, sp in itertools.product(_divisors(devices), repeat=3):
        divides = devices % (dp * tp * sp) == 0 and dp % slices == 0 and heads % tp == 0
        if divides and (sp == 1 or job.config.sequence_len >= SHORTEST_SHARD * sp):
            yield dp, devices // (dp * tp * sp), tp, sp


def _choices(job: Job, keys: Collection[str]) -> Iterator[Choice]:
    config = job.config
    # The experts' balance loss is of one pass, so another split would change it.
    splits = not {"micro_batch_size", "gradient_accumulation_steps"}.isdisjoint(keys) and not job.aux_loss_coefficient
    meshes = _meshes(job) if "sharding_array" in keys else [job.mesh.devices.shape]
    policies = list(KEPT) if "gradient_checkpointing" in keys else [config.gradient_checkpointing]
    scans = (False, True) if "use_scan_mlp" in keys else (config.use_scan_mlp,)
    for mesh, policy, scan in itertools.product(meshes, policies, scans):
        rows_each = -(-job.rows_per_update // (mesh[0] * mesh[1]))
        for passes in _divisors(rows_each) if splits else [int(config.gradient_accumulation_steps)]:
            yield Choice(mesh, passes, policy, scan)
