"""What to change when a job does not fit."""

import contextlib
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
    """First the changes that leave the maths as it is."""
    config, rows, mesh = job.config, job.rows_per_update, job.mesh.shape
    is_full = job.spec.adaptation is None
    remedies = [
        (
            config.gradient_checkpointing is not True,
            "gradient_checkpointing: true recomputes each layer's activations.",
        ),
        (
            job.rows_per_micro_batch > job.data_shards,
            f"global_batch_size: {rows} with gradient_accumulation_steps: {-(-rows // job.data_shards)} "
            "runs one row per device at a time.",
        ),
        (mesh["dp"] > 1, "Move dp into fsdp in sharding_array: each dp replica holds all the weights."),
        (config.attn_mechanism == "vanilla", "attn_mechanism: auto needs memory linear in the length."),
        (not config.use_scan_mlp and config.sequence_len > 2048 * mesh["sp"], "use_scan_mlp: true slices long rows."),
        (
            mesh["fsdp"] > 1 and config.sequence_len > 4096 * mesh["sp"],
            "Move part of fsdp into sp in sharding_array, which splits each row across chips.",
        ),
        (
            is_full and not config.fsdp_offload_params,
            "fsdp_offload_params: true keeps the optimiser's state on the host.",
        ),
        (True, "`easydel-like plan CONFIG --tpu SLICE --auto` searches such settings for you."),
        (job.model.dtype == "float32", "bf16: true halves activations and frozen weights."),
        (is_full, "adapter: lora drops the gradients and optimiser state of the base."),
        (
            not is_full and config.quantization_bits != 4,
            "load_in_4bit: true shrinks the frozen base to about a quarter.",
        ),
        (True, "Lower sequence_len, or use a larger slice."),
    ]
    return [remedy for applies, remedy in remedies if applies]
