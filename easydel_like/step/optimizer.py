"""The run's settings as one optax transform.

A checkpoint numbers repeated counters, such as `count.1`, in the order of the transforms here. So
that order is part of the stored format.
"""

import numpy as np
import optax

from easydel_core import optimizers
from easydel_core.errors import UserError
from easydel_core.sparsity import keep_zeros
from easydel_like.assembly.spec import ModelSpec
from easydel_like.models.parameters import EMBEDDINGS, HEAD, owner
from easydel_like.step.dials import Dials
from easydel_like.step.frozen_rows import without_frozen_rows
from easydel_like.step.job import Job

LORAPLUS_EMBEDDING_RATE = 1e-6  # PEFT's default


def optimizer_for(job: Job, dials: Dials) -> optax.GradientTransformationExtraArgs:
    """Returns clipping, the optimiser and any masks, behind a guard against NaN."""
    parts = [optimizers.clip_like_pytorch(dials.max_grad_norm)]
    if job.config.optax_transform is None:
        parts.append(_built_in(job, dials))
    else:
        parts.append(_users_own(job, dials.schedule))
    if job.spec.row_masks:  # weight decay would move them, though their gradient is 0
        parts.append(optax.stateless(lambda updates, _: without_frozen_rows(job.spec, updates)))  # type: ignore[arg-type]
    if job.spec.sparse.keys() & job.spec.stacked.keys():
        parts.append(
            keep_zeros({name: _sparse_layers(job.spec, name) for name in job.spec.stacked})
        )
    return optimizers.skip_non_finite(optax.chain(*parts))


def _sparse_layers(spec: ModelSpec, name: str) -> np.ndarray | None:
    """Returns which layers of a tensor keep their zeros, shaped to broadcast against it."""
    if name not in spec.sparse:
        return None
    layers = spec.sparse[name]
    return np.expand_dims(layers, tuple(range(layers.ndim, len(spec.parameters[name].shape))))


def _built_in(job: Job, dials: Dials) -> optax.GradientTransformation:
    config = job.config
    if config.selective_updates and config.optimizer == "adafactor":
        raise UserError(
            "selective_updates needs a moment for each element, and adafactor has none. Use adamw "
            "or lion."
        )
    of_embeddings = embedding_rates(job)
    decayed = {
        name: name not in of_embeddings and owner(name, job.spec.parameters).parameter.gets_gradient
        for name in job.spec.stacked
    }
    return optimizers.decoupled_step(
        _direction(job),
        dials.schedule,
        weight_decay=dials.weight_decay,
        rates=rate_factors(job),
        selective_updates=config.selective_updates,
        record=config.record_update_metrics,
        stacked=job.spec.stacked,
        decayed=decayed,
    )


def _direction(job: Job) -> optax.GradientTransformation:
    """Returns the transform from a gradient to the direction of the step."""
    config = job.config
    match config.optimizer:
        case "adamw":
            beta2 = 0.999 if config.adam_beta2 is None else config.adam_beta2
            return optax.scale_by_adam(config.adam_beta1, beta2, config.adam_epsilon)
        case "lion":
            beta2 = 0.99 if config.adam_beta2 is None else config.adam_beta2
            if config.record_update_metrics:
                return optimizers.record_lion_cosine(config.adam_beta1, beta2)
            return optax.scale_by_lion(config.adam_beta1, beta2)
        case "adafactor":
            return optimizers.scale_by_adafactor(job.spec.stacked)
        case "sgd":
            return optax.trace(config.momentum) if config.momentum else optax.identity()


def _users_own(job: Job, schedule: optax.Schedule) -> optax.GradientTransformation:
    config = job.config
    given = config.optax_transform
    transform = given(schedule) if callable(given) else given
    if not hasattr(transform, "update"):
        raise UserError(
            f"optimizer is {given!r}: expected a name, an optax transform, or a function that "
            "returns one."
        )
    if rates := rate_factors(job):
        transform = optax.chain(transform, optimizers.scale_each(rates))
    if config.selective_updates:
        transform = optimizers.selective(transform)
    if config.record_update_metrics:
        transform = optimizers.record_steps(transform, job.spec.stacked)
    return transform


def rate_factors(job: Job) -> dict[str, float] | None:
    """Returns each tensor's factor on the learning rate, or None if no key sets any."""
    rates = _loraplus_rates(job) | embedding_rates(job)
    return dict.fromkeys(job.spec.stacked, 1.0) | rates if rates else None


def embedding_rates(job: Job) -> dict[str, float]:
    """Returns the factor of each tensor to which `embedding_lr` or its scale applies."""
    config = job.config
    factor = config.embedding_lr_scale
    if config.embedding_lr:
        factor = config.embedding_lr / config.learning_rate
    if factor is None:
        return {}
    paths = {name: owner(name, job.spec.parameters).parameter.path for name in job.spec.stacked}
    return {name: factor for name, path in paths.items() if path in (EMBEDDINGS, HEAD)}


def _loraplus_rates(job: Job) -> dict[str, float]:
    """Returns each tensor's factor under LoRA+. As in PEFT, vectors go with the Bs."""
    config = job.config
    ratio = config.loraplus_lr_ratio
    if ratio is None:
        return {}

    def rate(name: str) -> float:
        parameter, field = owner(name, job.spec.parameters)
        if field in ("a", "b") and parameter.kind == "embedding":
            embedding_rate = config.loraplus_lr_embedding or LORAPLUS_EMBEDDING_RATE
            return embedding_rate / (config.learning_rate or 1)
        if field in ("b", "magnitude") or parameter.kind in ("scale", "bias"):
            return ratio
        return 1.0

    return {name: rate(name) for name in job.spec.stacked}
