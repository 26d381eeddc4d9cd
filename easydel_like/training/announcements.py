"""What a run says about itself as it starts, and as it stops early."""

import jax

from easydel_core.mesh import MESH_AXES, round_up
from easydel_like.assembly import first_weights
from easydel_like.console import log, note_no_effect
from easydel_like.methods import NAMES
from easydel_like.models.architecture import attention_heads
from easydel_like.outputs.manifest import objective_name
from easydel_like.outputs.run_folder import RunFolder
from easydel_like.rl.rollouts import Rollouts
from easydel_like.runtime.chips import chip_of
from easydel_like.runtime.interruption import Stop
from easydel_like.step.description import kernels_in_use
from easydel_like.step.job import Job
from easydel_like.step.optimizer import embedding_rates
from easydel_like.step.train_step import TrainStep
from easydel_like.training.decisions import Progress
from easydel_like.training.setup import Setup
from easydel_like.training.trained_tensors import trained_tensors


def announce_start(setup: Setup) -> dict[str, str]:
    """Prints the run's header and any warnings of waste, and returns the header by title."""
    header = _header(setup)
    log.info("\n".join(f"{title + ':':<12}{line}" for title, line in header.items()))
    if setup.job.config.unfrozen_parameters:
        names = trained_tensors(setup.job.spec)
        log.info("\n  ".join(["unfrozen_parameters leaves these to be trained:", *names]))
    if setup.data.train.has_weights and type(setup.job.objective) not in NAMES:
        log.info("The data has weights. They count only where the objective reads batch.weights.")
    _warn_of_waste(setup.step)
    return header


def _header(setup: Setup) -> dict[str, str]:
    job = setup.job
    config = job.config
    shape = setup.step.shape
    counts = job.spec.parameter_counts
    kind = job.mesh.devices.flat[0].device_kind
    mesh = ", ".join(f"{name}={job.mesh.shape[name]}" for name in MESH_AXES)
    name = config.base_model or "in memory"
    bits = f" in {config.quantization_bits} bits" if config.quantization_bits else ""
    if config.int8_matmul:
        bits = ", with int8 matmuls"
    bound = "at most " if shape.has_spare_rows and shape.micro_batches > 1 else ""
    unit = "pairs" if _has_pairs(job) else "examples"
    if config.sample_packing:
        unit = "packed rows"
    fullness = f"rows {setup.batches.efficiency:.0%} full"
    if config.is_online:
        unit = "completions"
        fullness = "the model writes the answers"
    streamed = "a stream, whose first block has " if setup.data.stream else ""
    return {
        "Devices": f"{job.mesh.size} × {kind} on {jax.process_count()} host(s); mesh {mesh}",
        "Model": f"{name} ({job.model.config.model_type}), computed in {job.model.dtype}",
        "Parameters": f"{counts.trained:,} trained, {counts.frozen:,} frozen{bits}",
        **({"Images": _images_line(setup.step)} if job.arch.tower else {}),
        **_objective_lines(job, setup.batches.common_prefix),
        "Batch": (
            f"effective batch {job.rows_per_update} {unit}, run as {bound}{shape.micro_batches} × "
            f"{shape.rows} rows of {shape.length} tokens; {setup.step.total_steps} updates, "
            f"{setup.batches.steps_per_epoch} an epoch"
        ),
        **({"Sampling": _sampling_line(setup.rollouts)} if setup.rollouts else {}),
        "Kernels": kernels_in_use(job),
        "Data": f"{streamed}{setup.data.counts.summary()}; {fullness}",
    }


def _images_line(step: TrainStep) -> str:
    state = "trained" if step.job.spec.trains_tower else "frozen"
    room = step.shape.images
    if room is None:
        return "the training data has none, so the vision tower does not change"
    return f"the vision tower is {state}, and reads up to {room.patches:,} patches on a data shard"


def _has_pairs(job: Job) -> bool:
    return job.layout.has_prompt and job.layout.size == 2


def _sampling_line(rollouts: Rollouts) -> str:
    size = rollouts.size
    sampler = rollouts.sampler
    return (
        f"{size.prompts} prompts × {size.samples} completions of up to "
        f"{sampler.sampling.max_new_tokens} tokens, {sampler.programs.rows} at once, for every "
        f"{size.steps} update(s)"
    )


def _objective_lines(job: Job, common_prefix: int) -> dict[str, str]:
    """Returns what the header says of the objective, and of any other models."""
    config = job.config
    lines = {"Objective": objective_name(job.objective)}
    if config.rl and config.rl != config.method:
        lines["Objective"] += f" ({config.rl})"
    if common_prefix:
        lines["Objective"] += (
            f"; the {common_prefix} tokens that open every prompt are computed once a row"
        )
    elif job.shares_prompts:
        lines["Objective"] += (
            f"; a {'pair' if _has_pairs(job) else 'group'}'s prompt is computed once"
        )
    elif job.has_several_answers:
        lines["Objective"] += f"; each answer repeats its prompt, since {job.obstacle_to_sharing}"
    if job.uses_reference:
        lines["Reference"] = config.ref_model or "the run's first weights"
        if not config.ref_model and not first_weights.abstract(job.spec):
            lines["Reference"] = "the same weights, with the adapter off"
        if job.precomputes_reference:
            lines["Reference"] += "; its scores are precomputed"
    if teacher := job.frozen_models.get("teacher_model"):
        bits = (
            f", in {teacher.spec.quantization_bits} bits" if teacher.spec.quantization_bits else ""
        )
        lines["Teacher"] = f"{config.teacher_model} ({teacher.spec.model.config.model_type}){bits}"
    return lines


def _warn_of_waste(step: TrainStep) -> None:
    job = step.job
    config = job.config
    multiple = job.data_shards * config.gradient_accumulation_steps
    if job.rows_per_update % multiple:
        log.warning(
            "global_batch_size %d does not divide over %d data-parallel device(s) and %d "
            "micro-batch(es), so weightless rows fill the rest. A multiple of %d wastes nothing.",
            job.rows_per_update,
            job.data_shards,
            config.gradient_accumulation_steps,
            multiple,
        )
    longest_row = round_up(config.sequence_len, 2 * job.mesh.shape["sp"])
    if job.layout.has_several_answers and config.sample_packing and step.shape.length > longest_row:
        log.warning(
            "The longest pair does not fit a row of sequence_len, so rows have %d tokens. Give "
            "`plan` that as sequence_len.",
            step.shape.length,
        )
    heads = attention_heads(job.arch)
    if heads % job.mesh.shape["tp"]:
        divisors = [size for size in range(1, heads + 1) if heads % size == 0]
        log.warning(
            "tp does not divide the %d heads, so attention is replicated over it. %s do.",
            heads,
            divisors,
        )
    if config.fsdp_offload_params and not step.updater.offloads:
        note_no_effect(["fsdp_offload_params (optimiser state is offloaded on a TPU only)"])
    if config.neftune_noise_alpha and not job.has_dropout:
        note_no_effect(["neftune_noise_alpha (to use it, set disable_dropout: false)"])
    for key in ("embedding_lr", "embedding_lr_scale"):
        if getattr(config, key) and not embedding_rates(job):
            note_no_effect([f"{key} (neither the embeddings nor the head is trained)"])
    chip = chip_of(job.mesh)
    if config.activation_offloading and chip is None:
        note_no_effect(["activation_offloading (activations are offloaded on a TPU only)"])
    if config.int8_matmul and chip is not None and chip.name == "v4":
        log.warning("A v4 multiplies no faster in 8 bits, so int8_matmul only saves memory on it.")
    if config.int8_matmul and any(parameter.experts for parameter in job.spec.parameters.values()):
        log.info("int8_matmul leaves the routed experts as they are.")


def announce_stop(stop: Stop, progress: Progress, folder: RunFolder) -> None:
    """Says why the run ends before its last step, and how to go on."""
    cause = "training_time" if stop == Stop.TIME_LIMIT else stop.name
    if stop <= Stop.PAUSED:
        log.info("Stopped at step %d: %s.", progress.step, cause.lower().replace("_", " "))
        return
    if not progress.step:
        log.warning("Stopped by %s before the first update.", cause)
        return
    if not folder.keeps_checkpoints:
        log.warning(
            "Stopped by %s at step %d. There can be no checkpoint, so the weights are exported.",
            cause,
            progress.step,
        )
        return
    key = "auto_resume_from_checkpoints: true"
    if folder.config.resume_from_checkpoint:  # it would win over the newest
        key = f"resume_from_checkpoint: {progress.checkpoint}"
    log.warning(
        "Stopped by %s at step %d, and saved %s. To go on, run again with %s.",
        cause,
        progress.step,
        progress.checkpoint,
        key,
    )
