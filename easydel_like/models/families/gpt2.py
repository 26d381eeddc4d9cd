"""GPT-2: learned positions, layer norms, biases everywhere and an ungated MLP."""

from typing import ClassVar

from easydel_like.models.architecture import Architecture
from easydel_like.models.config import NEVER_SUPPORTED, PretrainedConfig, register_family


@register_family
class GPT2Config(PretrainedConfig):
    """The config of checkpoints whose `model_type` is `gpt2`.

    Args:
        **keywords: The fields of transformers' `GPT2Config`. See `PretrainedConfig`.

    Example:
        >>> GPT2Config(n_layer=2).architecture().layers
        2
    """

    model_type = "gpt2"
    torch_class = "GPT2LMHeadModel"
    stores_inputs_first = True
    defaults: ClassVar = {
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "n_inner": None,
        "activation_function": "gelu_new",
        "resid_pdrop": 0.1,
        "embd_pdrop": 0.1,
        "attn_pdrop": 0.1,
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "tie_word_embeddings": True,
    }
    renames: ClassVar = {
        "model": "transformer",
        "layers": "h",
        "embed_tokens": "wte",
        "embed_positions": "wpe",
        "norm": "ln_f",
        "input_layernorm": "ln_1",
        "post_attention_layernorm": "ln_2",
        "self_attn": "attn",
        "qkv_proj": "c_attn",
        "o_proj": "c_proj",
        "up_proj": "c_fc",
        "down_proj": "c_proj",
    }

    def architecture(self) -> Architecture:
        self.refuse(*NEVER_SUPPORTED)
        return Architecture(
            vocab_size=self.vocab_size,
            hidden_size=self.n_embd,
            layers=self.n_layer,
            heads=self.n_head,
            kv_heads=self.n_head,
            head_dim=self.n_embd // self.n_head,
            mlp_size=self.n_inner or 4 * self.n_embd,
            tied=self.tie_word_embeddings,
            init_std=self.initializer_range,
            learned_positions=self.n_positions,
            norm="layer",
            norm_eps=self.layer_norm_epsilon,
            fused_qkv=True,
            qkv_bias=True,
            output_bias=True,
            attention_scale=None if self.scale_attn_weights else 1.0,
            scale_by_layer=self.scale_attn_by_inverse_layer_idx,
            mlp="plain",
            activation=self.activation_function,
            mlp_bias=True,
            embedding_dropout=self.embd_pdrop,
            attention_dropout=self.attn_pdrop,
            residual_dropout=self.resid_pdrop,
        )

    def standard_name(self, stored: str) -> str | None:
        """The original checkpoints have no prefix, and store the causal mask."""
        if stored.endswith((".attn.bias", ".attn.masked_bias")):
            return None
        return (
            stored if stored.startswith(("transformer.", "lm_head.")) else f"transformer.{stored}"
        )
