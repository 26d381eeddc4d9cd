"""OLMo: layer norms without parameters, and clipped q, k and v."""

from dataclasses import replace
from typing import ClassVar

from easydel_like.models.architecture import Architecture
from easydel_like.models.config import PretrainedConfig, register_family


@register_family
class OlmoConfig(PretrainedConfig):
    """The config of checkpoints whose `model_type` is `olmo`.

    Args:
        **keywords: The fields of transformers' `OlmoConfig`. See `PretrainedConfig`.

    Example:
        >>> OlmoConfig(num_hidden_layers=2).architecture().layers
        2
    """

    model_type = "olmo"
    torch_class = "OlmoForCausalLM"
    defaults: ClassVar = {
        "vocab_size": 50304,
        "intermediate_size": 11008,
        "pad_token_id": 1,
        "clip_qkv": None,
    }

    def architecture(self) -> Architecture:
        return replace(
            super().architecture(), norm="bare_layer", norm_eps=1e-5, clip_qkv=self.clip_qkv
        )
