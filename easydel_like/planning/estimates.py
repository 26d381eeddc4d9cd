"""A step's time, from the compiler's cycles and the bytes that move. It is never a timing."""

import math
from typing import NamedTuple

import jax.numpy as jnp

from easydel_like.models.architecture import Architecture, attentions_of, mixers_of, mixing_flops
from easydel_like.planning.hlo import work_of
from easydel_like.planning.network import network_bandwidth
from easydel_like.planning.tower import forward_attention_flops
from easydel_like.runtime.chips import chip_of
from easydel_like.step.flops import FlopCounter
from easydel_like.step.job import Job
from easydel_like.step.train_step import TrainStep

KERNEL_EFFICIENCY = 0.8  # the assumed share of the peak rate, for kernels that declare their FLOPs
BACKWARD_PASSES = 2.5  # attention's backward kernel has five matmuls, and its forward one two
SECONDS_IN_AN_HOUR = 3600


class Estimates(NamedTuple):
    """What `Plan` shows of time."""

    values: dict[str, float]
    limited_by: str | None
    notes: list[str]


def estimate_step(step: TrainStep, hlo: str, host_bytes: float, lanes: int = 1) -> Estimates:
    """Returns a step's time as the longest of three: its compute, its network and its host's link.

    Args:
      step: The step.
      hlo: Its optimised module, or nothing if it did not compile.
      host_bytes: What a device sends to its host in a step, and gets back.
      lanes: The runs that share the module, each with the step's batch.
    """
    job = step.job
    chip = chip_of(job.mesh)
    if not hlo or chip is None or chip.flops_per_cycle is None:
        return Estimates({}, None, [])
    work = work_of(hlo)
    cycles = work.cycles + work.kernel_flops / KERNEL_EFFICIENCY / chip.flops_per_cycle
    attention_seconds = lanes * _attention_flops(step) / chip.attention_efficiency / chip.peak_flops
    times = {
        "compute": cycles * chip.flops_per_cycle / chip.peak_flops + attention_seconds,
        "network": work.received_bytes / network_bandwidth(job.mesh, chip),
        "host": host_bytes / chip.host_bandwidth,
    }
    seconds = max(times.values())

    rows = min(job.rows_per_update, step.shape.micro_batches * step.shape.rows)
    tokens = lanes * rows * step.shape.length
    mixing = tokens * float(mixing_flops(job.arch, _context(job)).mean())
    useful_flops = FlopCounter.of(job.spec)(tokens, tokens, mixing, tokens)
    values = {
        "megacycles": cycles / 1e6,
        "network_megacycles": times["network"] * chip.peak_flops / chip.flops_per_cycle / 1e6,
        "collective_bytes": math.ceil(work.received_bytes),
        "host_bytes": math.ceil(host_bytes),
        "attention_seconds": attention_seconds,
        **{f"{name}_seconds": value for name, value in times.items()},
        "step_seconds": seconds,
        "tokens_per_second": tokens / seconds,
        "mfu": useful_flops / seconds / (chip.peak_flops * job.mesh.size),
    }
    notes = []
    if work.unknown_loops:
        notes.append(_unknown_loops_in_words(job, work.unknown_loops))
    return Estimates(values, max(times, key=times.__getitem__), notes)


def program_seconds(job: Job, hlo: str) -> float | None:
    """Returns the longer of a program's compute and network, apart from its attention kernels."""
    chip = chip_of(job.mesh)
    if chip is None or chip.flops_per_cycle is None:
        return None
    work = work_of(hlo)
    flops = work.cycles * chip.flops_per_cycle + work.kernel_flops / KERNEL_EFFICIENCY
    return max(flops / chip.peak_flops, work.received_bytes / network_bandwidth(job.mesh, chip))


def run_estimates(job: Job, step_seconds: float, steps: int) -> dict[str, float]:
    """Returns the whole run's time, without its start-up, evaluations and saves."""
    chips = len({tuple(device.coords) for device in job.mesh.devices.flat})
    hours = steps * step_seconds / SECONDS_IN_AN_HOUR
    return {"steps": steps, "hours": hours, "chip_hours": hours * chips}


def _context(job: Job) -> jnp.ndarray:
    """Returns how many tokens each position sees, in a row that is one example."""
    return jnp.arange(1.0, job.config.sequence_len + 1)


def _attention_flops(step: TrainStep) -> float:
    """Returns one device's FLOPs in attention kernels, which the compiler's cycles leave out."""
    job = step.job

    def forward(arch: Architecture) -> float:
        layers = mixers_of(arch)
        return sum(layers[x] * float(x.flops(_context(job)).mean()) for x in attentions_of(arch))

    passes = BACKWARD_PASSES + (2 if job.config.gradient_checkpointing is True else 1)
    if job.uses_reference and not job.precomputes_reference:
        passes += 1
    per_token = passes * forward(job.arch)
    if teacher := job.frozen_models.get("teacher_model"):
        per_token += forward(teacher.spec.arch)
    tokens = step.shape.micro_batches * step.shape.rows * step.shape.length
    in_tower = forward_attention_flops(step) * (passes if job.spec.trains_tower else 1)
    return (tokens * per_token + in_tower) / job.mesh.size


def _unknown_loops_in_words(job: Job, count: int) -> str:
    text = f"The length of {count} loop(s) depends on the data, and each is counted as one turn."
    if job.model.config.execution.expert_parallel:
        text += " Tokens reach their experts in one round if routing is even, and in more if not."
    return text
