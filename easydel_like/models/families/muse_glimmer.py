"""Muse Glimmer's text model: Gemma 2's layer with gated attention, and no RoPE in full layers."""

from dataclasses import dataclass, replace
from typing import ClassVar

from easydel_like.models.architecture import Architecture, without_rope
from easydel_like.models.block import Block
from easydel_like.models.config import PretrainedConfig, register_family
from easydel_like.models.families.gemma2 import Gemma2Config
from easydel_like.models.mixers.attention import Attention
from easydel_like.models.norm import Norm
from easydel_like.models.scope import Hidden, Scope


@dataclass(frozen=True)
class NormedEmbeddings:
    """Normalises the embeddings before the first layer."""

    norm: Norm

    def __call__(self, scope: Scope, x: Hidden) -> Hidden:
        return self.norm(scope, "embed_norm", x)


@register_family
class MuseGlimmerTextConfig(PretrainedConfig):
    """The `text_config` of checkpoints whose `model_type` is `muse_glimmer`."""

    model_type = "muse_glimmer_text"
    torch_class = "MuseGlimmerTextModel"  # transformers has no text-only class with a head
    defaults: ClassVar = {
        "vocab_size": 202048,
        "hidden_size": 6656,
        "intermediate_size": 19968,
        "num_hidden_layers": 52,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "hidden_activation": "silu",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "post_norm_eps": 1e-8,
        "sliding_window": 2048,
        "layer_rope_theta": None,
        "qk_scale_factor": 3.87,
        "output_multiplier": 26**-0.5,
        "final_logit_softcapping": 20.0,
    }
    renames: ClassVar = Gemma2Config.renames

    def architecture(self) -> Architecture:
        # Counted from the last layer, every fourth is a full one.
        usually_sliding = [n % 4 != 0 for n in reversed(range(self.num_hidden_layers))]
        arch = super().architecture()
        arch = replace(
            arch,
            activation=self.hidden_activation,
            norm_offset=1.0,
            qk_norm="head",
            attention_scale=self.qk_scale_factor * arch.head_dim**-0.5,
            window=self.sliding_window,
            sliding=self.sliding_layers(usually_sliding),
            after_embedding=NormedEmbeddings(Norm("bare_rms", self.rms_norm_eps)),
            final_norm=Norm("rms", self.rms_norm_eps),
            logit_scale=self.output_multiplier,
            logit_soft_cap=self.final_logit_softcapping,
        )
        arch = replace(arch, blocks=tuple(map(self._block, arch.blocks)))
        # transformers only asks whether a layer's theta is 0.
        return without_rope(arch, "layer_rope_theta", self.layer_rope_theta or usually_sliding)

    def _block(self, block: Block) -> Block:
        assert isinstance(block.mixer, Attention)
        head_norm = Norm("bare_rms", self.rms_norm_eps)
        output_norm = Norm("rms", self.post_norm_eps, offset=1.0)
        return replace(
            block,
            mixer=replace(block.mixer, norm=head_norm, output_gate="gate_proj"),
            mixer_output_norm=output_norm,
            feed_forward_output_norm=output_norm,
        )
