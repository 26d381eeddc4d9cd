"""One compilation of a job's very step, and what it says of memory and time."""

import os
from typing import NamedTuple

import jax

from easydel_core.errors import UserError
from easydel_like.console import stage
from easydel_like.planning import tower
from easydel_like.planning.advice import advice_for
from easydel_like.planning.estimates import estimate_step
from easydel_like.planning.result import Plan
from easydel_like.planning.sampling import PlannedSampler, full_shape, reward_model_bytes
from easydel_like.runtime.chips import chip_of
from easydel_like.runtime.failures import bytes_needed, is_out_of_kernel_memory, is_out_of_memory
from easydel_like.step.description import kernels_in_use
from easydel_like.step.job import Job
from easydel_like.step.other_weights import abstract_others
from easydel_like.step.state import bytes_per_device
from easydel_like.step.train_step import TrainStep

STAND_IN_STEPS = 1000  # a run's length only sets constants in the schedule
SETTINGS = (
    "sharding_array",
    "gradient_accumulation_steps",
    "gradient_checkpointing",
    "use_scan_mlp",
    "attn_mechanism",
)


class _Memory(NamedTuple):
    """The compiler's figures for one device, in bytes."""

    peak: int
    arguments_and_temporaries: int | None = None
    activations_on_host: int = 0


def step_of(job: Job) -> TrainStep:
    """Returns the job's step for full rows. Unpacked data may need fewer or shorter ones."""
    return TrainStep(job, full_shape(job), job.config.max_steps or STAND_IN_STEPS)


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
    others = abstract_others(step.job)
    return {
        "frozen_weights_bytes": bytes_per_device(step.job.spec.abstract.frozen),
        "trained_weights_bytes": bytes_per_device(state.trained),
        "optimizer_bytes": bytes_per_device(state.opt_state),
        "reference_weights_bytes": bytes_per_device(others.reference),
        "teacher_weights_bytes": bytes_per_device(others.teacher),
        "reward_models_bytes": reward_model_bytes(step.job),
    }


def compile_plan(job: Job) -> Plan:
    """Compiles the job's step. Running out of memory gives a plan that does not fit, no error."""
    step = step_of(job)
    limit = memory_limit(job)
    memory = resident_bytes(step)
    resident = sum(memory.values())
    sampler = None
    try:
        with stage("Compiling the step"):
            compiled = step.compile()
        needed = memory_of(compiled)
        needed = needed._replace(peak=needed.peak + memory["reward_models_bytes"])
        if job.config.is_online:
            with stage("Compiling the sampler"):
                sampler = PlannedSampler.of(job)
        hlo = compiled.as_text() or ""
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        if is_out_of_kernel_memory(error):
            raise UserError(
                "A kernel's blocks do not fit the chip's fast memory. "
                "Lower or remove block_q and block_k."
            ) from None
        needed = _Memory(max(bytes_needed(error), resident, limit + 1))
        hlo = ""

    memory["activations_and_gradients_bytes"] = max(needed.peak - resident, 0)
    memory["optimizer_on_host_bytes"] = bytes_per_device(
        step.abstract_state.opt_state, on_host=True
    )
    memory["activations_on_host_bytes"] = needed.activations_on_host
    offloaded = (
        memory["optimizer_on_host_bytes"] + step.shape.micro_batches * needed.activations_on_host
    )
    estimates = estimate_step(step, hlo, host_bytes=2 * offloaded)
    peak = needed.peak
    if sampler:
        estimates = sampler.added_to(estimates, job)
        weights = memory["frozen_weights_bytes"] + memory["trained_weights_bytes"]
        # The cache and the update's activations never exist together.
        memory["while_sampling_bytes"] = max(memory_of(x).peak for x in sampler.compiled) - weights
        peak = max(peak, resident + memory["while_sampling_bytes"])
    settings = job.config.model_dump(mode="json", include=set(SETTINGS))
    fits = peak <= limit
    return Plan(
        fits=fits,
        peak_hbm_bytes=peak,
        hbm_limit_bytes=limit,
        settings={"global_batch_size": job.rows_per_update} | settings,
        kernels=kernels_in_use(job),
        memory=memory,
        estimates=estimates.values,
        advice=[] if fits else advice_for(job),
        hlo=hlo,
        arguments_and_temporaries_bytes=needed.arguments_and_temporaries,
        limited_by=estimates.limited_by,
        notes=[*estimates.notes, *([tower.NOTE] if job.arch.tower else [])],
        tower=tower.tower_figures(step),
        decode_hlo=(sampler and sampler.compiled.decode.as_text()) or "",
    )


def memory_of(compiled: jax.stages.Compiled) -> _Memory:
    analysis = compiled.memory_analysis()
    assert analysis is not None
    both = analysis.argument_size_in_bytes + analysis.temp_size_in_bytes
    if not analysis.generated_code_size_in_bytes:  # a CPU, whose peak leaves out the temporaries
        return _Memory(both, both)
    # A TPU's peak includes what is offloaded to the host.
    on_host = analysis.host_argument_size_in_bytes + analysis.host_temp_size_in_bytes
    peak = analysis.peak_memory_in_bytes - on_host
    return _Memory(peak, both, analysis.host_temp_size_in_bytes)
