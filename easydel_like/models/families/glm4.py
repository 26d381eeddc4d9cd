"""GLM-4: norms around each branch, a fused MLP, and RoPE on neighbours in half of each head."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from easydel_like.models.architecture import Architecture
from easydel_like.models.config import PretrainedConfig, register_family
from easydel_like.models.rope import Rope


@register_family
class Glm4Config(PretrainedConfig):
    """The config of checkpoints whose `model_type` is `glm4`."""

    model_type = "glm4"
    torch_class = "Glm4ForCausalLM"
    defaults: ClassVar = {
        "vocab_size": 151552,
        "intermediate_size": 13696,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "partial_rotary_factor": 0.5,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1.5625e-7,
        "attention_bias": True,
        "pad_token_id": 151329,
        "eos_token_id": [151329, 151336, 151338],
    }
    renames: ClassVar = {
        "attention_output_norm": "post_self_attn_layernorm",
        "mlp_output_norm": "post_mlp_layernorm",
    }

    def architecture(self) -> Architecture:
        return replace(
            super().architecture(), norm_outputs=True, mlp="fused_gated", output_bias=False
        )

    def rope_fields(self) -> dict[str, Any]:
        return {"partial_rotary_factor": self.partial_rotary_factor} | super().rope_fields()

    def rope(self, fields: Mapping[str, Any]) -> Rope:
        return replace(super().rope(fields), interleaved=True)

    def to_dict(self) -> dict[str, Any]:
        """transformers 4 reads the share that rotates from the top level."""
        share = self.rope_fields()["partial_rotary_factor"]
        return super().to_dict() | {"partial_rotary_factor": share}
