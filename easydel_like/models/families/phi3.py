"""Phi-3 and Phi-4: fused projections, partial rotary and longrope."""

from dataclasses import replace
from typing import Any, ClassVar

from easydel_like.models.architecture import Architecture
from easydel_like.models.config import PretrainedConfig, register_family


@register_family
class Phi3Config(PretrainedConfig):
    """The config of checkpoints whose `model_type` is `phi3`.

    Args:
        **keywords: The fields of transformers' `Phi3Config`. See `PretrainedConfig`.

    Example:
        >>> Phi3Config(num_hidden_layers=2).architecture().layers
        2
    """

    model_type = "phi3"
    torch_class = "Phi3ForCausalLM"
    defaults: ClassVar = {
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "pad_token_id": 32000,
        "sliding_window": None,
        "resid_pdrop": 0.0,
        "partial_rotary_factor": 1.0,
    }

    def architecture(self) -> Architecture:
        return replace(
            super().architecture(),
            fused_qkv=True,
            mlp="fused_gated",
            qkv_bias=False,
            output_bias=False,
            window=self.sliding_window,
            residual_dropout=self.resid_pdrop,
        )

    def rope_fields(self) -> dict[str, Any]:
        fields = {"partial_rotary_factor": self.partial_rotary_factor} | super().rope_fields()
        if fields["rope_type"] in ("su", "yarn"):  # earlier names
            original = self.original_max_position_embeddings
            fields |= {"rope_type": "longrope", "original_max_position_embeddings": original}
        return fields

    def to_dict(self) -> dict[str, Any]:
        """transformers 4 wants only the type and the factors in this family's `rope_scaling`."""
        fields = super().to_dict()
        rope = self.rope_fields()
        fields["partial_rotary_factor"] = rope["partial_rotary_factor"]
        if fields["rope_scaling"]:
            kept = ("short_factor", "long_factor", "factor", "attention_factor")
            fields["rope_scaling"] = {"type": rope["rope_type"]} | {
                name: rope[name] for name in kept if name in rope
            }
        return fields
