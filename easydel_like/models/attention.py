"""The self-attention block."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from easydel_core.attention import attention, visible_range
from easydel_core.kernels import blockwise
from easydel_core.mesh import constrain
from easydel_like.models.layers import Layer
from easydel_like.models.rope import rotate
from easydel_like.models.tokens import Tokens

HEADS = ("batch", "length", "heads", None)


class Cache(NamedTuple):
    """Keys and values for generation, [..., batch, capacity, kv_heads, depth]."""

    keys: jax.Array
    values: jax.Array


class SelfAttention(Layer):
    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        tokens: Tokens,
        rope: jax.Array | None,
        number: jax.Array,
        sliding: jax.Array,
        cache: Cache | None,
    ) -> tuple[jax.Array, Cache | None]:
        arch = self.arch
        q, k, v = self.project(x, tokens)
        scale = (arch.attention_scale or arch.head_dim**-0.5) / (number + 1 if arch.scale_by_layer else 1)
        q, k = ((q * scale).astype(x.dtype), k) if rope is None else (rotate(q, rope, scale), rotate(k, rope, 1.0))
        q, k, v = (constrain(part, HEADS) for part in (q, k, v))
        window = arch.window if arch.windowed_layers else None
        if cache is not None:
            start = tokens.index[0, 0]
            cache = Cache(
                *(lax.dynamic_update_slice_in_dim(*pair, start, 1) for pair in zip(cache, (k, v), strict=True))
            )
        if cache is not None and x.shape[1] == 1:
            queries = visible_range(tokens.index, tokens.position, window, sliding)
            slots = lax.broadcasted_iota(jnp.int32, cache.keys.shape[:2], 1)
            options = blockwise.Options(1, 1, arch.attention_soft_cap)
            q, k, v = (part.swapaxes(1, 2) for part in (q, *cache))
            out = blockwise.whole(q, k, v, queries, slots, options).swapaxes(1, 2)
        else:
            out = attention(
                q, k, v, tokens.index, tokens.position, self.execution.attention_kernel(arch.attention_dropout > 0),
                window=window, windowed=sliding, soft_cap=arch.attention_soft_cap,
                dropout=arch.attention_dropout, seeds=self.seeds_for("scores", tokens.seeds),
            )  # fmt: skip
        width = arch.heads * arch.head_dim
        output = self.projections(width, {"o_proj": arch.hidden_size}, ("heads", "embed"), arch.output_bias)
        return checkpoint_name(output(out.reshape(*x.shape[:2], width), tokens.seeds)[0], "attention_output"), cache

    @nn.nowrap
    def project(self, x: jax.Array, tokens: Tokens) -> list[jax.Array]:
        arch = self.arch
        sizes = [heads * arch.head_dim for heads in (arch.heads, arch.kv_heads, arch.kv_heads)]
        modules = (
            {"qkv_proj": sum(sizes)}
            if arch.fused_qkv
            else dict(zip(("q_proj", "k_proj", "v_proj"), sizes, strict=True))
        )
        parts = self.projections(arch.hidden_size, modules, ("embed", "heads"), arch.qkv_bias)(x, tokens.seeds)
        parts = [checkpoint_name(part, "qkv") for part in (lax.split(parts[0], sizes, 2) if arch.fused_qkv else parts)]
        if arch.clip_qkv is not None:
            parts = [jnp.clip(part, -arch.clip_qkv, arch.clip_qkv) for part in parts]
        if arch.qk_norm == "projection":
            parts[:2] = self.norm("q_norm", parts[0]), self.norm("k_norm", parts[1])
        parts = [part.reshape(*x.shape[:2], -1, arch.head_dim) for part in parts]
        if arch.qk_norm == "head":
            parts[:2] = self.norm("q_norm", parts[0]), self.norm("k_norm", parts[1])
        return parts
