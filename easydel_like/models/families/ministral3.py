"""Ministral 3: Mistral with YaRN, and queries that grow with their position."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import jax.numpy as jnp

from easydel_like.models.architecture import Architecture
from easydel_like.models.config import PretrainedConfig, register_family
from easydel_like.models.mixers.attention import Attention
from easydel_like.models.rope import Scale
from easydel_like.models.scope import Scope

DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


@dataclass(frozen=True)
class PositionScaledAttention(Attention):
    """Attention whose queries are multiplied by `1 + beta * log(1 + position // period)`."""

    beta: float = field(kw_only=True)
    period: int = field(kw_only=True)

    def query_scale(self, scope: Scope) -> Scale:
        periods = scope.tokens.position[..., None, None] // self.period
        return super().query_scale(scope) * (1 + self.beta * jnp.log1p(periods))


@register_family
class Ministral3Config(PretrainedConfig):
    """The config of checkpoints whose `model_type` is `ministral3`."""

    model_type = "ministral3"
    torch_class = "Ministral3ForCausalLM"
    defaults: ClassVar = {
        "vocab_size": 131072,
        "intermediate_size": 14336,
        "num_hidden_layers": 34,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "pad_token_id": 11,
        "sliding_window": None,
    }

    def architecture(self) -> Architecture:
        arch = super().architecture()
        rope = self.rope_fields()
        attention = PositionScaledAttention(
            arch.heads,
            arch.kv_heads,
            arch.head_dim,
            rope=arch.rope,
            window=self.sliding_window,
            dropout=arch.attention_dropout,
            beta=rope.get("llama_4_scaling_beta") or 0.0,
            period=rope.get("original_max_position_embeddings") or self.max_position_embeddings,
        )
        return replace(arch, blocks=tuple(replace(block, mixer=attention) for block in arch.blocks))

    def rope_fields(self) -> dict[str, Any]:
        if self.get("rope_parameters") or self.get("rope_scaling"):
            return super().rope_fields()
        return dict(DEFAULT_ROPE)
