"""gpt-oss: alternating windows, attention sinks, and clamped experts with biases."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from easydel_like.models.architecture import Architecture
from easydel_like.models.block import Block
from easydel_like.models.config import PretrainedConfig, register_family
from easydel_like.models.feed_forward.clamped_mixture import ClampedMixture, FlatBiases
from easydel_like.models.feed_forward.routers import Experts, SoftmaxRouter
from easydel_like.models.mixers.attention import Attention
from easydel_like.models.weight_mapping import WeightMapping, fused_experts

DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


@register_family
class GptOssConfig(PretrainedConfig):
    """The config of checkpoints whose `model_type` is `gpt_oss`."""

    model_type = "gpt_oss"
    torch_class = "GptOssForCausalLM"
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "attention_bias": True,
        "sliding_window": 128,
        "max_position_embeddings": 131072,
        "rope_theta": 1.5e5,
        "rms_norm_eps": 1e-5,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
        "output_router_logits": False,
        "router_aux_loss_coef": 1e-3,
    }

    def architecture(self) -> Architecture:
        experts = Experts(
            count=self.get("num_experts", self.num_local_experts),
            per_token=self.num_experts_per_tok,
            normalize=True,
            aux_loss=self.router_aux_loss_coef if self.output_router_logits else 0.0,
        )
        mixture = ClampedMixture(
            self.intermediate_size,
            experts,
            router=SoftmaxRouter("router", bias=True),
            limit=self.swiglu_limit,
            sharpness=self.swiglu_alpha,
        )

        def with_own_parts(block: Block) -> Block:
            assert isinstance(block.mixer, Attention)
            return replace(block, mixer=replace(block.mixer, sinks=True), feed_forward=mixture)

        sliding = self.sliding_layers([layer % 2 == 0 for layer in range(self.num_hidden_layers)])
        arch = replace(super().architecture(), window=self.sliding_window, sliding=sliding)
        return replace(arch, experts=experts, blocks=tuple(map(with_own_parts, arch.blocks)))

    def rope_fields(self) -> dict[str, Any]:
        is_given = self.get("rope_scaling") or self.get("rope_parameters")
        return super().rope_fields() | ({} if is_given else DEFAULT_ROPE)

    def weight_mappings(self) -> Sequence[WeightMapping]:
        gate_and_up, down = fused_experts({}, exported=True)
        return (
            replace(gate_and_up, interleaved=True, transposed=True),
            replace(down, transposed=True),
            FlatBiases(self.get("num_experts", self.num_local_experts)),
        )
