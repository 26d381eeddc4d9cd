"""LFM2 with sigmoid-routed experts after its first few layers."""

from dataclasses import replace
from typing import ClassVar

from easydel_like.models.architecture import Architecture
from easydel_like.models.config import register_family
from easydel_like.models.families.lfm2 import Lfm2Config
from easydel_like.models.feed_forward.mixture import MixtureOfExperts
from easydel_like.models.feed_forward.routers import Experts, SigmoidRouter


@register_family
class Lfm2MoeConfig(Lfm2Config):
    """The config of checkpoints whose `model_type` is `lfm2_moe`."""

    model_type = "lfm2_moe"
    torch_class = "Lfm2MoeForCausalLM"
    defaults: ClassVar = Lfm2Config.defaults | {
        "hidden_size": 2048,
        "intermediate_size": 7168,
        "moe_intermediate_size": 1792,
        "num_dense_layers": 2,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "use_expert_bias": True,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": True,
    }

    def architecture(self) -> Architecture:
        arch = super().architecture()
        mixture = MixtureOfExperts(
            self.moe_intermediate_size,
            Experts(self.num_experts, self.num_experts_per_tok, self.norm_topk_prob),
            router=SigmoidRouter(
                scale=self.routed_scaling_factor,
                correction="expert_bias" if self.use_expert_bias else None,
                epsilon=1e-6,
            ),
        )
        dense = arch.blocks[: self.num_dense_layers]
        sparse = (replace(block, feed_forward=mixture) for block in arch.blocks[len(dense) :])
        return replace(arch, blocks=(*dense, *sparse))

    def mlp_size(self) -> int:
        return self.intermediate_size
