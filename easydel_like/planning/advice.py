"""What to change when a job does not fit."""

import contextlib
import math
from collections.abc import Iterator

import jax

from easydel_core.errors import UserError
from easydel_like.runtime.failures import is_out_of_memory
from easydel_like.step.job import Job


@contextlib.contextmanager
def advising(job: Job) -> Iterator[None]:
    """Turns running out of memory into an error that says what to change."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not is_out_of_memory(error):
            raise
        cause = str(error).splitlines()[0][:200]
        advice = "".join(f"\n  - {line}" for line in advice_for(job))
        raise UserError(f"Out of memory: {cause}\nTo make it fit:{advice}") from None


def advice_for(job: Job) -> list[str]:
    """Lists ways to need less memory, starting with those that leave the maths as it is."""
    return [*_same_maths(job), *_other_maths(job)]


def _same_maths(job: Job) -> Iterator[str]:
    config = job.config
    mesh = job.mesh.shape
    if config.is_online:
        yield "A lower decode_batch_size makes the sampler's cache smaller."
    if config.gradient_checkpointing is not True:
        yield "gradient_checkpointing: true recomputes each layer's activations."
    if job.rows_per_micro_batch > job.data_shards:
        micro_batches = math.ceil(job.rows_per_update / job.data_shards)
        yield (
            f"global_batch_size: {job.rows_per_update} with gradient_accumulation_steps: "
            f"{micro_batches} runs one row per device at a time."
        )
    if mesh["dp"] > 1:
        yield "Move dp into fsdp in sharding_array: each dp replica holds all the weights."
    if config.attn_mechanism == "vanilla":
        yield "attn_mechanism: auto needs memory linear in the length."
    if not config.use_scan_mlp and config.sequence_len > 2048 * mesh["sp"]:
        yield "use_scan_mlp: true slices long rows."
    if mesh["fsdp"] > 1 and config.sequence_len > 4096 * mesh["sp"]:
        yield "Move part of fsdp into sp in sharding_array, which splits each row across chips."
    if job.spec.adaptation is None and not config.fsdp_offload_params:
        yield "fsdp_offload_params: true keeps the optimiser's state on the host."
    if not config.activation_offloading:
        yield "activation_offloading: true keeps what the layers save on the host."
    yield "`easydel-like plan CONFIG --tpu SLICE --auto` searches such settings for you."


def _other_maths(job: Job) -> Iterator[str]:
    if job.model.dtype == "float32":
        yield "bf16: true halves activations and frozen weights."
    if job.spec.adaptation is None:
        yield "adapter: lora drops the gradients and optimiser state of the base."
    elif job.config.quantization_bits != 4:
        yield "load_in_4bit: true shrinks the frozen base to about a quarter."
    yield "Lower sequence_len, or use a larger slice."
