"""Qwen1.5-MoE and Qwen2-MoE: Qwen2 with routed experts, and a shared one that has a gate."""

from dataclasses import replace
from typing import ClassVar

from easydel_like.models.architecture import Architecture
from easydel_like.models.config import register_family
from easydel_like.models.families.qwen2 import Qwen2Config
from easydel_like.models.families.qwen3_5_moe_text import gated_mixture
from easydel_like.models.families.qwen3_moe import dense_layers


@register_family
class Qwen2MoeConfig(Qwen2Config):
    """The config of checkpoints whose `model_type` is `qwen2_moe`."""

    model_type = "qwen2_moe"
    torch_class = "Qwen2MoeForCausalLM"
    defaults: ClassVar = Qwen2Config.defaults | {
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "qkv_bias": True,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
        "output_router_logits": False,
        "router_aux_loss_coef": 1e-3,
    }

    def architecture(self) -> Architecture:
        usual = [n % 2 == 0 and n < self.max_window_layers for n in range(self.num_hidden_layers)]
        arch = replace(
            super().architecture(), qkv_bias=self.qkv_bias, sliding=self.sliding_layers(usual)
        )
        mixture = gated_mixture(self, normalize=self.norm_topk_prob)
        blocks = (
            block if is_dense else replace(block, feed_forward=mixture)
            for block, is_dense in zip(arch.blocks, dense_layers(self), strict=True)
        )
        return replace(arch, blocks=tuple(blocks))
