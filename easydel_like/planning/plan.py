"""One compilation of a job's very step, and what it says of memory and time."""

import dataclasses
import math
import os
from typing import Any

import jax
import jax.numpy as jnp

from easydel_core.errors import UserError
from easydel_like.console import stage
from easydel_like.models.architecture import attentions_of, mixers_of, mixing_flops
from easydel_like.planning.advice import advice_for
from easydel_like.planning.hlo import work_of
from easydel_like.runtime.chips import GIB, chip_of
from easydel_like.runtime.failures import bytes_needed, is_out_of_kernel_memory, is_out_of_memory
from easydel_like.step.description import kernels_in_use
from easydel_like.step.feed import BatchShape
from easydel_like.step.flops import FlopCounter
from easydel_like.step.job import Job
from easydel_like.step.state import bytes_per_device
from easydel_like.step.train_step import TrainStep

STAND_IN_STEPS = 1000  # a run's length only sets constants in the schedule
# The assumed shares of the peak rate, where the compiler gives no cycles.
KERNEL_EFFICIENCY = 0.8
ATTENTION_EFFICIENCY = 0.4
SETTINGS = (
    "sharding_array",
    "gradient_accumulation_steps",
    "gradient_checkpointing",
    "use_scan_mlp",
    "attn_mechanism",
)


@dataclasses.dataclass(frozen=True)
class Plan:
    """What the TPU compiler says of a job's train step. Bytes are per chip, and nothing was timed.

    Attributes:
      fits: Whether the step fits in a chip's memory.
      peak_hbm_bytes: The most memory that the step needs at once.
      hbm_limit_bytes: The memory that a program may use.
      settings: Keys to paste into a configuration, with `global_batch_size` in place of any
        `micro_batch_size`.
      kernels: The kernels that the step uses, in words.
      memory: The bytes of the weights, the optimiser's state, and the activations and gradients.
      estimates: `megacycles`, `collective_bytes`, `step_seconds`, `tokens_per_second` and `mfu`,
        for rows that are each one fully supervised example. Waiting on the network is left out.
        It is empty if the compiler refused the step.
      advice: What to change, if the step does not fit.
      hlo: The optimised module's text, if the step compiled.

    Example:
      >>> plan = easydel_like.plan("job.yaml", tpu="v5e-8", auto=True)
      >>> if plan.fits:
      ...     print(plan.settings)
    """

    fits: bool
    peak_hbm_bytes: int
    hbm_limit_bytes: int
    settings: dict[str, Any]
    kernels: str
    memory: dict[str, int]
    estimates: dict[str, float]
    advice: list[str]
    hlo: str = dataclasses.field(repr=False, default="")

    def to_dict(self) -> dict[str, Any]:
        """Gives the plan as `easydel-like plan --json` prints it.

        Returns:
          Every attribute but `hlo`, by name.

        Example:
          >>> json.dumps(plan.to_dict())
        """
        return {name: value for name, value in vars(self).items() if name != "hlo"}

    def __str__(self) -> str:
        verdict = "Fits" if self.fits else "Does not fit"
        peak = self.peak_hbm_bytes / GIB
        lines = [f"{verdict}: {peak:.2f} of {self.hbm_limit_bytes / GIB:.2f} GiB per chip"]
        for name, size in self.memory.items():
            if size:
                label = name.removesuffix("_bytes").replace("_", " ")
                lines.append(f"  {label:<28}{size / GIB:6.2f} GiB")
        lines.append(f"Kernels: {self.kernels}")
        if estimates := self.estimates:
            lines.append(
                f"Estimates, not timings: {estimates['step_seconds']:.2f} s a step, "
                f"{estimates['mfu']:.0%} MFU, {estimates['collective_bytes'] / GIB:.1f} GiB of "
                "collectives per chip (waiting on them is not counted)"
            )
        lines.append("Settings:")
        lines += [f"  {key}: {str(value).lower()}" for key, value in self.settings.items()]
        if self.advice:
            lines.append("To make it fit:")
            lines += [f"  - {line}" for line in self.advice]
        return "\n".join(lines)


def step_of(job: Job) -> TrainStep:
    """Returns the job's step for full rows. Unpacked data may need fewer or shorter ones."""
    shape = BatchShape.holding(
        job.rows_per_update, job.config.sequence_len, job.mesh, job.rows_per_micro_batch
    )
    return TrainStep(job, shape, job.config.max_steps or STAND_IN_STEPS)


def memory_limit(job: Job) -> int:
    """Returns the bytes that one device may use. CPU devices share the host's memory."""
    chip = chip_of(job.mesh)
    if chip and chip.hbm_bytes:
        return chip.hbm_bytes
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // jax.local_device_count()


def resident_bytes(step: TrainStep) -> dict[str, int]:
    """Returns what stays on a chip between steps."""
    state = step.abstract_state
    return {
        "frozen_weights_bytes": bytes_per_device(step.job.spec.abstract.frozen),
        "trained_weights_bytes": bytes_per_device(state.trained),
        "optimizer_bytes": bytes_per_device(state.opt_state),
    }


def compile_plan(job: Job) -> Plan:
    """Compiles the job's step. Running out of memory gives a plan that does not fit, no error."""
    step = step_of(job)
    limit = memory_limit(job)
    memory = resident_bytes(step)
    resident = sum(memory.values())
    try:
        with stage("Compiling the step"):
            compiled = step.compile()
        peak = _peak_bytes(compiled)
        hlo = compiled.as_text() or ""
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        if is_out_of_kernel_memory(error):
            raise UserError(
                "A kernel's blocks do not fit the chip's fast memory. "
                "Lower or remove block_q and block_k."
            ) from None
        peak = max(bytes_needed(error), resident, limit + 1)
        hlo = ""

    memory["activations_and_gradients_bytes"] = max(peak - resident, 0)
    memory["optimizer_on_host_bytes"] = bytes_per_device(
        step.abstract_state.opt_state, on_host=True
    )
    settings = job.config.model_dump(mode="json", include=set(SETTINGS))
    fits = peak <= limit
    return Plan(
        fits=fits,
        peak_hbm_bytes=peak,
        hbm_limit_bytes=limit,
        settings={"global_batch_size": job.rows_per_update} | settings,
        kernels=kernels_in_use(job.spec),
        memory=memory,
        estimates=_estimates(job, hlo),
        advice=[] if fits else advice_for(job),
        hlo=hlo,
    )


def _peak_bytes(compiled: jax.stages.Compiled) -> int:
    analysis = compiled.memory_analysis()
    assert analysis is not None
    if not analysis.generated_code_size_in_bytes:  # a CPU, whose peak leaves out the temporaries
        return analysis.argument_size_in_bytes + analysis.temp_size_in_bytes
    # A TPU's peak includes the state that is offloaded to the host.
    return analysis.peak_memory_in_bytes - analysis.host_argument_size_in_bytes


def _estimates(job: Job, hlo: str) -> dict[str, float]:
    """Returns a step's work and time, from the compiler's cycles and the kernels' FLOPs."""
    chip = chip_of(job.mesh)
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
