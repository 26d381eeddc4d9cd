"""Qwen3.5's text model: three Gated DeltaNet layers for each layer of gated attention."""

from dataclasses import replace
from typing import Any, ClassVar

from easydel_like.models.architecture import Architecture
from easydel_like.models.config import PretrainedConfig, register_family
from easydel_like.models.feed_forward.mlp import Mlp
from easydel_like.models.feed_forward.protocol import FeedForward
from easydel_like.models.mixers.attention import Attention
from easydel_like.models.mixers.delta_net import GatedDeltaNet
from easydel_like.models.mixers.protocol import Mixer


@register_family
class Qwen35TextConfig(PretrainedConfig):
    """The config of checkpoints whose `model_type` is `qwen3_5_text`."""

    model_type = "qwen3_5_text"
    torch_class = "Qwen3_5ForCausalLM"
    delta_net: ClassVar[type[GatedDeltaNet]] = GatedDeltaNet
    attending: ClassVar[tuple[str, ...]] = ("full_attention",)  # its names in `layer_types`
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 248320,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    }

    def architecture(self) -> Architecture:
        flat = replace(super().architecture(), norm_offset=1.0, qk_norm="head")
        usual = flat.blocks[0]
        assert isinstance(usual.mixer, Attention)
        mixers: dict[str, Mixer] = {
            **dict.fromkeys(self.attending, replace(usual.mixer, output_gate="q_proj")),
            "linear_attention": self.delta_net(
                heads=self.linear_num_value_heads,
                groups=self.linear_num_key_heads,
                key_dim=self.linear_key_head_dim,
                value_dim=self.linear_value_head_dim,
                taps=self.linear_conv_kernel_dim,
                activation=self.hidden_act,
                norm_eps=self.rms_norm_eps,
            ),
        }
        by_interval = [
            "linear_attention" if (layer + 1) % self.full_attention_interval else "full_attention"
            for layer in range(flat.layers)
        ]
        blocks = tuple(
            replace(usual, mixer=mixers[kind], feed_forward=self.feed_forward(layer))
            for layer, kind in enumerate(self.layer_kinds(by_interval, known=mixers))
        )
        return replace(flat, blocks=blocks)

    def feed_forward(self, layer: int) -> FeedForward:
        """Returns one layer's feed-forward."""
        return Mlp(self.intermediate_size, activation=self.hidden_act)

    def rope_fields(self) -> dict[str, Any]:
        """On text, all three axes of mRoPE have the same position, which makes it plain RoPE."""
        return {"partial_rotary_factor": self.partial_rotary_factor} | super().rope_fields()

    def standard_name(self, stored: str) -> str | None:
        """Skips the multi-token predictor and any vision tower, as transformers does."""
        if stored.startswith(("mtp.", "model.visual.")):
            return None
        return super().standard_name(stored.replace("model.language_model.", "model."))
