"""Mistral 4: DeepSeek-V3's layers with softmax routing, and Ministral 3's growing queries."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax

from easydel_core.experts.routing import Scores
from easydel_like.models.architecture import Architecture, with_each_attention
from easydel_like.models.config import register_family
from easydel_like.models.families.deepseek_v3 import DeepseekV3Config
from easydel_like.models.families.ministral3 import DEFAULT_ROPE, PositionScaledAttention
from easydel_like.models.feed_forward.routers import SigmoidRouter
from easydel_like.models.mixers.attention import Attention
from easydel_like.models.mixers.latent_attention import LatentAttention
from easydel_like.models.rope import Rope
from easydel_like.models.weight_mapping import WeightMapping, fused_experts

USUAL_ROPE = DEFAULT_ROPE | {
    "rope_theta": 1e4,
    "factor": 128.0,
    "original_max_position_embeddings": 8192,
}


@dataclass(frozen=True)
class PositionScaledLatentAttention(PositionScaledAttention, LatentAttention):
    """Latent attention whose queries grow with their position."""


@dataclass(frozen=True)
class GroupedSoftmaxRouter(SigmoidRouter):
    """DeepSeek-V3's groups and scale, on a softmax."""

    def scores(self, logits: Scores) -> Scores:
        return jax.nn.softmax(logits)


@register_family
class Mistral4Config(DeepseekV3Config):
    """The `text_config` of Mistral Small 4, whose `model_type` is `mistral3`."""

    model_type = "mistral4"
    torch_class = "Mistral4ForCausalLM"
    is_in_transformers_4 = False
    defaults: ClassVar = DeepseekV3Config.defaults | {
        "vocab_size": 131072,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "q_lora_rank": 1024,
        "kv_lora_rank": 256,
        "qk_nope_head_dim": 64,
        "max_position_embeddings": 1048576,
        "pad_token_id": 11,
        "eos_token_id": 2,
        "n_routed_experts": 128,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.0,
        "first_k_dense_replace": 0,
    }

    def architecture(self) -> Architecture:
        rope = self.rope_fields()

        def scaled(attention: Attention) -> Attention:
            return PositionScaledLatentAttention(
                **vars(attention),
                beta=rope.get("llama_4_scaling_beta") or 0.0,
                period=rope.get("original_max_position_embeddings") or self.max_position_embeddings,
            )

        return with_each_attention(super().architecture(), scaled)

    def router(self) -> SigmoidRouter:
        return GroupedSoftmaxRouter(**vars(replace(super().router(), correction=None)))

    def rope_fields(self) -> dict[str, Any]:
        is_given = self.get("rope_parameters") or self.get("rope_scaling")
        return super().rope_fields() if is_given else dict(USUAL_ROPE)

    def rope(self, fields: Mapping[str, Any]) -> Rope:
        """The config's share is of the whole head, and so is all of its rotary part."""
        return super().rope({**fields, "partial_rotary_factor": 1.0})

    def weight_mappings(self) -> Sequence[WeightMapping]:
        return fused_experts(self.renames, exported=True)
