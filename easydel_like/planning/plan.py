"""One compilation of a job's very step, and what it says of memory and time."""

import dataclasses
import math
import os
import re
from typing import Any

import jax
import jax.numpy as jnp

from easydel_core.errors import UserError
from easydel_like.console import stage
from easydel_like.models.architecture import attentions_of, mixers_of, mixing_flops
from easydel_like.planning.advice import advice_for
from easydel_like.planning.hlo import work_of
from easydel_like.runtime.chips import GIB, chip_of
from easydel_like.runtime.failures import is_out_of_kernel_memory, is_out_of_memory
from easydel_like.step.description import kernels_in_use
from easydel_like.step.feed import BatchShape
from easydel_like.step.flops import FlopCounter
from easydel_like.step.job import Job
from easydel_like.step.state import bytes_per_device
from easydel_like.step.train_step import TrainStep

STAND_IN_STEPS = 1000  # a run's length only sets constants in the schedule
KERNEL_EFFICIENCY, ATTENTION_EFFICIENCY = 0.8, 0.4  # assumed shares of the peak, where the compiler gives no cycles
SETTINGS = ("sharding_array", "gradient_accumulation_steps", "gradient_checkpointing", "use_scan_mlp", "attn_mechanism")
UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


@dataclasses.dataclass(frozen=True)
class Plan:
    """Bytes are per chip. Everything comes from the compiler; nothing was timed."""

    fits: bool
    peak_hbm_bytes: int
    hbm_limit_bytes: int
    settings: dict[str, Any]
    """Keys to paste into a configuration, with `global_batch_size` in place of any `micro_batch_size`."""
    kernels: str
    memory: dict[str, int]
    estimates: dict[str, float]
    """For rows that are each one fully supervised example. Waiting on the network is left out."""
    advice: list[str]
    hlo: str = dataclasses.field(repr=False, default="")

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "hlo"}

    def __str__(self) -> str:
        verdict = "Fits" if self.fits else "Does not fit"
        lines = [f"{verdict}: {self.peak_hbm_bytes / GIB:.2f} of {self.hbm_limit_bytes / GIB:.2f} GiB per chip"]
        lines += [
            f"  {name.removesuffix('_bytes').replace('_', ' '):<28}{size / GIB:6.2f} GiB"
            for name, size in self.memory.items()
            if size
        ]
        lines.append(f"Kernels: {self.kernels}")
        if figures := self.estimates:
            lines.append(
                f"Estimates, not timings: {figures['step_seconds']:.2f} s a step, {figures['mfu']:.0%} MFU, "
                f"{figures['collective_bytes'] / GIB:.1f} GiB of collectives per chip (waiting on them is not counted)"
            )
        lines += ["Settings:", *(f"  {key}: {str(value).lower()}" for key, value in self.settings.items())]
        return "\n".join(lines + ["To make it fit:"] * bool(self.advice) + [f"  - {line}" for line in self.advice])


def step_of(job: Job) -> TrainStep:
    """With full rows. Unpacked data may need fewer or shorter ones."""
    shape = BatchShape.holding(job.rows_per_update, job.config.sequence_len, job.mesh, job.rows_per_micro_batch)
    return TrainStep(job, shape, job.config.max_steps or STAND_IN_STEPS)


def memory_limit(job: Job) -> int:
    chip = chip_of(job.mesh)
    if chip and chip.hbm_bytes:
        return chip.hbm_bytes
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // jax.local_device_count()


def resident_bytes(step: TrainStep) -> dict[str, int]:
    """What stays on a chip between steps."""
    state = step.abstract_state
    return {
        "frozen_weights_bytes": bytes_per_device(step.job.spec.abstract.frozen),
        "trained_weights_bytes": bytes_per_device(state.trained),
        "optimizer_bytes": bytes_per_device(state.opt_state),
    }


def compile_plan(job: Job) -> Plan:
    step, limit, hlo = step_of(job), memory_limit(job), ""
    memory = resident_bytes(step)
    try:
        with stage("Compiling the step"):
            compiled = step.compile()
        peak, hlo = _peak_bytes(compiled.memory_analysis()), compiled.as_text() or ""
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        if is_out_of_kernel_memory(error):
            raise UserError(
                "A kernel's blocks do not fit the chip's fast memory. Lower or remove block_q and block_k."
            ) from None
        used = re.search(r"(?:Used|temporaries \(|Allocation \(size=) ?([\d.]+)([KMGT]?)", str(error))
        peak = max(int(float(used[1]) * UNITS.get(used[2], 1)) if used else 0, sum(memory.values()), limit + 1)
    memory["activations_and_gradients_bytes"] = max(peak - sum(memory.values()), 0)
    memory["optimizer_on_host_bytes"] = bytes_per_device(step.abstract_state.opt_state, on_host=True)
    settings = {"global_batch_size": job.rows_per_update} | job.config.model_dump(mode="json", include=set(SETTINGS))
    advice = [] if peak <= limit else advice_for(job)
    return Plan(peak <= limit, peak, limit, settings, kernels_in_use(job.spec), memory, _estimates(step, hlo), advice, hlo)


def _peak_bytes(analysis: Any) -> int:
    if not analysis.generated_code_size_in_bytes:  # a CPU's compiler leaves its temporaries out of the peak
        return analysis.argument_size_in_bytes + analysis.temp_size_in_bytes
    return analysis.peak_memory_in_bytes - analysis.host_argument_size_in_bytes  # it counts offloaded state too


def _estimates(step: TrainStep, hlo: str) -> dict[str, float]:
    job, chip = step.job, chip_of(step.job.mesh)
    if not hlo or chip is None or chip.flops_per_cycle is None:
        return {}
    work = work_of(hlo)
    tokens = job.rows_per_update * job.config.sequence_len
    context = jnp.arange(1.0, job.config.sequence_len + 1)
    mixing = tokens * float(mixing_flops(job.arch, context).mean())
    flops = FlopCounter.of(job.spec)

    # The compiler's cycles leave out the attention kernels. The backward ones form the scores twice
    # more, and a recomputed layer runs the forward one again.
    layers = mixers_of(job.arch)
    forward = sum(layers[x] * float(x.flops(context).mean()) for x in attentions_of(job.arch))
    forward_passes = 5.5 if job.config.gradient_checkpointing is True else 4.5
    attention = tokens * forward * forward_passes / job.mesh.size
    cycles = work.cycles + work.kernel_flops / KERNEL_EFFICIENCY / chip.flops_per_cycle
    seconds = (cycles * chip.flops_per_cycle + attention / ATTENTION_EFFICIENCY) / chip.peak_flops
    return {
        "megacycles": cycles / 1e6,
        "collective_bytes": math.ceil(work.collective_bytes),
        "step_seconds": seconds,
        "tokens_per_second": tokens / seconds,
        "mfu": flops(tokens, tokens, mixing) / seconds / (chip.peak_flops * job.mesh.size),
    }
