"""Qwen 1.5 to 2.5: Llama with biases on q, k and v."""

from dataclasses import replace
from typing import Any, ClassVar

from easydel_like.models.architecture import Architecture
from easydel_like.models.config import PretrainedConfig, register_family


@register_family
class Qwen2Config(PretrainedConfig):
    """The config of checkpoints whose `model_type` is `qwen2`.

    Args:
        **keywords: The fields of transformers' `Qwen2Config`. See `PretrainedConfig`.

    Example:
        >>> Qwen2Config(num_hidden_layers=2).architecture().layers
        2
    """

    model_type = "qwen2"
    torch_class = "Qwen2ForCausalLM"
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }

    def architecture(self) -> Architecture:
        return replace(
            super().architecture(),
            qkv_bias=True,
            output_bias=False,
            window=self.sliding_window if self.use_sliding_window else None,
            sliding=self.sliding_layers(
                [layer >= self.max_window_layers for layer in range(self.num_hidden_layers)]
            ),
        )
