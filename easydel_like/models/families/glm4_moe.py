"""GLM-4.5: DeepSeek-V3's experts under ordinary attention, of which half of each head rotates."""

from dataclasses import replace
from typing import Any, ClassVar

from easydel_like.models.architecture import Architecture
from easydel_like.models.config import register_family
from easydel_like.models.families.deepseek_v3 import SigmoidMixtureConfig


@register_family
class Glm4MoeConfig(SigmoidMixtureConfig):
    """The config of checkpoints whose `model_type` is `glm4_moe`."""

    model_type = "glm4_moe"
    torch_class = "Glm4MoeForCausalLM"
    defaults: ClassVar = SigmoidMixtureConfig.defaults | {
        "vocab_size": 151552,
        "intermediate_size": 10944,
        "num_hidden_layers": 46,
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "use_qk_norm": False,
        "partial_rotary_factor": 0.5,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 128,
        "routed_scaling_factor": 1.0,
        "first_k_dense_replace": 1,
    }

    def architecture(self) -> Architecture:
        arch = replace(super().architecture(), output_bias=False)
        return self.with_experts(replace(arch, qk_norm="head" if self.use_qk_norm else None))

    def rope_fields(self) -> dict[str, Any]:
        return {"partial_rotary_factor": self.partial_rotary_factor} | super().rope_fields()

    def to_dict(self) -> dict[str, Any]:
        """transformers 4 reads the share that rotates from the top level."""
        share = self.rope_fields()["partial_rotary_factor"]
        return super().to_dict() | {"partial_rotary_factor": share}
