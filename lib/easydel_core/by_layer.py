"""A stack of matrices that is held as one array for each layer, for decoding on a CPU.

XLA's CPU backend copies a layer out of its stack, and then packs a matmul's right operand. For a
few tokens, both take longer than the product. Here a branch picks the layer, as the left operand.
"""

import dataclasses
import operator
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class _Matrices:
    """No tree, so that taking a layer from a tree of stacks leaves them whole."""

    transposed: list[Float[Array, "outputs inputs"]]


@struct.dataclass
class ByLayer:
    """Its only leaf numbers the layers. It serves within the trace that made it."""

    place: Int[Array, "*layers"]
    matrices: _Matrices = struct.field(pytree_node=False)

    @classmethod
    def of(cls, stack: PyTree) -> Self:
        """Takes an array or an adapted weight apart. An adapter is merged, in float32."""
        # With places that XLA cannot see, all layers share one kernel.
        places = lax.optimization_barrier([jnp.int32(n) for n in range(stack.shape[0])])
        layers = lax.optimization_barrier([_transposed_layer(stack, place) for place in places])
        return cls(jnp.arange(len(layers)), _Matrices(layers))

    def materialize(self, dtype: DTypeLike) -> Float[Array, "inputs outputs"]:
        return lax.select_n(self.place, *self.matrices.transposed).T.astype(dtype)

    def applied_to(self, x: Float[Array, "*tokens inputs"]) -> Float[Array, "*tokens outputs"]:
        """Returns `x @ matrix`."""
        branches = [partial(operator.matmul, matrix) for matrix in self.matrices.transposed]
        product = lax.switch(self.place, branches, x.reshape(-1, x.shape[-1]).T)
        return product.T.reshape(*x.shape[:-1], -1)


@jax.jit
def _transposed_layer(stack: PyTree, place: Int[Array, ""]) -> Float[Array, "outputs inputs"]:
    layer = jax.tree.map(lambda leaf: lax.dynamic_index_in_dim(leaf, place, keepdims=False), stack)
    return (layer if isinstance(layer, jax.Array) else layer.materialize()).T.astype(jnp.float32)
