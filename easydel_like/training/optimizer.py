"""The run's settings as one optax transform."""

import math

import optax

from easydel_core import optimizers
from easydel_core.errors import UserError
from easydel_core.schedules import make_schedule
from easydel_core.sparsity import keep_zeros
from easydel_like.config import RunConfig
from easydel_like.models.parameters import owner
from easydel_like.training.job import Job

LORAPLUS_EMBEDDING_RATE = 1e-6  # PEFT's default


def warmup_steps(config: RunConfig, steps: int) -> int:
    if config.warmup_ratio:
        return math.ceil(round(config.warmup_ratio * steps, 6))
    if config.warmup_steps is None and config.warmup_ratio is None:
        return 0 if config.lr_scheduler == "constant" else min(100, int(0.03 * steps))
    return config.warmup_steps or 0


def schedule_for(config: RunConfig, steps: int) -> optax.Schedule:
    holds = config.lr_scheduler == "warmup_stable_decay"
    return make_schedule(
        config.learning_rate,
        steps,
        config.decay_type if holds else config.lr_scheduler.removesuffix("_with_warmup"),
        warmup_steps=warmup_steps(config, steps),
        decay_steps=config.decay_steps or math.ceil(steps / 10) if holds else None,
        floor=config.min_lr_ratio,
    )


def optimizer_for(job: Job, schedule: optax.Schedule) -> optax.GradientTransformationExtraArgs:
    config = job.config
    parts = [optimizers.clip_like_pytorch(config.max_grad_norm)] if config.max_grad_norm else []
    parts.append(_built_in(job, schedule) if config.optax_transform is None else _users_own(job, schedule))
    sparse = {name: job.sparse.get(name) for name in job.stacked}
    if any(layers is not None for layers in sparse.values()):
        for name in job.sparse.keys() & sparse:
            layers = job.sparse[name]
            sparse[name] = layers.reshape(layers.shape + (1,) * (len(job.parameters[name].shape) - layers.ndim))
        parts.append(keep_zeros(sparse))
    return optimizers.skip_non_finite(optax.chain(*parts))


def _built_in(job: Job, schedule: optax.Schedule) -> optax.GradientTransformation:
    config = job.config
    if config.selective_updates and config.optimizer == "adafactor":
        raise UserError("selective_updates needs a moment for each element, and adafactor has none. Use adamw or lion.")
    b1, b2 = config.adam_beta1, config.adam_beta2
    lion = optimizers.record_lion_cosine if config.record_update_metrics else optax.scale_by_lion
    direction = {
        "adamw": optax.scale_by_adam(b1, 0.999 if b2 is None else b2, config.adam_epsilon),
        "lion": lion(b1, 0.99 if b2 is None else b2),
        "adafactor": optimizers.scale_by_adafactor(job.stacked),
        "sgd": optax.trace(config.momentum) if config.momentum else optax.identity(),
    }[config.optimizer]
    return optimizers.decoupled_step(
        direction,
        schedule,
        weight_decay=config.weight_decay,
        rates=_loraplus_rates(job),
        selective_updates=config.selective_updates,
        record=config.record_update_metrics,
        stacked=job.stacked,
    )


def _users_own(job: Job, schedule: optax.Schedule) -> optax.GradientTransformation:
    config, given = job.config, job.config.optax_transform
    transform = given(schedule) if callable(given) else given
    if not hasattr(transform, "update"):
        raise UserError(f"optimizer is {given!r}: expected a name, an optax transform, or a function that returns one.")
    if rates := _loraplus_rates(job):
        transform = optax.chain(transform, optimizers.scale_each(rates))
    transform = optimizers.selective(transform) if config.selective_updates else transform
    return optimizers.record_steps(transform, job.stacked) if config.record_update_metrics else transform


def _loraplus_rates(job: Job) -> dict[str, float] | None:
    """As in PEFT, vectors go with the B factors."""
    config, ratio = job.config, job.config.loraplus_lr_ratio
    if ratio is None:
        return None

    def rate(name: str) -> float:
        parameter, field = owner(name, job.parameters)
        if field in ("a", "b") and parameter.kind == "embedding":
            return (config.loraplus_lr_embedding or LORAPLUS_EMBEDDING_RATE) / (config.learning_rate or 1)
        return ratio if field in ("b", "magnitude") or parameter.kind in ("scale", "bias") else 1.0

    return {name: rate(name) for name in job.stacked}
