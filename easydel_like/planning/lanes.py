"""How many trials share a step: a rough model says what pays, and the compiler what fits."""

import math

import jax

from easydel_like.console import log, stage
from easydel_like.planning.plan import memory_limit, memory_of
from easydel_like.planning.prediction import Choice, Predictor
from easydel_like.planning.sampling import reward_model_bytes
from easydel_like.runtime.failures import is_out_of_memory
from easydel_like.runtime.reuse import reused
from easydel_like.step.shared_step import SharedStep
from easydel_like.step.train_step import TrainStep

LEAST_GAIN = 1.15  # for which a wider step is worth its memory and its compilation
MOST_LANES = 16
HEADROOM = 0.85  # an evaluation or a sampler runs beside all the lanes' states


def _obstacle(step: TrainStep) -> str | None:
    """Returns why trials with this step must take turns, if they must."""
    config = step.job.config
    if step.job.spec.adaptation is None:
        return "they train the base itself"
    if config.fsdp_offload_params or config.activation_offloading:
        return "they offload to the host"
    if config.profiler_steps:
        return "each is profiled"
    return None


def useful_lanes(step: TrainStep, trials: int, has_one_batch: bool) -> int:
    """Returns the fewest lanes that come near the best predicted time for a trial."""
    job = step.job
    skips_rows = step.shape.has_spare_rows and step.shape.micro_batches > 1
    if trials == 1 or job.mesh.size == 1 or (skips_rows and not has_one_batch):
        return 1
    config = job.config
    choice = Choice(
        config.sharding_array,
        step.shape.micro_batches,
        config.gradient_checkpointing,
        config.use_scan_mlp,
    )
    predictor = Predictor(job)
    times = {
        lanes: predictor.for_lanes(step.shape, lanes).time(choice) * math.ceil(trials / lanes)
        for lanes in range(1, min(trials, MOST_LANES) + 1)
    }
    return min(lanes for lanes, time in times.items() if time <= LEAST_GAIN * min(times.values()))


def shared_step_for(
    step: TrainStep, trials: int, has_one_batch: bool, asked: int | None
) -> tuple[SharedStep, jax.stages.Compiled] | None:
    """Compiles the widest step that pays and fits, or returns None if the trials take turns."""
    lanes = min(asked or useful_lanes(step, trials, has_one_batch), trials)
    if lanes > 1 and (obstacle := _obstacle(step)):
        log.info("%d trials take turns, since %s.", trials, obstacle)
        return None
    while lanes > 1:
        lanes = math.ceil(trials / math.ceil(trials / lanes))  # so that few lanes are empty
        shared = SharedStep(step, lanes, has_one_batch)
        if compiled := compiled_if_it_fits(shared):
            return shared, compiled
        lanes //= 2
    return None


def compiled_if_it_fits(shared: SharedStep) -> jax.stages.Compiled | None:
    return reused(("fitting", shared.program_key), lambda: _compiled_if_it_fits(shared))


def _compiled_if_it_fits(shared: SharedStep) -> jax.stages.Compiled | None:
    job = shared.step.job
    try:
        with stage(f"Compiling a step for {shared.lanes} trials"):
            compiled = shared.compile()
    except NotImplementedError as error:
        log.info("An operation of this step cannot serve several trials: %s", error)
        return None
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
    else:
        if memory_of(compiled).peak + reward_model_bytes(job) <= HEADROOM * memory_limit(job):
            return compiled
    log.info("A step for %d trials does not fit.", shared.lanes)
    return None
