"""Qwen3-Next: Qwen3.5 with experts, but with fused projections and, optionally, dense layers."""

from typing import ClassVar

from easydel_like.models.config import register_family
from easydel_like.models.families.qwen3_5_moe_text import Qwen35MoeTextConfig, gated_mixture
from easydel_like.models.feed_forward.mlp import Mlp
from easydel_like.models.feed_forward.protocol import FeedForward
from easydel_like.models.mixers.delta_net import FusedGatedDeltaNet


@register_family
class Qwen3NextConfig(Qwen35MoeTextConfig):
    """The config of checkpoints whose `model_type` is `qwen3_next`."""

    model_type = "qwen3_next"
    torch_class = "Qwen3NextForCausalLM"
    delta_net = FusedGatedDeltaNet
    defaults: ClassVar = Qwen35MoeTextConfig.defaults | {
        "vocab_size": 151936,
        "intermediate_size": 5632,
        "num_hidden_layers": 48,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    }

    def feed_forward(self, layer: int) -> FeedForward:
        is_listed = layer in (self.mlp_only_layers or ())
        if is_listed or not self.num_experts or (layer + 1) % self.decoder_sparse_step:
            return Mlp(self.intermediate_size, activation=self.hidden_act)
        return gated_mixture(self, normalize=self.norm_topk_prob)
