"""Seed-OSS: Llama with biases on q, k and v, and with dropout."""

from dataclasses import replace
from typing import ClassVar

from easydel_like.models.architecture import Architecture
from easydel_like.models.config import PretrainedConfig, register_family


@register_family
class SeedOssConfig(PretrainedConfig):
    """The config of checkpoints whose `model_type` is `seed_oss`."""

    model_type = "seed_oss"
    torch_class = "SeedOssForCausalLM"
    defaults: ClassVar = {
        "vocab_size": 155136,
        "intermediate_size": 27648,
        "num_hidden_layers": 64,
        "num_attention_heads": 80,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 524288,
        "pad_token_id": 1,
        "eos_token_id": 2,
        "attention_bias": True,
        "attention_out_bias": False,
        "mlp_bias": False,
        "attention_dropout": 0.1,
        "residual_dropout": 0.1,
    }

    def architecture(self) -> Architecture:
        return replace(
            super().architecture(),
            output_bias=self.attention_out_bias,
            mlp_bias=self.mlp_bias,
            residual_dropout=self.residual_dropout,
        )
