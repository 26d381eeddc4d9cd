"""Gemma 3's text model: Gemma 2 with head norms and two RoPEs."""

from dataclasses import replace
from typing import Any, ClassVar

from easydel_like.models.architecture import Architecture
from easydel_like.models.config import register_family
from easydel_like.models.families.gemma2 import Gemma2Config
from easydel_like.models.rope import fields_of_layer_type


@register_family
class Gemma3TextConfig(Gemma2Config):
    """The config of checkpoints whose `model_type` is `gemma3_text`.

    Args:
        **keywords: The fields of transformers' `Gemma3TextConfig`. See `PretrainedConfig`.

    Example:
        >>> Gemma3TextConfig(num_hidden_layers=2).architecture().layers
        2
    """

    model_type = "gemma3_text"
    torch_class = "Gemma3ForCausalLM"
    defaults: ClassVar = Gemma2Config.defaults | {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "final_logit_softcapping": None,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "sliding_window_pattern": 6,
    }

    def architecture(self) -> Architecture:
        layers = range(1, self.num_hidden_layers + 1)
        return replace(
            super().architecture(),
            qk_norm="head",
            attention_soft_cap=None,  # transformers does not apply it to this family
            sliding=self.sliding_layers(
                [layer % self.sliding_window_pattern != 0 for layer in layers]
            ),
            sliding_rope=self.rope(self.sliding_rope_fields()),
        )

    def sliding_rope_fields(self) -> dict[str, Any]:
        return fields_of_layer_type(self.fields, "sliding_attention", self.rope_local_base_freq)

    def rope_fields(self) -> dict[str, Any]:
        return fields_of_layer_type(self.fields, "full_attention", self.rope_theta)

    def to_dict(self) -> dict[str, Any]:
        local = self.sliding_rope_fields()
        return super().to_dict() | {"rope_local_base_freq": local["rope_theta"]}
