"""Multi-head latent attention, as in DeepSeek-V3."""

import dataclasses

import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from easydel_core.errors import UserError
from easydel_core.kernels.decode import Columns
from easydel_core.mesh import constrain
from easydel_core.projection import at_rest
from easydel_core.token_ring import TokenRing
from easydel_like.models.kept import KeptValue
from easydel_like.models.mixers.attention import (
    HEADS,
    Attention,
    Heads,
    KeysAndValues,
)
from easydel_like.models.scope import Hidden, Scope

NOT_LATENT = (
    "qk_norm",
    "fused_qkv",
    "clip_qkv",
    "value_norm",
    "keys_as_values",
    "output_gate",
    "shared_as",
)


@dataclasses.dataclass(frozen=True)
class LatentAttention(Attention):
    """Attention whose keys and values are expanded from one narrow latent vector for each token.

    The last `rope_dim` features of a head rotate, and all heads share that part of the key. The
    cache holds only the latent vector and this rotary key. Decoding does not expand them:
    it takes the query into the latent space, and the result out.

    Of `Attention`'s fields, `head_dim` is the whole width of a query, `kv_heads` must equal
    `heads`, `norm` is applied to the latent vectors, and `qkv_bias` concerns only the projections
    into them.

    Args:
        query_rank: The width of the queries' own latent vector. With None, `q_proj` gives them.
        kv_rank: The width of the keys' and values' latent vector.
        rope_dim: How many features of a head `rope` turns.
        value_head_dim: The width of a head of the values.

    Example:
        >>> mixer = LatentAttention(
        ...     16, 16, 192, query_rank=1536, kv_rank=512, rope_dim=64, value_head_dim=128
        ... )
    """

    _: dataclasses.KW_ONLY
    query_rank: int | None
    kv_rank: int
    rope_dim: int
    value_head_dim: int

    def __post_init__(self) -> None:
        if self.kv_heads != self.heads:
            raise UserError(
                f"Latent attention needs num_key_value_heads ({self.kv_heads}) to equal "
                f"num_attention_heads ({self.heads})."
            )
        if given := [name for name in NOT_LATENT if getattr(self, name)]:
            raise UserError(f"Latent attention has no {given[0]}. Leave it at its default.")

    @property
    def value_dim(self) -> int:
        return self.value_head_dim

    @property
    def _unrotated_dim(self) -> int:
        return self.head_dim - self.rope_dim

    @property
    def input_sizes(self) -> dict[str, int]:
        sizes = {} if self.query_rank is None else {"q_a_proj": self.query_rank}
        return sizes | {"kv_a_proj_with_mqa": self.kv_rank + self.rope_dim}

    def __call__(
        self, scope: Scope, x: Hidden, cache: TokenRing | None
    ) -> tuple[Hidden, TokenRing | None]:
        parts = scope.linears(self.input_sizes, x, bias=self.qkv_bias)
        parts = [checkpoint_name(part, "qkv") for part in parts]
        queries = self._queries(scope, x if self.query_rank is None else parts[0])
        latent, rotary_key = jnp.split(parts[-1][:, :, None], [self.kv_rank], axis=-1)
        compressed = KeysAndValues(
            keys=self.rotated(scope, rotary_key),
            values=self.norm(scope, "kv_a_layernorm", latent),
        )
        visible, cache = self.remember(scope, compressed, cache)
        if isinstance(visible, TokenRing):
            mixed = self._attend_to_latents(scope, queries, visible)
        else:
            mixed = self.attend(scope, queries, self._expanded(scope, visible))
        return self.output(scope, mixed, x.shape[-1]), cache

    def _queries(self, scope: Scope, source: Hidden) -> Heads:
        """Returns the scaled and rotated queries, from their latent vector or the layer's input."""
        if self.query_rank is None:
            queries = self._to_heads(scope, "q_proj", source, self.head_dim)
        else:
            latent = self.norm(scope, "q_a_layernorm", source)
            queries = self._to_heads(scope, "q_b_proj", latent, self.head_dim)
        unrotated, rotary = jnp.split(queries, [self._unrotated_dim], axis=-1)
        scale = self.query_scale(scope)
        unrotated = (unrotated * scale).astype(queries.dtype)
        return jnp.concatenate([unrotated, self.rotated(scope, rotary, scale)], axis=-1)

    def _expanded(self, scope: Scope, compressed: KeysAndValues) -> KeysAndValues:
        latent = compressed.values[:, :, 0]
        both = self._to_heads(scope, "kv_b_proj", latent, self._unrotated_dim + self.value_dim)
        unrotated, values = jnp.split(both, [self._unrotated_dim], axis=-1)
        rotary = jnp.broadcast_to(compressed.keys, (*unrotated.shape[:-1], self.rope_dim))
        keys = jnp.concatenate([unrotated, rotary], axis=-1)
        return KeysAndValues(constrain(keys, HEADS), constrain(values, HEADS))

    def _attend_to_latents(self, scope: Scope, queries: Heads, cache: TokenRing) -> Heads:
        axes = ("embed", "heads")
        shape = (self.kv_rank, self.heads * (self._unrotated_dim + self.value_dim))
        expansion = at_rest(scope.kernel("kv_b_proj", shape, axes), axes, queries.dtype)
        by_head = expansion.reshape(self.kv_rank, self.heads, -1)
        to_keys, to_values = jnp.split(by_head, [self._unrotated_dim], axis=-1)
        all_rows = (None, None, "heads", None)  # so that the weight stays put

        unrotated, rotary = jnp.split(queries, [self._unrotated_dim], axis=-1)
        latent = jnp.einsum("blhd,rhd->blhr", constrain(unrotated, all_rows), to_keys)
        queries = jnp.concatenate([constrain(latent, all_rows), rotary], axis=-1)
        mixed = self.attend(scope, queries, cache)
        values = jnp.einsum("blhr,rhd->blhd", constrain(mixed, all_rows), to_values)
        return constrain(values, all_rows)

    def _to_heads(self, scope: Scope, name: str, x: Hidden, depth: int) -> Heads:
        y = scope.linear(name, x, self.heads * depth, axes=("embed", "heads"))
        return checkpoint_name(y, "qkv").reshape(*x.shape[:2], self.heads, depth)

    @property
    def cached_heads(self) -> int:
        return 1

    @property
    def cached_columns(self) -> tuple[Columns, Columns]:
        return (0, self.kv_rank + self.rope_dim), (0, self.kv_rank)

    def kept_values(self, width: int, length: int) -> dict[str, KeptValue]:
        kept = super().kept_values(width, length)
        latents = kept["qkv"]
        queries = self.heads * self.head_dim
        expanded = self.heads * (self._unrotated_dim + self.value_dim)
        flops = 2 * ((self.query_rank or width) * queries + self.kv_rank * expanded)
        return kept | {"qkv": KeptValue(latents.width + queries + expanded, latents.flops + flops)}
