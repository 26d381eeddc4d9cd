"""The vision tower's part in a planned step, whose every token is taken to be an image's."""

import math

import jax.numpy as jnp

from easydel_core.lora import merge, named_weights
from easydel_like.models.mixers.attention import Attention
from easydel_like.step.flops import FlopCounter
from easydel_like.step.state import bytes_per_device
from easydel_like.step.train_step import TrainStep

NOTE = "Every token is taken to be an image's, so rows with more text need less."


def tower_figures(step: TrainStep) -> dict[str, float]:
    """Returns one device's part of the tower, or nothing if the job has none."""
    job = step.job
    if job.arch.tower is None or step.shape.images is None:
        return {}
    weights = named_weights(merge(*job.spec.abstract))
    in_tower = [x for path, x in weights.items() if job.spec.parameters[path].is_in_tower]
    tokens = _tokens(step) / job.mesh.size
    return {
        "weights_bytes": bytes_per_device(in_tower),
        "patches": math.ceil(tokens * job.arch.tower.merge**2),
        "matmul_flops": tokens * FlopCounter.of(job.spec).per_image_token,
    }


def forward_attention_flops(step: TrainStep) -> float:
    """Returns the FLOPs of one pass through the tower's attention kernels, on all devices."""
    tower = step.job.arch.tower
    if tower is None or step.shape.images is None:
        return 0
    seen = jnp.float32(min(tower.patches_in_a_tile, step.shape.images.patches))
    layers = (block.mixer for block in tower.blocks if isinstance(block.mixer, Attention))
    return _tokens(step) * tower.merge**2 * sum(float(layer.flops(seen)) for layer in layers)


def _tokens(step: TrainStep) -> int:
    room = step.shape.images
    return step.shape.micro_batches * room.shards * room.tokens if room else 0
