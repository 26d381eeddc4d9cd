"""Llama 1 to 3, and the many models that share its layout."""

from dataclasses import replace
from typing import ClassVar

from easydel_like.models.architecture import Architecture
from easydel_like.models.config import PretrainedConfig, register_family


@register_family
class LlamaConfig(PretrainedConfig):
    """The config of checkpoints whose `model_type` is `llama`.

    Args:
        **keywords: The fields of transformers' `LlamaConfig`. See `PretrainedConfig`.

    Example:
        >>> LlamaConfig(num_hidden_layers=2).architecture().layers
        2
    """

    model_type = "llama"
    torch_class = "LlamaForCausalLM"
    defaults: ClassVar = {"vocab_size": 32000, "intermediate_size": 11008, "mlp_bias": False}

    def architecture(self) -> Architecture:
        return replace(super().architecture(), mlp_bias=self.mlp_bias)
