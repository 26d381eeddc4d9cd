"""Holds still the rows that `unfrozen_parameters` leaves out of a trained tensor."""

import jax.numpy as jnp

from easydel_core.lora import Tensors
from easydel_like.assembly.spec import ModelSpec


def without_frozen_rows(spec: ModelSpec, changes: Tensors) -> Tensors:
    """Returns gradients or updates with 0 in each frozen row."""
    masks = spec.row_masks
    return changes | {path: jnp.where(masks[path], changes[path], 0) for path in masks}
