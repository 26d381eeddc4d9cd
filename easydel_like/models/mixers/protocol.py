"""What the decoder asks of a mixer."""

from abc import abstractmethod
from typing import ClassVar, Protocol, Self

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from easydel_like.models.execution import Execution
from easydel_like.models.kept import KeptValue
from easydel_like.models.scope import Hidden, Scope
from easydel_like.models.tokens import Tokens


class Mixer(Protocol):
    """The part of a layer that moves information between tokens, such as attention.

    A mixer is a frozen dataclass that inherits from this class, and writes `__call__` and
    `init_cache`. A row may hold several examples and padding, so nothing may reach a token from
    before the last place where `scope.tokens.position` is 0.

    Attributes:
        name: Its module's name within the layer.
        allows_reordering: Whether it is still right when a row's tokens come in any order, as ring
            attention would like. If any mixer says no, the whole model keeps them in order.

    Example:
        >>> @dataclasses.dataclass(frozen=True)
        ... class PreviousToken(Mixer):
        ...     def __call__(self, scope, x, cache):
        ...         first = jnp.zeros_like(x[:, :1]) if cache is None else cache
        ...         previous = jnp.concatenate([first, x[:, :-1]], axis=1)
        ...         previous *= scope.tokens.position[..., None] > 0
        ...         y = scope.linear("out_proj", previous, x.shape[-1])
        ...         return y, None if cache is None else x[:, -1:]
        ...
        ...     def init_cache(self, batch, capacity, width, dtype):
        ...         return jnp.zeros((batch, 1, width), dtype)
    """

    name: ClassVar[str] = "mixer"
    allows_reordering: ClassVar[bool] = False

    @abstractmethod
    def __call__(self, scope: Scope, x: Hidden, cache: PyTree) -> tuple[Hidden, PyTree]:
        """Declares its weights in `scope`, and mixes the tokens.

        Args:
            scope: Its module.
            x: The layer's input, after any norm.
            cache: None in training. Generation first passes the prompts, padded on the left, with
                the result of `init_cache`, and then one token at a time. Rows then have lengths
                of their own, which `scope.tokens.position` gives.

        Returns:
            What to add to the residual stream, in the dtype of `x`, and the cache after these
            tokens, which is None if it was None.
        """

    @abstractmethod
    def init_cache(self, batch: int, capacity: int, width: int, dtype: DTypeLike) -> PyTree:
        """Returns one layer's empty cache: any tree of arrays whose first axis is the rows.

        Args:
            batch: The number of rows.
            capacity: The most tokens that a row will have.
            width: The model's hidden size.
            dtype: The dtype in which the model computes.
        """

    @property
    def shares(self) -> tuple[str, ...]:
        """The names in `scope.shared` that it sets, for later layers to read."""
        return ()

    @property
    def allows_shared_prompts(self) -> bool:
        """Whether it heeds `scope.tokens.gap`. If any mixer does not, each answer has a prompt."""
        return False

    def stacked_with(self, other: "Mixer") -> Self | None:
        """Returns a mixer that can run both layers, or None if they need stacks of their own.

        What differs between the two must then reach `__call__` through `values`.
        """
        return self if self == other else None

    def values(self, own: Self, tokens: Tokens) -> PyTree:
        """Returns arrays that need no weights, such as RoPE tables, to become `scope.values`.

        They are made once, outside the loop over layers. `self` is the stack's mixer and `own` is
        one layer's. The result must have the same shapes for every layer of the stack.
        """
        return None

    def flops(self, context: Float[Array, "*tokens"]) -> Float[Array, "*tokens"]:
        """Returns each token's forward FLOPs, apart from those of linear modules.

        `context` counts the tokens of its example up to and including itself.
        """
        return jnp.zeros_like(context)

    def kept_values(self, width: int, length: int) -> dict[str, KeptValue]:
        """Returns the values that `gradient_checkpointing` can keep, for rows of `length` tokens.

        The names are `qkv` for the input projections, `attention` for the mixed values and
        `attention_output` for the output projection.
        """
        return {}

    def kernel(self, execution: Execution) -> str | None:
        """Returns the kernel that it uses on the ambient mesh, in words for a run's header."""
        return None
