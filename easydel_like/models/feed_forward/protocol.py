"""What the decoder asks of a feed-forward."""

from abc import abstractmethod
from typing import ClassVar, Protocol

from easydel_core.experts import RouterLoad
from easydel_like.models.execution import Execution
from easydel_like.models.kept import KeptValue
from easydel_like.models.scope import Hidden, Scope


class FeedForward(Protocol):
    """The part of a layer that works on each token alone, such as an MLP.

    A feed-forward is a frozen dataclass that inherits from this class, and writes `__call__`. It
    may be given any slice of the tokens, in any order. Its FLOPs are those of the matrices that it
    declares.

    Attributes:
        name: Its module's name within the layer. If empty, its weights lie in the layer itself.

    Example:
        >>> @dataclasses.dataclass(frozen=True)
        ... class SquaredRelu(FeedForward):
        ...     size: int
        ...
        ...     def __call__(self, scope, x):
        ...         hidden = jax.nn.relu(scope.linear("up_proj", x, self.size)) ** 2
        ...         return scope.linear("down_proj", hidden, x.shape[-1]), None
    """

    name: ClassVar[str] = "mlp"

    @abstractmethod
    def __call__(self, scope: Scope, x: Hidden) -> tuple[Hidden, RouterLoad | None]:
        """Declares its weights in `scope`, and transforms each token.

        Args:
            scope: Its module.
            x: The residual stream, after any norm.

        Returns:
            What to add to the residual stream, in the dtype of `x`, and its router's load, or None
            if it has no router.
        """

    @property
    def aux_loss(self) -> float | None:
        """The config's weight for its router's balance loss, or None if it has no router."""
        return None

    def kept_values(self, width: int) -> dict[str, KeptValue]:
        """Returns the values that `gradient_checkpointing` can keep: `gate`, `up` and `down`."""
        return {}

    def kernel(self, execution: Execution) -> str | None:
        """Returns the kernel that it uses on the ambient mesh, in words for a run's header."""
        return None
