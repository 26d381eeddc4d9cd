"""OLMo 2: norms after each block instead of before, and across all heads of q and k."""

from dataclasses import replace
from typing import Any, ClassVar

from easydel_like.models.architecture import Architecture
from easydel_like.models.config import PretrainedConfig, register_family


@register_family
class Olmo2Config(PretrainedConfig):
    """The config of checkpoints whose `model_type` is `olmo2`.

    Args:
        **keywords: The fields of transformers' `Olmo2Config`. See `PretrainedConfig`.

    Example:
        >>> Olmo2Config(num_hidden_layers=2).architecture().layers
        2
    """

    model_type = "olmo2"
    torch_class = "Olmo2ForCausalLM"
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 50304,
        "intermediate_size": 11008,
        "pad_token_id": 1,
        "rms_norm_eps": 1e-5,
    }
    renames: ClassVar = {
        "attention_output_norm": "post_attention_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    }

    def architecture(self) -> Architecture:
        return replace(
            super().architecture(), norm_inputs=False, norm_outputs=True, qk_norm="projection"
        )
