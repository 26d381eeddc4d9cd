"""The one decoder. Its layers are stacked and scanned, so compile time does not grow with depth."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn

from easydel_core import noise
from easydel_core.experts import RouterLoad
from easydel_core.kernels.blockwise import capped
from easydel_core.mesh import constrain
from easydel_core.projection import as_one_matmul, lookup
from easydel_core.token_rows import TrainableTokens
from easydel_like.models.attention import Cache, SelfAttention
from easydel_like.models.layers import Layer
from easydel_like.models.mlp import Mlp
from easydel_like.models.tokens import Tokens


class Output(NamedTuple):
    """The logits are left as their two factors, for a loss that never forms them."""

    hidden: jax.Array  # [batch, length, width]
    head: jax.Array  # [vocabulary, width]
    load: RouterLoad | None
    cache: Cache | None

    def logits(self, soft_cap: float | None) -> jax.Array:
        head = self.head.astype(self.hidden.dtype)
        return capped(jnp.einsum("...d,vd->...v", self.hidden, head, preferred_element_type=jnp.float32), soft_cap)


class Block(Layer):
    @nn.compact
    def __call__(
        self, x: jax.Array, own: tuple[jax.Array, jax.Array, Cache | None], tokens: Tokens, ropes: list[jax.Array]
    ) -> tuple[jax.Array, tuple[RouterLoad | None, Cache | None]]:
        arch, (number, sliding, cache) = self.arch, own
        tokens = tokens.fold(number)
        rope = jnp.where(sliding, ropes[1], ropes[0]) if len(ropes) == 2 else next(iter(ropes), None)

        def enter(name: str, x: jax.Array) -> jax.Array:
            return self.norm(name, x) if arch.norm_inputs else x

        def leave(name: str, y: jax.Array) -> jax.Array:
            y = self.norm(name, y) if arch.norm_outputs else y
            return noise.dropout(y, self.seeds_for(name, tokens.seeds), arch.residual_dropout)

        x = constrain(x, ("batch", "length", None))
        attend = SelfAttention(arch, self.execution, name="self_attn")
        y, cache = attend(enter("input_layernorm", x), tokens, rope, number, sliding, cache)
        x += leave("attention_output_norm", y)
        y, load = Mlp(arch, self.execution, name="mlp")(enter("post_attention_layernorm", x), tokens)
        return x + leave("mlp_output_norm", y), (load, cache)


class Decoder(Layer):
    dtype: Any

    @nn.compact
    def __call__(self, tokens: Tokens, cache: Cache | None) -> tuple[jax.Array, Any, RouterLoad | None, Cache | None]:
        arch = self.arch
        table = self.matrix("embed_tokens", (arch.vocab_size, arch.hidden_size), (None, "table"), "embedding")
        x = lookup(table, tokens.ids, self.dtype, arch.padding_id) * jnp.asarray(arch.embedding_scale, self.dtype)
        if arch.learned_positions:
            shape = (arch.learned_positions, arch.hidden_size)
            x += lookup(
                self.matrix("embed_positions", shape, (None, "table"), "embedding"), tokens.position, self.dtype
            )
        x = noise.dropout(x, self.seeds_for("embeddings", tokens.seeds), arch.embedding_dropout)
        ropes = [rope.tables(tokens.position, tokens.example_length) for rope in (arch.rope, arch.sliding_rope) if rope]
        stack = nn.scan(
            nn.remat(Block, policy=self.execution.recomputation_policy, prevent_cse=False),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=(0, nn.broadcast, nn.broadcast),
            metadata_params={nn.PARTITION_NAME: "layers"},
            check_constancy_invariants=False,
        )
        own = (jnp.arange(arch.layers), jnp.array(arch.sliding or (True,) * arch.layers), cache)
        x, (load, cache) = stack(arch, self.execution, name="layers")(x, own, tokens, ropes)
        return self.norm("norm", x), table, load, cache


class CausalLM(Layer):
    dtype: Any

    @nn.compact
    def __call__(self, tokens: Tokens, cache: Cache | None = None) -> Output:
        arch = self.arch
        x, table, load, cache = Decoder(arch, self.execution, self.dtype, name="model")(tokens, cache)
        if arch.tied:
            if isinstance(table, TrainableTokens):
                x, table = table.as_head(x)
            return Output(x, table, load, cache)
        head = self.matrix("lm_head", (arch.hidden_size, arch.vocab_size), ("embed", "vocab"))
        x, head = as_one_matmul(x, head, self.seeds_for("lm_head", tokens.seeds))
        return Output(x, head.T, load, cache)
