"""Mistral: Llama with a sliding window."""

from dataclasses import replace
from typing import ClassVar

from easydel_like.models.architecture import Architecture
from easydel_like.models.config import PretrainedConfig, register_family


@register_family
class MistralConfig(PretrainedConfig):
    """The config of checkpoints whose `model_type` is `mistral`.

    Args:
        **keywords: The fields of transformers' `MistralConfig`. See `PretrainedConfig`.

    Example:
        >>> MistralConfig(num_hidden_layers=2).architecture().layers
        2
    """

    model_type = "mistral"
    torch_class = "MistralForCausalLM"
    defaults: ClassVar = {
        "vocab_size": 32000,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }

    def architecture(self) -> Architecture:
        sliding = self.sliding_layers([])
        return replace(
            super().architecture(),
            qkv_bias=False,
            output_bias=False,
            window=self.sliding_window,
            sliding=sliding,
        )
