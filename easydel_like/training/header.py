"""What a run says about itself before it starts."""

import jax

from easydel_core.errors import some_of
from easydel_core.lora import named_weights
from easydel_core.mesh import MESH_AXES
from easydel_like.console import log
from easydel_like.data import Batches, PreparedData
from easydel_like.hub.writing import to_host
from easydel_like.models.parameters import EMBEDDINGS, HEAD
from easydel_like.training.exporting import MASKED_ADAPTER
from easydel_like.training.job import Job
from easydel_like.training.step import TrainStep
from easydel_like.training.tuned import TunedModel

UNTRAINED_BELOW = 1e-3  # of the mean row's norm


def parameter_counts(job: Job) -> tuple[int, int]:
    """Trained and frozen."""
    whole = sum(job.parameters[path].size for path, form in job.forms.items() if form.trained)
    return whole + sum(map(job.adapter_size, job.parameters)), sum(p.size for p in job.parameters.values()) - whole


def kernels_in_use(job: Job) -> str:
    execution = job.model.config.execution
    with jax.set_mesh(job.mesh):
        pallas = "Pallas" if job.mesh.devices.flat[0].platform == "tpu" else "Pallas, interpreted"
        attention = execution.attention_kernel(job.arch.attention_dropout > 0)
        how = "XLA" if attention.mechanism == "vanilla" else pallas if attention.pallas else "blockwise XLA"
        parts = [
            f"{attention.mechanism} attention ({how})",
            f"fused loss ({pallas if execution.pallas_loss else 'chunked XLA'})",
        ]
        parts += [f"experts ({f'gmm, {pallas}' if execution.pallas else 'XLA'})"] * bool(job.arch.experts)
    return ", ".join(parts)


def header(step: TrainStep, data: PreparedData, batches: Batches) -> dict[str, str]:
    job, config, shape = step.job, step.job.config, step.shape
    trained, frozen = parameter_counts(job)
    mesh = ", ".join(f"{name}={job.mesh.shape[name]}" for name in MESH_AXES)
    bits = f" in {config.quantization_bits} bits" if config.quantization_bits else ""
    devices = f"{job.mesh.size} × {job.mesh.devices.flat[0].device_kind} on {jax.process_count()} host(s)"
    batch = f"{job.rows_per_update} {'packed rows' if config.sample_packing else 'examples'}"
    return {
        "Devices": f"{devices}; mesh {mesh}",
        "Model": f"{config.base_model or 'in memory'} ({job.model.config.model_type}), computed in {job.model.dtype}",
        "Parameters": f"{trained:,} trained, {frozen:,} frozen{bits}",
        "Batch": f"effective batch {batch}, run as {shape.passes} × {shape.rows} rows of {shape.length} tokens; "
        f"{step.total_steps} updates, {batches.steps_per_epoch} an epoch",
        "Kernels": kernels_in_use(job),
        "Data": f"{data.counts.summary()}; rows {batches.efficiency:.0%} full",
    }


def warn_of_waste(step: TrainStep) -> None:
    job, config = step.job, step.job.config
    multiple = job.data_shards * int(config.gradient_accumulation_steps)
    if job.rows_per_update % multiple:
        log.warning(
            "global_batch_size %d does not divide over %d data-parallel device(s) and %s pass(es), so weightless rows "
            "fill the rest. A multiple of %d wastes nothing.",
            *(job.rows_per_update, job.data_shards, config.gradient_accumulation_steps, multiple),
        )
    if job.arch.heads % job.mesh.shape["tp"]:
        divisors = [size for size in range(1, job.arch.heads + 1) if job.arch.heads % size == 0]
        log.warning(
            "tp does not divide the %d heads, so attention is replicated over it. %s do.", job.arch.heads, divisors
        )
    if config.fsdp_offload_params and not step.offloads:
        log.info("No effect here: fsdp_offload_params (optimiser state is offloaded on a TPU only).")
    if job.adaptation and job.sparse.keys() & job.adaptation.ranks and not config.merge_lora:
        log.warning(MASKED_ADAPTER)


def warn_of_untrained_tokens(tuned: TunedModel, data: PreparedData) -> None:
    """A base model may reserve a chat template's tokens without ever having learnt them."""
    job, tokenizer = tuned.job, tuned.tokenizer
    used = sorted(data.train.used(tokenizer.get_added_vocab().values())) if tokenizer is not None else []
    weights, blank = named_weights(tuned.params), set()
    for path in (EMBEDDINGS, HEAD) if used and job.adaptation else ():
        if path in weights and not job.forms[path].trained and not job.adapter_size(path):
            norms = to_host(jax.jit(_row_norms, static_argnums=1)(weights[path], int(path == EMBEDDINGS)))
            blank |= {token for token in used if norms[token] < UNTRAINED_BELOW * norms.mean()}
    if blank:
        tables = [job.parameters[EMBEDDINGS].module(None).rpartition(".")[2], "lm_head"]
        log.warning(
            "The data uses %s, whose embeddings are untrained and frozen, so the model cannot learn to read or write "
            "them. Train them with lora_modules_to_save: [%s].",
            some_of(tokenizer.convert_ids_to_tokens(sorted(blank))),
            ", ".join(tables),
        )


def _row_norms(table: jax.Array, axis: int) -> jax.Array:
    return jax.numpy.linalg.norm(table.astype("float32"), axis=axis)
