"""Attention to the keys and values of an earlier layer."""

import dataclasses

from jax.typing import DTypeLike

from easydel_core.token_ring import TokenRing
from easydel_like.models.mixers.attention import Attention
from easydel_like.models.scope import Hidden, Scope


@dataclasses.dataclass(frozen=True)
class SharedKeyAttention(Attention):
    """Attention that projects only its queries, and has no cache of its own.

    Args:
        source: It attends to the keys and values of the last earlier layer whose `shared_as` is
            this name.

    Example:
        >>> first = Attention(heads=8, kv_heads=2, head_dim=64, shared_as="keys")
        >>> later = SharedKeyAttention(heads=8, kv_heads=2, head_dim=64, source="keys")
    """

    source: str = dataclasses.field(kw_only=True)

    @property
    def input_sizes(self) -> dict[str, int]:
        return {"q_proj": super().input_sizes["q_proj"]}

    def __call__(self, scope: Scope, x: Hidden, cache: TokenRing | None) -> tuple[Hidden, None]:
        queries, gate = self.queries_and_gate(scope, x, self.input_projections(scope, x)["q_proj"])
        queries = self.rotated(scope, queries, self.query_scale(scope))
        mixed = self.attend(scope, queries, scope.shared[self.source])
        return self.output(scope, mixed, x.shape[-1], gate), None

    def init_cache(self, batch: int, capacity: int, width: int, dtype: DTypeLike) -> None:
        return None
