"""Finds tokens that a base model reserves but has never learnt, such as a chat template's.

Pre-training pushes all tokens that never occur in one direction, so their vectors end up as near
copies of each other. No adapter on the layers can then make one of them likelier than its copies.
If that token ends a turn, the model never stops.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from easydel_core.lora import Tensors
from easydel_like.assembly.spec import ModelSpec
from easydel_like.hub.weights import WeightSource
from easydel_like.models.parameters import HEAD
from easydel_like.runtime.hosts import to_host

# Both are shares of the typical distance of a vector from the table's mean. In SmolLM2-135M,
# `<|im_end|>` is 0.02 from its nearest neighbour before instruction tuning, and 0.2 after it.
COPY_WITHIN = 0.08
BLANK_BELOW = 1e-3


def untrained_tokens(
    base: WeightSource, path: str, candidates: Sequence[int], mesh: Mesh
) -> list[int]:
    """Returns the candidates whose vector in the table at `path` is blank or a near copy."""
    if not candidates:
        return []
    table = base.piece(path, None, mesh)
    is_untrained = to_host(_is_untrained(table, np.array(candidates), is_head=path == HEAD))
    return [token for token, untrained in zip(candidates, is_untrained, strict=True) if untrained]


def with_tokens_at_mean(
    trained: Tensors, tokens: Mapping[str, Sequence[int]], spec: ModelSpec, base: WeightSource
) -> Tensors:
    """Returns the trained tensors with some tokens' vectors at the mean of their table's others.

    `tokens` has the ids by the table's path. The table is trained whole, or at least in those rows.
    """
    result = dict(trained)
    for path, ids in tokens.items():
        axis = int(path == HEAD)
        is_reset = np.isin(np.arange(spec.arch.vocab_size), ids)
        mean = _mean_of_others(base.piece(path, None, spec.mesh), is_reset, axis)
        name = path
        if spec.adaptation and path in spec.adaptation.tokens:
            name = f"{path}/rows"
            is_reset = np.isin(spec.adaptation.tokens[path], ids)
            axis = 0
        reset = jax.jit(_reset, static_argnums=3, out_shardings=trained[name].sharding)
        result[name] = reset(trained[name], mean, is_reset, axis)
    return result


@partial(jax.jit, static_argnums=2)
def _mean_of_others(table: jax.Array, is_left_out: jax.Array, axis: int) -> jax.Array:
    return table.astype(jnp.float32).mean(axis, where=~jnp.expand_dims(is_left_out, 1 - axis))


def _reset(table: jax.Array, vector: jax.Array, is_reset: jax.Array, axis: int) -> jax.Array:
    vector = jnp.expand_dims(vector, axis).astype(table.dtype)
    return jnp.where(jnp.expand_dims(is_reset, 1 - axis), vector, table)


@partial(jax.jit, static_argnames="is_head")
def _is_untrained(table: jax.Array, candidates: jax.Array, is_head: bool) -> jax.Array:
    table = (table.T if is_head else table).astype(jnp.float32)  # [vocabulary, width]
    centred = table - table.mean(0)
    squares = jnp.square(centred).sum(1)
    spread = jnp.sqrt(squares.mean())

    products = jnp.matmul(centred[candidates], centred.T, precision="highest")
    squared_distances = squares[candidates, None] + squares - 2 * products
    is_itself = candidates[:, None] == jnp.arange(len(table))
    nearest = jnp.where(is_itself, jnp.inf, squared_distances).min(1)

    is_copy = nearest < jnp.square(COPY_WITHIN * spread)
    is_blank = jnp.linalg.norm(table[candidates], axis=1) < BLANK_BELOW * spread
    return is_copy | is_blank
