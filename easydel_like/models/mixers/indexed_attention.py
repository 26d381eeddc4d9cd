"""Attention over the keys that an indexer chooses for each query."""

import dataclasses
from abc import abstractmethod
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from easydel_core.attention import visible_range
from easydel_core.choosing import (
    NONE,
    Choice,
    HeadWeights,
    IndexQueries,
    Starts,
    UnitKeys,
    best_units,
)
from easydel_core.errors import UserError
from easydel_core.kernels.ring import ATTENTION
from easydel_core.mesh import pad_axis
from easydel_core.token_ring import TokenRing
from easydel_like.models.execution import Execution
from easydel_like.models.indexing import at_place
from easydel_like.models.mixers.attention import Attention
from easydel_like.models.scope import Hidden, Scope
from easydel_like.models.tokens import Tokens

CHOICE = "choice"  # its name in `scope.shared`


class Index(NamedTuple):
    """What an indexer makes of its layer's input."""

    queries: IndexQueries
    weights: HeadWeights
    keys: Float[Array, "batch length depth"]  # each is that of the unit which the token would end
    history: PyTree = None  # what it needs of these tokens to index the next


class IndexedCache(NamedTuple):
    attention: TokenRing | None
    keys: TokenRing
    history: PyTree


@dataclasses.dataclass(frozen=True, kw_only=True)
class Indexed(Attention):
    """Makes attention see only each query's best keys. A subclass writes `index`.

    Rows of up to `budget` tokens have nothing to choose, and run the plain kernel. Longer ones run
    `blockwise` with a mask, which it makes for one block of queries at a time.

    Args:
        index_heads: The indexer's query heads. It has one key.
        index_dim: Their width.
        budget: The most tokens that are chosen.
        unit: How many neighbours are chosen together. A query also sees its own unfinished unit.
        lends: Whether later layers use its choice.
        borrows: Whether it uses the last lender's, and has no indexer.
    """

    allows_reordering: ClassVar[bool] = False

    index_heads: int
    index_dim: int
    budget: int
    unit: int = 1
    lends: bool = False
    borrows: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = (self.index_heads, self.index_dim, self.budget, self.unit)
        rotated = 2 * len(self.rope.frequencies) if self.rope else 0
        are_counts = all(isinstance(size, int) and size > 0 for size in sizes)
        if not are_counts or self.budget % self.unit or rotated > self.index_dim:
            raise UserError(
                f"The model's config gives its indexer {self.index_heads} heads of "
                f"{self.index_dim} features, of which {rotated} rotate, and {self.budget} tokens "
                f"in blocks of {self.unit}. That does not add up. Check its config.json."
            )

    @abstractmethod
    def index(self, scope: Scope, x: Hidden, history: PyTree) -> Index:
        """Declares the indexer's weights under `indexer(scope)`, and applies them."""

    def empty_history(self, batch: int) -> PyTree:
        """Returns the `Index.history` before any token."""
        return None

    def __call__(self, scope: Scope, x: Hidden, cache: PyTree) -> tuple[Hidden, PyTree]:
        indexed = cache if isinstance(cache, IndexedCache) else None
        if self.borrows:
            choice = scope.shared[CHOICE]
        else:
            choice, indexed = self._choose(scope, jax.lax.stop_gradient(x), indexed)
        if self.lends:
            scope.shared[CHOICE] = choice
        if choice.size:
            values = scope.values._replace(choice=choice, unit=self.unit)
            scope = dataclasses.replace(scope, values=values)
        y, cache = super().__call__(scope, x, indexed.attention if indexed else cache)
        return y, indexed._replace(attention=cache) if indexed else cache

    def _choose(
        self, scope: Scope, x: Hidden, cache: IndexedCache | None
    ) -> tuple[Choice, IndexedCache | None]:
        """The choice is empty where every key is seen. XLA then drops the indexer."""
        tokens = scope.tokens
        index = self.index(scope, x, cache.history if cache else None)
        if cache is not None:
            cache = self._remembering(scope, index, cache)
        if cache is not None and scope.is_decoding:
            keys = at_place(cache.keys.array, cache.keys.layer)[:, 0, self.unit - 1 :: self.unit]  # type: ignore[arg-type]
            starts = jnp.broadcast_to(self.unit * jnp.arange(keys.shape[1]), keys.shape[:2])
        elif x.shape[1] > self.budget:
            keys, starts = self._units(index.keys, tokens)
        else:
            return jnp.zeros((*x.shape[:2], 0), jnp.int32), cache
        visible = visible_range(tokens.index, tokens.position, None, False, gap=tokens.gap)
        count = self.budget // self.unit
        choice = best_units(
            index.queries, index.weights, keys, starts, visible, count=count, unit=self.unit
        )
        if self.unit > 1:
            into_unit = tokens.position % self.unit
            unfinished = jnp.where(into_unit < self.unit - 1, tokens.index - into_unit, NONE)
            choice = jnp.concatenate([choice, unfinished[..., None]], axis=-1)
        return checkpoint_name(choice, ATTENTION), cache

    def _units(self, keys: Hidden, tokens: Tokens) -> tuple[UnitKeys, Starts]:
        """Returns the finished units. At most one ends in each run of `unit` places."""
        if self.unit == 1:
            return keys, tokens.index
        is_end = tokens.position % self.unit == self.unit - 1
        starts = jnp.where(is_end, tokens.index - (self.unit - 1), NONE)

        def in_runs(x: Array, padding: int) -> Array:
            return pad_axis(x, 1, self.unit, padding).reshape(len(x), -1, self.unit, *x.shape[2:])

        return in_runs(jnp.where(is_end[..., None], keys, 0), 0).sum(2), in_runs(starts, NONE).max(
            2
        )

    def _remembering(self, scope: Scope, index: Index, cache: IndexedCache) -> IndexedCache:
        entries, position = index.keys[:, :, None], scope.tokens.position
        if scope.is_decoding:
            keys = cache.keys.with_token(entries, position[:, 0], pallas=scope.execution.pallas)
        else:
            keys = cache.keys.of_prompts(entries, position)
        return cache._replace(keys=keys, history=index.history)

    def init_cache(self, batch: int, capacity: int, width: int, dtype: DTypeLike) -> PyTree:
        own = super().init_cache(batch, capacity, width, dtype)
        if self.borrows or capacity <= self.budget:
            return own
        keys = TokenRing.empty(batch, 1, capacity, self.index_dim, dtype)
        return IndexedCache(own, keys, self.empty_history(batch))

    @property
    def shares(self) -> tuple[str, ...]:
        return (CHOICE,) if self.lends else ()

    @property
    def allows_shared_prompts(self) -> bool:
        return self.unit == 1  # a unit could span a prompt's end

    def flops(self, context: Float[Array, "*tokens"]) -> Float[Array, "*tokens"]:
        """The maths needs only the chosen keys, and a score for each unit beyond the budget."""
        scoring = 0 if self.borrows else 2.0 * self.index_heads * self.index_dim / self.unit
        chosen = super().flops(jnp.minimum(context, self.budget))
        return chosen + jnp.where(context > self.budget, scoring * context, 0)

    def kernel(self, execution: Execution) -> str:
        return f"{super().kernel(execution)}, or blockwise XLA in rows of over {self.budget} tokens"


def indexer(scope: Scope) -> Scope:
    """Returns the scope of an attention's indexer, to which no gradient flows."""
    return scope.child("indexer").without_gradient()
