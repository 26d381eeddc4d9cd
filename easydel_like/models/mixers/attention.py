"""Causal self-attention."""

import dataclasses
from typing import ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from easydel_core.attention import attention, visible_range
from easydel_core.choosing import Choice, as_mask
from easydel_core.errors import UserError
from easydel_core.kernels.decode import Columns
from easydel_core.mesh import constrain, on_tpu, shards_of
from easydel_core.token_ring import TokenRing
from easydel_like.models.execution import Execution, pallas_in_words
from easydel_like.models.kept import KeptValue
from easydel_like.models.mixers.protocol import Mixer
from easydel_like.models.norm import Norm
from easydel_like.models.rope import Rope, RopeTables, Scale, rotate
from easydel_like.models.scope import Hidden, Scope
from easydel_like.models.tokens import Tokens

HEADS = ("batch", "length", "heads", None)
Heads = Float[Array, "batch length heads depth"]


class KeysAndValues(NamedTuple):
    """What queries attend to."""

    keys: Float[Array, "batch slots kv_heads depth"]
    values: Float[Array, "batch slots kv_heads value_depth"]


class Projections(NamedTuple):
    """What attention makes of its input, before positions are encoded."""

    queries: Heads
    keys: Heads
    values: Heads
    gate: Heads | None = None  # the logits of the output gate


class AttentionValues(NamedTuple):
    """What may differ between the attention layers of one stack."""

    windowed: Bool[Array, ""] | bool
    rope: RopeTables | None
    choice: Choice | None = None  # of the keys that each query sees, which an indexer sets
    unit: int | None = None  # the keys in each of its units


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
        value_norm: A norm on each head of the values.
        keys_as_values: Whether the values are the keys before their norm, with no `v_proj`.
        output_gate: The module that gives a sigmoid gate on the mixed values. If it is `q_proj`,
            each of its heads is a query and then a gate. `g_proj` gives one gate for each head.
        sinks: Whether each head has a trained logit, `sinks`, that joins the softmax's denominator.
        shared_as: The name under which it leaves its keys and values in `scope.shared`.
        two_way: Where an image's tokens also see its later ones: `always`, or `if_windowed`.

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
    value_norm: Norm | None = None
    keys_as_values: bool = False
    output_gate: Literal["q_proj", "gate_proj", "g_proj"] | None = None
    sinks: bool = False
    shared_as: str | None = None
    two_way: Literal["always", "if_windowed"] | None = None

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise UserError(
                f"num_key_value_heads ({self.kv_heads}) must divide "
                f"num_attention_heads ({self.heads})."
            )

    @property
    def value_dim(self) -> int:
        """The width of a head of the values."""
        return self.head_dim

    @property
    def cached_columns(self) -> tuple[Columns, Columns]:
        """Where the key lies in an entry of the cache, and where the value, which comes first."""
        return (self.value_dim, self.value_dim + self.head_dim), (0, self.value_dim)

    @property
    def shares(self) -> tuple[str, ...]:
        return () if self.shared_as is None else (self.shared_as,)

    @property
    def allows_shared_prompts(self) -> bool:
        return self.allows_reordering

    def __call__(
        self, scope: Scope, x: Hidden, cache: TokenRing | None
    ) -> tuple[Hidden, TokenRing | None]:
        queries, keys, values, gate = self.project(scope, x)
        queries = self.rotated(scope, queries, self.query_scale(scope))
        keys = self.rotated(scope, keys)
        visible, cache = self.remember(scope, KeysAndValues(keys, values), cache)
        if self.shared_as is not None:
            shared = visible.alone() if isinstance(visible, TokenRing) else visible
            scope.shared[self.shared_as] = shared
        mixed = self.attend(scope, queries, visible)
        return self.output(scope, mixed, x.shape[-1], gate), cache

    @property
    def input_sizes(self) -> dict[str, int]:
        """The width of each projection that gives queries, keys or values."""
        parts_of_a_head = 2 if self.output_gate == "q_proj" else 1
        sizes = {
            "q_proj": self.heads * self.head_dim * parts_of_a_head,
            "k_proj": self.kv_heads * self.head_dim,
        }
        if not self.keys_as_values:
            sizes["v_proj"] = self.kv_heads * self.head_dim
        return sizes

    def project(self, scope: Scope, x: Hidden) -> Projections:
        """Returns the queries, keys and values, after any clipping and norms, and any gate."""
        parts = self.input_projections(scope, x)
        queries, gate = self.queries_and_gate(scope, x, parts["q_proj"])
        keys = self._in_normed_heads(scope, "k_norm", parts["k_proj"])
        values = self._in_heads(parts["k_proj" if self.keys_as_values else "v_proj"])
        if self.value_norm is not None:
            values = self.value_norm(scope, "v_norm", values)
        return Projections(queries, keys, values, gate)

    def input_projections(self, scope: Scope, x: Hidden) -> dict[str, Hidden]:
        """Returns the result of each projection in `input_sizes`, after any clipping."""
        sizes = self.input_sizes
        modules = {"qkv_proj": sum(sizes.values())} if self.fused_qkv else sizes
        parts = scope.linears(modules, x, axes=("embed", "heads"), bias=self.qkv_bias)
        if self.fused_qkv:
            parts = list(lax.split(parts[0], list(sizes.values()), axis=2))
        parts = [checkpoint_name(part, "qkv") for part in parts]
        if self.clip_qkv is not None:
            parts = [jnp.clip(part, -self.clip_qkv, self.clip_qkv) for part in parts]
        return dict(zip(sizes, parts, strict=True))

    def queries_and_gate(
        self, scope: Scope, x: Hidden, projected: Hidden
    ) -> tuple[Heads, Heads | None]:
        """Returns the normed queries and any output gate, given the result of `q_proj`."""
        gate = None
        if self.output_gate == "q_proj":
            both = projected.reshape(*x.shape[:2], self.heads, 2 * self.head_dim)
            queries, gate = jnp.split(both, 2, axis=-1)
            projected = queries.reshape(*x.shape[:2], -1)
        elif self.output_gate == "gate_proj":
            gate = scope.linear("gate_proj", x, projected.shape[-1], axes=("embed", "heads"))
            gate = self._in_heads(checkpoint_name(gate, "qkv"))
        elif self.output_gate == "g_proj":
            gate = scope.linear("g_proj", x, self.heads, axes=("embed", "heads"))[..., None]
        return self._in_normed_heads(scope, "q_norm", projected), gate

    def _in_normed_heads(self, scope: Scope, name: str, part: Hidden) -> Heads:
        """Cuts queries or keys into heads, and applies any `qk_norm` as the module `name`."""
        if self.qk_norm == "projection":
            return self._in_heads(self.norm(scope, name, part))
        if self.qk_norm == "head":
            return self.norm(scope, name, self._in_heads(part))
        return self._in_heads(part)

    def _in_heads(self, part: Hidden) -> Heads:
        return part.reshape(*part.shape[:2], -1, self.head_dim)

    def query_scale(self, scope: Scope) -> Scale:
        """Returns the factor on the scores, which the queries carry."""
        scale = self.head_dim**-0.5 if self.scale is None else self.scale
        return scale / (scope.layer_number + 1) if self.scale_by_layer else scale

    def rotated(self, scope: Scope, x: Heads, scale: Scale = 1.0) -> Heads:
        """Returns queries or keys, turned by any RoPE and multiplied by `scale`."""
        if self.rope is None:
            return (x * scale).astype(x.dtype)
        return rotate(x, scope.values.rope, scale, self.rope.interleaved)

    def remember(
        self, scope: Scope, new: KeysAndValues, cache: TokenRing | None
    ) -> tuple[KeysAndValues | TokenRing, TokenRing | None]:
        """Returns what the queries attend to, and the cache with the new tokens in it."""
        new = KeysAndValues(*(constrain(part, HEADS) for part in new))
        if cache is None:
            return new, None
        entries = jnp.concatenate([new.values, new.keys], axis=-1)
        position = scope.tokens.position
        if not scope.is_decoding:
            return new, cache.of_prompts(entries, position)
        cache = cache.with_token(entries, position[:, 0], pallas=scope.execution.pallas)
        return cache, cache

    def attend(self, scope: Scope, queries: Heads, visible: KeysAndValues | TokenRing) -> Heads:
        """Returns each query's weighted sum of the values that it sees."""
        tokens = scope.tokens
        queries = constrain(queries, HEADS)
        sinks = scope.weight("sinks", (self.heads,)).astype(jnp.float32) if self.sinks else None
        choice, unit = scope.values.choice, scope.values.unit or 1
        if isinstance(visible, TokenRing):
            slots = visible.array.shape[-2]
            position = tokens.position
            seen = visible_range(position, position, self.window, scope.values.windowed)
            keys, values = self.cached_columns
            return visible.attend(
                queries,
                position[:, 0],
                (seen.last - seen.first)[:, 0],
                keys=keys,
                values=values,
                soft_cap=self.soft_cap,
                sinks=sinks,
                chosen=None if choice is None else as_mask(choice, slots, unit)[:, 0],
                pallas=scope.execution.pallas,
            )
        ahead = None
        if self.two_way and tokens.image is not None:
            ahead = tokens.image.ahead * (self.two_way == "always" or scope.values.windowed)
        return attention(
            queries,
            visible.keys,
            visible.values,
            tokens.index,
            tokens.position,
            scope.execution.attention_kernel(),
            window=self.window,
            windowed=scope.values.windowed,
            soft_cap=self.soft_cap,
            dropout=self.dropout,
            seeds=scope.seeds("scores"),
            sinks=sinks,
            gap=tokens.gap,
            ahead=ahead,
            choice=choice,
            unit=unit,
        )

    def output(self, scope: Scope, mixed: Heads, width: int, gate: Heads | None = None) -> Hidden:
        """Gates the heads, joins them and projects them to the model's `width`."""
        if gate is not None:
            mixed *= jax.nn.sigmoid(gate)
        joined = mixed.reshape(*mixed.shape[:2], -1)
        if on_tpu() and len(joined) <= shards_of("batch") and not scope.is_decoding:
            # XLA would multiply a lone row in the kernel's layout, heads first, at half the rate.
            joined = lax.optimization_barrier(joined)
        y = scope.linear("o_proj", joined, width, axes=("heads", "embed"), bias=self.output_bias)
        return checkpoint_name(y, "attention_output")

    @property
    def cached_heads(self) -> int:
        """How many entries the cache has for each token."""
        return self.kv_heads

    def init_cache(
        self, batch: int, capacity: int, width: int, dtype: DTypeLike
    ) -> TokenRing | None:
        slots = min(capacity, self.window or capacity)
        (_, entry_width), _ = self.cached_columns
        return TokenRing.empty(batch, self.cached_heads, slots, entry_width, dtype)

    def stacked_with(self, other: Mixer) -> Self | None:
        """Layers share a stack if they differ only in using the window, or in their RoPE table."""
        if not isinstance(other, Attention):
            return None
        if dataclasses.replace(other, window=self.window, rope=self.rope) != self:
            return None
        if self.window and other.window and self.window != other.window:
            return None
        if self.rope and other.rope and not self.rope.pairs_as(other.rope):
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
        still = Rope((0.0,) * len(self.rope.frequencies))  # which turns nothing
        rope = own.rope or still
        tables = rope.tables(tokens.position, tokens.example_length, tokens.image)
        return AttentionValues(windowed, tables)

    def flops(self, context: Float[Array, "*tokens"]) -> Float[Array, "*tokens"]:
        """A query meets each key that it sees in two matmuls."""
        seen = context if self.window is None else jnp.minimum(context, self.window)
        return 2.0 * self.heads * (self.head_dim + self.value_dim) * seen

    def kept_values(self, width: int, length: int) -> dict[str, KeptValue]:
        mixed = self.heads * self.value_dim
        projected = sum(self.input_sizes.values())
        if self.output_gate == "gate_proj":
            projected += mixed
        return {
            "qkv": KeptValue(projected, 2 * width * projected),
            "attention": KeptValue(mixed, 2 * length * (self.heads * self.head_dim + mixed)),
            "attention_output": KeptValue(width, 2 * mixed * width, is_split=False),
        }

    def kernel(self, execution: Execution) -> str:
        kernel = execution.attention_kernel()
        if kernel.mechanism == "vanilla":
            return "vanilla attention (XLA)"
        how = pallas_in_words() if kernel.pallas else "blockwise XLA"
        return f"{kernel.mechanism} attention ({how})"
