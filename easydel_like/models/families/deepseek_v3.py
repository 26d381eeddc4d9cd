"""DeepSeek-V3: latent attention, a few dense layers, and then sigmoid-routed and shared experts."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from easydel_core.errors import UserError
from easydel_like.models.architecture import Architecture
from easydel_like.models.config import PretrainedConfig, register_family
from easydel_like.models.feed_forward.mixture import MixtureOfExperts, SharedExpert
from easydel_like.models.feed_forward.mlp import Mlp
from easydel_like.models.feed_forward.routers import Experts, SigmoidRouter
from easydel_like.models.mixers.latent_attention import LatentAttention
from easydel_like.models.norm import Norm
from easydel_like.models.rope import Rope, make_rope

# The releases' own code reads these fields. transformers, and we, compute only these choices.
FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


class SigmoidMixtureConfig(PretrainedConfig):
    """What DeepSeek-V3 and GLM share: their experts, and layers that predict further tokens."""

    defaults: ClassVar[dict[str, Any]] = FIXED | {
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "num_nextn_predict_layers": 1,
    }

    def with_experts(self, arch: Architecture) -> Architecture:
        """Returns `arch` with experts in place of the MLP in each layer that has them."""
        for name, supported in FIXED.items():
            if self.get(name) != supported:
                raise UserError(
                    f"The model's config sets {name} to {self.get(name)!r}. Only {supported!r} is "
                    f"supported for {self.model_type}."
                )
        count = self.get("num_local_experts", self.n_routed_experts)
        shared = Mlp(self.moe_intermediate_size * self.n_shared_experts, activation=self.hidden_act)
        mixture = MixtureOfExperts(
            self.moe_intermediate_size,
            Experts(count, self.num_experts_per_tok, bool(self.norm_topk_prob)),
            activation=self.hidden_act,
            router=self.router(),
            shared=SharedExpert(shared) if self.n_shared_experts else None,
        )
        blocks = tuple(
            replace(block, feed_forward=mixture) if has_experts else block
            for block, has_experts in zip(arch.blocks, self.sparse_layers(), strict=True)
        )
        return replace(arch, blocks=blocks)

    def router(self) -> SigmoidRouter:
        return SigmoidRouter(self.n_group, self.topk_group, self.routed_scaling_factor)

    def sparse_layers(self) -> list[bool]:
        """Returns, for each layer, whether it has experts."""
        return [layer >= self.first_k_dense_replace for layer in range(self.num_hidden_layers)]

    def standard_name(self, stored: str) -> str | None:
        """Skips the layers for multi-token prediction, which are numbered after the model's."""
        layer = re.match(r"model\.layers\.(\d+)\.", stored)
        if layer and 0 <= int(layer[1]) - self.num_hidden_layers < self.num_nextn_predict_layers:
            return None
        return super().standard_name(stored)


@register_family
class DeepseekV3Config(SigmoidMixtureConfig):
    """The config of checkpoints whose `model_type` is `deepseek_v3`."""

    model_type = "deepseek_v3"
    torch_class = "DeepseekV3ForCausalLM"
    defaults: ClassVar = SigmoidMixtureConfig.defaults | {
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "num_key_value_heads": 128,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "rope_interleave": True,
        "max_position_embeddings": 4096,
        "eos_token_id": 1,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 3,
    }

    def architecture(self) -> Architecture:
        head_dim = self.qk_nope_head_dim + self.qk_rope_head_dim
        arch = replace(super().architecture(), head_dim=head_dim)
        attention = LatentAttention(
            arch.heads,
            arch.kv_heads,
            head_dim,
            query_rank=self.q_lora_rank,
            kv_rank=self.kv_lora_rank,
            rope_dim=self.qk_rope_head_dim,
            value_head_dim=self.v_head_dim,
            rope=arch.rope,
            scale=self._score_gain() * head_dim**-0.5,
            dropout=arch.attention_dropout,
            norm=Norm("rms", 1e-6),  # whatever `rms_norm_eps` says
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
        )
        blocks = tuple(replace(block, mixer=attention) for block in arch.blocks)
        return self.with_experts(replace(arch, blocks=blocks))

    def _score_gain(self) -> float:
        """Returns YaRN's factor on whole scores, the features that do not rotate included."""
        rope = self.rope_fields()
        if rope["rope_type"] == "default" or not rope.get("mscale_all_dim"):
            return 1.0
        return (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))) ** 2

    def rope(self, fields: Mapping[str, Any]) -> Rope:
        rope = make_rope(fields, self.qk_rope_head_dim, self.max_position_embeddings)
        return replace(rope, interleaved=bool(self.rope_interleave))
