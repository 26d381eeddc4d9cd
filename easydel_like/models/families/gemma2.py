"""Gemma 2: norms on both sides of each block, soft caps, and a window on every other layer."""

from dataclasses import replace
from typing import ClassVar

from easydel_like.models.architecture import Architecture
from easydel_like.models.config import register_family
from easydel_like.models.families.gemma import GemmaConfig


@register_family
class Gemma2Config(GemmaConfig):
    """The config of checkpoints whose `model_type` is `gemma2`.

    Args:
        **keywords: The fields of transformers' `Gemma2Config`. See `PretrainedConfig`.

    Example:
        >>> Gemma2Config(num_hidden_layers=2).architecture().layers
        2
    """

    model_type = "gemma2"
    torch_class = "Gemma2ForCausalLM"
    defaults: ClassVar = GemmaConfig.defaults | {
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "final_logit_softcapping": 30.0,
        "attn_logit_softcapping": 50.0,
    }
    renames: ClassVar = {
        "attention_output_norm": "post_attention_layernorm",
        "post_attention_layernorm": "pre_feedforward_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    }

    def architecture(self) -> Architecture:
        return replace(
            super().architecture(),
            activation=self.hidden_activation,
            norm_outputs=True,
            attention_scale=self.query_pre_attn_scalar**-0.5,
            attention_soft_cap=self.attn_logit_softcapping,
            logit_soft_cap=self.final_logit_softcapping,
            window=self.sliding_window,
            sliding=self.sliding_layers(
                [layer % 2 == 0 for layer in range(self.num_hidden_layers)]
            ),
        )
