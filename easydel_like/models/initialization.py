"""Random weights, for a model that is made from a config alone."""

from collections.abc import Iterable
from typing import Any

import flax.core
import jax
import jax.numpy as jnp
from flax.traverse_util import unflatten_dict
from jax.typing import DTypeLike

from easydel_like.models.declaration import Parameter


def random_params(
    parameters: Iterable[Parameter], key: jax.Array, dtype: DTypeLike = jnp.float32
) -> dict[str, Any]:
    """Returns a parameter tree in `dtype`. Buffers are float32."""
    flat = {
        parameter.path: _draw(parameter, key).astype(dtype if parameter.trained else jnp.float32)
        for parameter in parameters
    }
    return unflatten_dict(flat, sep="/")


def _draw(parameter: Parameter, key: jax.Array) -> jax.Array:
    def piece(key: jax.Array) -> jax.Array:
        return parameter.init(_own_key(parameter, key), parameter.piece_shape, jnp.float32)

    if not parameter.stacked:
        return piece(key)
    return jax.lax.map(piece, jax.random.split(key, len(parameter.layer_numbers)))


def _own_key(parameter: Parameter, key: jax.Array) -> jax.Array:
    """A matrix gets the key that Flax gives its module. A change would alter seeded models."""
    *modules, leaf = parameter.path.split("/")
    is_modules_matrix = parameter.is_matrix and leaf == parameter.kind
    scope = flax.core.Scope({}, rngs={"params": key})
    for name in modules if is_modules_matrix else [*modules, leaf]:
        scope = scope.push(name)
    return scope.make_rng("params")
