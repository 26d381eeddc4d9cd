"""Llama 1 to 3, and the many models that share its layout."""

from dataclasses import replace
from typing import ClassVar

from easydel_like.models.architecture import Architecture
from easydel_like.models.config import PretrainedConfig, register_family


@register_family
class LlamaConfig(PretrainedConfig):
    model_type = "llama"
    torch_class = "LlamaForCausalLM"
    defaults: ClassVar = {"vocab_size": 32000, "intermediate_size": 11008, "mlp_bias": False}

    def architecture(self) -> Architecture:
        return replace(super().architecture(), mlp_bias=self.mlp_bias)
