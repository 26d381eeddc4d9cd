"""Metrics that are not quite means."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from easydel_like.objectives.protocol import Mean


@struct.dataclass
class Greatest(Mean):
    """The greatest value of an update, in `total`. Its weight is 1."""

    def joined(self) -> Self:
        return jax.tree.map(lambda parts: parts.max(0), self)

    def neutral(self) -> Self:
        return jax.tree.map(lambda _: jnp.float32(-jnp.inf), self)


@struct.dataclass
class Least(Mean):
    """The least value of an update, in `total`. Its weight is 1."""

    def joined(self) -> Self:
        return jax.tree.map(lambda parts: parts.min(0), self)

    def neutral(self) -> Self:
        return jax.tree.map(lambda _: jnp.float32(jnp.inf), self)


@struct.dataclass
class Occasional(Mean):
    """A mean over rows of a kind that an update may lack. It is then not logged."""
