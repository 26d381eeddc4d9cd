"""Gemma 4's layer, and the input of its own that each layer may get from the tokens."""

import dataclasses

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import PyTree

from easydel_core.mesh import constrain
from easydel_core.projection import lookup
from easydel_like.models.activations import activation_named
from easydel_like.models.block import Block, BlockOutput
from easydel_like.models.indexing import at_place
from easydel_like.models.norm import Norm
from easydel_like.models.scope import Hidden, Scope

SHARED_AS = "layer_inputs"


@dataclasses.dataclass(frozen=True)
class LayerInputs:
    """A narrow vector for each token and layer, which gates a third branch of that layer.

    It is the sum of a row of a second embedding table and a projection of the first embedding.
    Calling this makes them all, so it serves as `Architecture.after_embedding`.

    Args:
        layers: The number of layers.
        size: The width of one layer's vector.
        vocab_size: The rows of the second table.
        padding_id: The token whose row gets no gradient.
        norm: The norm of the projection, and of each branch's result.
        activation: The activation in each branch.
    """

    layers: int
    size: int
    vocab_size: int
    padding_id: int | None
    norm: Norm
    activation: str

    def __call__(self, scope: Scope, x: Hidden) -> Hidden:
        def by_layer(joined: Hidden) -> jax.Array:
            apart = rearrange(joined, "b l (layers size) -> layers b l size", size=self.size)
            return constrain(apart, (None, "batch", "length", None))

        width = self.layers * self.size
        table = scope.table("embed_tokens_per_layer", self.vocab_size, width)
        rows = lookup(table, scope.tokens.ids, x.dtype, self.padding_id)
        rows *= jnp.asarray(self.size**0.5, x.dtype)
        projected = scope.linear("per_layer_model_projection", x, width) * x.shape[-1] ** -0.5
        projected = self.norm(scope, "per_layer_projection_norm", by_layer(projected))
        scope.shared[SHARED_AS] = (projected + by_layer(rows)) * 2**-0.5
        return x

    def branch(self, scope: Scope, x: Hidden) -> Hidden:
        """Returns what the layer of `scope` adds to its residual stream `x`."""
        own = at_place(scope.shared[SHARED_AS], scope.layer_number)
        gate = activation_named(self.activation)(scope.linear("per_layer_input_gate", x, self.size))
        y = scope.linear("per_layer_projection", gate * own, x.shape[-1], axes=(None, "embed"))
        return self.norm(scope, "post_per_layer_input_norm", y)


@dataclasses.dataclass(frozen=True)
class ScaledBlock(Block):
    """A layer whose whole output is multiplied by the buffer `layer_scalar`.

    Args:
        layer_inputs: If given, their branch follows the feed-forward.
    """

    layer_inputs: LayerInputs | None = dataclasses.field(default=None, kw_only=True)

    def __call__(self, scope: Scope, x: Hidden, cache: PyTree) -> BlockOutput:
        x, cache, load = super().__call__(scope, x, cache)
        if self.layer_inputs is not None:
            x += self.layer_inputs.branch(scope, x)
        scalar = scope.weight("layer_scalar", (1,), init=jax.nn.initializers.ones, trained=False)
        return BlockOutput((x * scalar).astype(x.dtype), cache, load)
