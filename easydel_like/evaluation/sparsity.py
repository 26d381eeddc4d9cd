"""How sparse a model's weights are."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from easydel_core.lora import Tree, Weight, as_array, named_weights
from easydel_core.sparsity import is_two_of_four
from easydel_like.assembly.spec import ModelSpec
from easydel_like.reporting.callback import Record

TWO_OF_FOUR_SHARE = 0.8  # of the projections, as in llm-compressor


class _Zeros(NamedTuple):
    share: jax.Array
    is_two_of_four: jax.Array


@jax.jit
def _zeros_of(weight: Weight) -> _Zeros:
    array = as_array(weight, jnp.float32)
    is_structured = is_two_of_four(array).all() if array.ndim > 1 else jnp.array(False)
    return _Zeros((array == 0).mean(), is_structured)


def sparsity_record(spec: ModelSpec, params: Tree) -> Record:
    """Returns the share of exact zeros in all weights and in each matrix, with adapters merged."""
    weights = named_weights(params)
    per_matrix = {}
    zero_count = 0.0
    is_structured = []
    for path, parameter in spec.parameters.items():
        for layer in parameter.layers:
            zeros = jax.device_get(_zeros_of(parameter.piece_of(weights[path], layer)))
            zero_count += float(zeros.share) * parameter.size / len(parameter.layers)
            if parameter.is_matrix:
                per_matrix[f"sparsity/{parameter.name(layer)}"] = float(zeros.share)
            if parameter.is_projection:
                is_structured.append(zeros.is_two_of_four)
    size = sum(parameter.size for parameter in spec.parameters.values())
    structure = "2:4" if np.mean(is_structured) > TWO_OF_FOUR_SHARE else "unstructured"
    return {"sparsity": zero_count / size, "sparsity_structure": structure} | per_matrix
