"""Qwen3: Qwen2 with a norm on each head of q and k."""

from dataclasses import replace
from typing import ClassVar

from easydel_like.models.architecture import Architecture
from easydel_like.models.config import register_family
from easydel_like.models.families.qwen2 import Qwen2Config


@register_family
class Qwen3Config(Qwen2Config):
    """The config of checkpoints whose `model_type` is `qwen3`.

    Args:
        **keywords: The fields of transformers' `Qwen3Config`. See `PretrainedConfig`.

    Example:
        >>> Qwen3Config(num_hidden_layers=2).architecture().layers
        2
    """

    model_type = "qwen3"
    torch_class = "Qwen3ForCausalLM"
    defaults: ClassVar = Qwen2Config.defaults | {"head_dim": 128}

    def architecture(self) -> Architecture:
        bias = self.attention_bias
        return replace(super().architecture(), qk_norm="head", qkv_bias=bias, output_bias=bias)
