"""Normalisation over the last axis."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from easydel_core.errors import UserError
from easydel_like.models.declaration import Role
from easydel_like.models.scope import Scope

KINDS = ("rms", "layer", "unbiased_layer", "bare_rms", "bare_layer")


@dataclasses.dataclass(frozen=True)
class Norm:
    """An RMS norm or a layer norm, computed in float32.

    Args:
        kind: `rms` and `unbiased_layer` have a scale, and `layer` a scale and a bias. The `bare_`
            kinds have no weights.
        eps: Added to the mean square.
        offset: Added to the stored scale. Gemma stores its scales less 1.
        groups: Into how many runs the features are cut, each of which is normalised apart.

    Example:
        >>> def normed(scope, x):
        ...     return Norm(eps=1e-5)(scope, "out_norm", x)
    """

    kind: Literal["rms", "layer", "unbiased_layer", "bare_rms", "bare_layer"] = "rms"
    eps: float = 1e-6
    offset: float = 0.0
    groups: int = 1

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise UserError(f"The norm {self.kind!r} is not known. Use one of {', '.join(KINDS)}.")

    def __call__(
        self, scope: Scope, name: str, x: Float[Array, "*tokens width"]
    ) -> Float[Array, "*tokens width"]:
        """Normalises `x`, with the weights of the module `name` in `scope`."""
        width = x.shape[-1]
        y = x.astype(jnp.float32)
        if self.groups > 1:
            y = y.reshape(*x.shape[:-1], self.groups, -1)
        if self.kind.endswith("layer"):
            y -= y.mean(-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.eps)
        y = y.reshape(x.shape)
        if not self.kind.startswith("bare"):
            scale = scope.child(name, own_seeds=False).weight(
                "scale",
                (width,),
                role=Role.NORM,
                init=jax.nn.initializers.constant(1 - self.offset),
                stored_as="weight",
            )
            y *= self.offset + scale.astype(jnp.float32)
        if self.kind == "layer":
            y += scope.bias(name, width)
        return y.astype(x.dtype)
