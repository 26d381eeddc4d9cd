"""Causal self-attention."""

import dataclasses
from typing import ClassVar, Literal, NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from easydel_core.attention import attention, visible_range
from easydel_core.errors import UserError
from easydel_core.kernels import blockwise
from easydel_core.mesh import constrain
from easydel_like.models.execution import Execution, pallas_in_words
from easydel_like.models.kept import KeptValue
from easydel_like.models.mixers.protocol import Mixer
from easydel_like.models.norm import Norm
from easydel_like.models.rope import Rope, RopeTables, rotate
from easydel_like.models.scope import Hidden, Scope
from easydel_like.models.tokens import Tokens

HEADS = ("batch", "length", "heads", None)
Heads = Float[Array, "batch length heads depth"]


class KeysAndValues(NamedTuple):
    """What queries attend to. As a cache, it has a slot for every token that a row can have."""

    keys: Float[Array, "batch slots kv_heads depth"]
    values: Float[Array, "batch slots kv_heads depth"]


class AttentionValues(NamedTuple):
    """What may differ between the attention layers of one stack."""

    windowed: Bool[Array, ""] | bool
    rope: RopeTables | None


@dataclasses.dataclass(frozen=True)
class Attention(Mixer):
    """Causal self-attention with grouped queries.

    A variant inherits from it and replaces one of the steps of `__call__`.

    Args:
        heads: The number of query heads.
        kv_heads: The number of key and value heads, which must divide `heads`.
        head_dim: The width of a head.
        rope: The rotary embedding, if there is one.
        window: How many tokens a query sees, itself included. By default, all before it.
        scale: The factor on the scores. By default it is `head_dim ** -0.5`.
        scale_by_layer: Whether layer n, counted from 1, also divides its scores by n.
        soft_cap: Bounds the scores with a tanh.
        dropout: The rate of dropout on the probabilities.
        qk_norm: Whether queries and keys are normalised by `head` or over the whole `projection`.
        norm: The norm for that.
        fused_qkv: Whether one module, `qkv_proj`, gives queries, keys and values.
        qkv_bias: Whether those projections have biases.
        output_bias: Whether `o_proj` has one.
        clip_qkv: Bounds the queries, keys and values.

    Example:
        >>> local = Attention(heads=8, kv_heads=2, head_dim=64, window=512)
        >>> wide = dataclasses.replace(local, head_dim=128, window=None)
    """

    name: ClassVar[str] = "self_attn"
    allows_reordering: ClassVar[bool] = True

    heads: int
    kv_heads: int
    head_dim: int
    _: dataclasses.KW_ONLY
    rope: Rope | None = None
    window: int | None = None
    scale: float | None = None
    scale_by_layer: bool = False
    soft_cap: float | None = None
    dropout: float = 0.0
    qk_norm: Literal["head", "projection"] | None = None
    norm: Norm = dataclasses.field(default_factory=Norm)
    fused_qkv: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    clip_qkv: float | None = None

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise UserError(
                f"num_key_value_heads ({self.kv_heads}) must divide "
                f"num_attention_heads ({self.heads})."
            )

    def __call__(
        self, scope: Scope, x: Hidden, cache: KeysAndValues | None
    ) -> tuple[Hidden, KeysAndValues | None]:
        queries, keys, values = self.project(scope, x)
        queries, keys = self.encode_positions(scope, queries, keys)
        visible, cache = self.remember(scope, KeysAndValues(keys, values), cache)
        mixed = self.attend(scope, queries, visible)
        return self.output(scope, mixed, x.shape[-1]), cache

    def project(self, scope: Scope, x: Hidden) -> tuple[Heads, Heads, Heads]:
        """Returns the queries, keys and values, after any clipping and norms."""
        sizes = {
            "q_proj": self.heads * self.head_dim,
            "k_proj": self.kv_heads * self.head_dim,
            "v_proj": self.kv_heads * self.head_dim,
        }
        modules = {"qkv_proj": sum(sizes.values())} if self.fused_qkv else sizes
        parts = scope.linears(modules, x, axes=("embed", "heads"), bias=self.qkv_bias)
        if self.fused_qkv:
            parts = list(lax.split(parts[0], list(sizes.values()), axis=2))
        parts = [checkpoint_name(part, "qkv") for part in parts]
        if self.clip_qkv is not None:
            parts = [jnp.clip(part, -self.clip_qkv, self.clip_qkv) for part in parts]

        def into_heads(part: Hidden) -> Heads:
            return part.reshape(*x.shape[:2], -1, self.head_dim)

        def into_normed_heads(name: str, part: Hidden) -> Heads:
            if self.qk_norm == "projection":
                return into_heads(self.norm(scope, name, part))
            if self.qk_norm == "head":
                return self.norm(scope, name, into_heads(part))
            return into_heads(part)

        queries, keys, values = parts
        return (
            into_normed_heads("q_norm", queries),
            into_normed_heads("k_norm", keys),
            into_heads(values),
        )

    def encode_positions(self, scope: Scope, queries: Heads, keys: Heads) -> tuple[Heads, Heads]:
        """Returns the queries, scaled and rotated, and the keys, rotated."""
        scale: Float[Array, ""] | float = self.scale or self.head_dim**-0.5
        if self.scale_by_layer:
            scale /= scope.layer_number + 1
        tables = scope.values.rope
        if tables is None:
            return (queries * scale).astype(queries.dtype), keys
        return rotate(queries, tables, scale), rotate(keys, tables, 1.0)

    def remember(
        self, scope: Scope, new: KeysAndValues, cache: KeysAndValues | None
    ) -> tuple[KeysAndValues, KeysAndValues | None]:
        """Returns what the queries attend to, and the cache with the new tokens in it."""
        new = KeysAndValues(*(constrain(part, HEADS) for part in new))
        if cache is None:
            return new, None
        start = scope.tokens.index[0, 0]
        cache = KeysAndValues(
            lax.dynamic_update_slice_in_dim(cache.keys, new.keys, start, axis=1),
            lax.dynamic_update_slice_in_dim(cache.values, new.values, start, axis=1),
        )
        is_decoding = new.keys.shape[1] == 1
        return (cache if is_decoding else new), cache

    def attend(self, scope: Scope, queries: Heads, visible: KeysAndValues) -> Heads:
        """Returns each query's weighted sum of the values that it sees."""
        tokens = scope.tokens
        queries = constrain(queries, HEADS)
        is_decoding = queries.shape[1] != visible.keys.shape[1]
        if is_decoding:
            seen = visible_range(tokens.index, tokens.position, self.window, scope.values.windowed)
            slots = lax.broadcasted_iota(jnp.int32, visible.keys.shape[:2], 1)
            options = blockwise.Options(1, 1, self.soft_cap)
            q, k, v = (part.swapaxes(1, 2) for part in (queries, *visible))
            return blockwise.whole(q, k, v, seen, slots, options).swapaxes(1, 2)
        return attention(
            queries,
            visible.keys,
            visible.values,
            tokens.index,
            tokens.position,
            scope.execution.attention_kernel(self.dropout > 0),
            window=self.window,
            windowed=scope.values.windowed,
            soft_cap=self.soft_cap,
            dropout=self.dropout,
            seeds=scope.seeds("scores"),
        )

    def output(self, scope: Scope, mixed: Heads, width: int) -> Hidden:
        """Joins the heads and projects them to the model's `width`."""
        joined = mixed.reshape(*mixed.shape[:2], -1)
        y = scope.linear("o_proj", joined, width, axes=("heads", "embed"), bias=self.output_bias)
        return checkpoint_name(y, "attention_output")

    def init_cache(self, batch: int, capacity: int, width: int, dtype: DTypeLike) -> KeysAndValues:
        empty = jnp.zeros((batch, capacity, self.kv_heads, self.head_dim), dtype)
        empty = constrain(empty, ("batch", None, "heads", None))
        return KeysAndValues(empty, empty)

    def stacked_with(self, other: Mixer) -> Self | None:
        """Layers share a stack if they differ only in using the window, or in their RoPE table."""
        if not isinstance(other, Attention):
            return None
        if dataclasses.replace(other, window=self.window, rope=self.rope) != self:
            return None
        if self.window and other.window and self.window != other.window:
            return None
        if self.rope and other.rope and len(self.rope.frequencies) != len(other.rope.frequencies):
            return None
        return dataclasses.replace(
            self,
            window=self.window or other.window,
            rope=self.rope or other.rope,
        )

    def values(self, own: Self, tokens: Tokens) -> AttentionValues:
        windowed = own.window is not None
        if self.rope is None:
            return AttentionValues(windowed, None)
        rope = own.rope or Rope((0.0,) * len(self.rope.frequencies))  # which turns nothing
        return AttentionValues(windowed, rope.tables(tokens.position, tokens.example_length))

    def flops(self, context: Float[Array, "*tokens"]) -> Float[Array, "*tokens"]:
        """A query meets each key that it sees in two matmuls."""
        seen = context if self.window is None else jnp.minimum(context, self.window)
        return 4.0 * self.heads * self.head_dim * seen

    def kept_values(self, width: int, length: int) -> dict[str, KeptValue]:
        queries = self.heads * self.head_dim
        projected = queries + 2 * self.kv_heads * self.head_dim
        return {
            "qkv": KeptValue(projected, 2 * width * projected),
            "attention": KeptValue(queries, 4 * length * queries),
            "attention_output": KeptValue(width, 2 * queries * width, is_split=False),
        }

    def kernel(self, execution: Execution) -> str:
        kernel = execution.attention_kernel(self.dropout > 0)
        if kernel.mechanism == "vanilla":
            return "vanilla attention (XLA)"
        how = pallas_in_words() if kernel.pallas else "blockwise XLA"
        return f"{kernel.mechanism} attention ({how})"
