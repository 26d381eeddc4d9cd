"""LFM2: short gated convolutions in most layers, and attention with head norms in the rest."""

from dataclasses import replace
from typing import Any, ClassVar

from easydel_core.mesh import round_up
from easydel_like.models.architecture import Architecture
from easydel_like.models.config import PretrainedConfig, register_family
from easydel_like.models.mixers.convolution import ShortConvolution


@register_family
class Lfm2Config(PretrainedConfig):
    """The config of checkpoints whose `model_type` is `lfm2`."""

    model_type = "lfm2"
    torch_class = "Lfm2ForCausalLM"
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 65536,
        "hidden_size": 2560,
        "intermediate_size": 12288,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "rope_theta": 1e6,
        "norm_eps": 1e-5,
        "pad_token_id": 0,
        "eos_token_id": 2,
        "tie_word_embeddings": True,
        "conv_bias": False,
        "conv_L_cache": 3,
        "block_multiple_of": 256,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": True,
        "full_attn_idxs": None,
    }
    renames: ClassVar = {
        "model.norm": "model.embedding_norm",
        "input_layernorm": "operator_norm",
        "post_attention_layernorm": "ffn_norm",
        "o_proj": "out_proj",
        "q_norm": "q_layernorm",
        "k_norm": "k_layernorm",
        "mlp": "feed_forward",
        "gate_proj": "w1",
        "up_proj": "w3",
        "down_proj": "w2",
    }

    def __init__(self, **keywords: Any) -> None:
        if "tie_embedding" in keywords:  # the releases' spelling
            keywords["tie_word_embeddings"] = keywords.pop("tie_embedding")
        super().__init__(**keywords)

    def architecture(self) -> Architecture:
        flat = replace(
            super().architecture(),
            mlp_size=self.mlp_size(),
            activation="silu",
            norm_eps=self.norm_eps,
            qk_norm="head",
            qkv_bias=False,
            output_bias=False,
            attention_dropout=0.0,
        )
        convolution = ShortConvolution(
            self.hidden_size, taps=self.conv_L_cache, bias=self.conv_bias
        )
        blocks = {
            "full_attention": flat.blocks[0],
            "conv": replace(flat.blocks[0], mixer=convolution),
        }
        layers = range(flat.layers)
        attending = layers if self.full_attn_idxs is None else self.full_attn_idxs
        listed = ["full_attention" if layer in attending else "conv" for layer in layers]
        kinds = self.layer_kinds(listed, known=blocks)
        return replace(flat, blocks=tuple(blocks[kind] for kind in kinds))

    def mlp_size(self) -> int:
        """Returns the MLP's real width, which is not the one that the config states."""
        size: int = self.get("block_ff_dim", self.intermediate_size)
        if not self.block_auto_adjust_ff_dim:
            return size
        size = 2 * size // 3
        if self.block_ffn_dim_multiplier is None:
            return size
        return round_up(int(self.block_ffn_dim_multiplier * size), self.block_multiple_of)
