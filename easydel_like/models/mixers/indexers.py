"""The two indexers: Qwen4's, which scores blocks of tokens, and DeepSeek's, which scores tokens."""

import dataclasses

import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float

from easydel_like.models.mixers.attention import Heads
from easydel_like.models.mixers.indexed_attention import Index, Indexed, indexer
from easydel_like.models.mixers.latent_attention import LatentAttention
from easydel_like.models.mixers.recurrent import into_heads
from easydel_like.models.norm import Norm
from easydel_like.models.rope import rotate
from easydel_like.models.scope import Hidden, Scope

# For each of the last few tokens, its raw key and then its RoPE's two tables.
Recent = Float[Array, "batch unit_less_one width"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockIndexedAttention(Indexed):
    """A block's key is the normed mean of its tokens', turned as its first token is."""

    def index(self, scope: Scope, x: Hidden, history: Recent | None) -> Index:
        own = indexer(scope)
        length = x.shape[1]
        heads = self.index_heads + 1
        both = into_heads(own.linear("index_qk_proj", x, heads * self.index_dim), heads)
        queries = self.rotated(scope, self.norm(own, "q_layernorm", both[:, :, :-1]))

        entries = jnp.concatenate([both[:, :, -1:], *scope.values.rope], axis=-1)[:, :, 0]
        earlier = self.empty_history(len(x)) if history is None else history
        entries = jnp.concatenate([earlier, entries], axis=1)
        raw = entries[:, :, None, : self.index_dim]
        mean = sum(raw[:, shift : shift + length] for shift in range(self.unit)) / self.unit
        tables = rearrange(
            entries[:, :length, self.index_dim :], "b l (two r) -> two b l 1 r", two=2
        )
        keys = self.norm(own, "k_layernorm", jnp.asarray(mean, x.dtype))
        keys = rotate(keys, tables, 1.0, False)[:, :, 0]
        return Index(queries, jnp.ones(queries.shape[:-1]), keys, entries[:, length:])

    def empty_history(self, batch: int) -> Recent:
        assert self.rope is not None
        return jnp.zeros((batch, self.unit - 1, self.index_dim + 4 * len(self.rope.frequencies)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class IndexedLatentAttention(Indexed, LatentAttention):
    """The index's queries come from the queries' latent vector, and each head has a weight.

    Args:
        rotates_halves: Whether the indexer's RoPE pairs halves, and not neighbours.
    """

    rotates_halves: bool = False

    def index(self, scope: Scope, x: Hidden, history: None) -> Index:
        own = indexer(scope)
        assert self.query_rank is not None
        # Attention computes this too, and XLA does so once.
        latent = scope.linear("q_a_proj", x, self.query_rank, bias=self.qkv_bias)
        latent = self.norm(scope, "q_a_layernorm", latent)
        queries = own.linear("wq_b", latent, self.index_heads * self.index_dim)
        keys, weights = own.linears({"wk": self.index_dim, "weights_proj": self.index_heads}, x)
        keys = Norm("layer", 1e-6)(own, "k_norm", keys)[:, :, None]
        queries = self._turned(scope, into_heads(queries, self.index_heads))
        return Index(queries, weights.astype(jnp.float32), self._turned(scope, keys)[:, :, 0])

    def _turned(self, scope: Scope, x: Heads) -> Heads:
        if self.rotates_halves:  # one order for both sides leaves their products as they are
            rotary, rest = jnp.split(x, [self.rope_dim], axis=-1)
            paired = rearrange(rotary, "... (two pairs) -> ... (pairs two)", two=2)
            x = jnp.concatenate([paired, rest], axis=-1)
        return self.rotated(scope, x)
