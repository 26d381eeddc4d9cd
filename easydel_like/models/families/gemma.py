"""Gemma: scaled embeddings, and norms whose scale is stored less 1."""

from dataclasses import replace
from typing import Any, ClassVar

from easydel_like.models.architecture import Architecture
from easydel_like.models.config import PretrainedConfig, register_family


@register_family
class GemmaConfig(PretrainedConfig):
    """The config of checkpoints whose `model_type` is `gemma`.

    Args:
        **keywords: The fields of transformers' `GemmaConfig`. See `PretrainedConfig`.

    Example:
        >>> GemmaConfig(num_hidden_layers=2).architecture().layers
        2
    """

    model_type = "gemma"
    torch_class = "GemmaForCausalLM"
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 256000,
        "hidden_size": 3072,
        "intermediate_size": 24576,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "head_dim": 256,
        "hidden_act": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192,
        "pad_token_id": 0,
        "tie_word_embeddings": True,
    }

    def architecture(self) -> Architecture:
        # The first releases say "gelu" and mean its tanh form.
        activation = "gelu_pytorch_tanh" if self.hidden_act == "gelu" else self.hidden_act
        return replace(
            super().architecture(),
            activation=activation,
            embedding_scale=self.hidden_size**0.5,
            norm_offset=1.0,
        )
