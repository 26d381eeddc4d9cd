"""LFM3: LFM2 with longer convolutions, gated and windowed attention, and output norms."""

from dataclasses import replace
from typing import Any, ClassVar

from easydel_like.models.architecture import Architecture, with_each_attention
from easydel_like.models.config import PretrainedConfig, register_family
from easydel_like.models.families.lfm2 import Lfm2Config
from easydel_like.models.mixers.convolution import ShortConvolution
from easydel_like.models.rope import fields_of_layer_type

KINDS = ("conv", "sliding_attention", "full_attention")
FULL_ROPE = {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5}
SLIDING_ROPE = {"rope_type": "default", "rope_theta": 1e4}


@register_family
class Lfm3Config(PretrainedConfig):
    """The config of checkpoints whose `model_type` is `lfm3`."""

    model_type = "lfm3"
    torch_class = "Lfm3ForCausalLM"
    has_several_layouts = True
    is_in_transformers_4 = False
    defaults: ClassVar = {
        "vocab_size": 128000,
        "hidden_size": 2048,
        "intermediate_size": 7680,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "max_position_embeddings": 128000,
        "rope_theta": 1e6,
        "norm_eps": 1e-5,
        "pad_token_id": 124893,
        "eos_token_id": 124900,
        "tie_word_embeddings": True,
        "conv_bias": False,
        "conv_L_cache": 7,
        "sliding_window": 256,
        "use_sandwich_norm": True,
        "use_attention_gate": True,
    }
    renames: ClassVar = {
        **{
            x: name
            for x, name in Lfm2Config.renames.items()
            if x not in ("o_proj", "q_norm", "k_norm")
        },
        "attention_output_norm": "post_operator_norm",
        "mlp_output_norm": "post_ffn_norm",
    }

    def architecture(self) -> Architecture:
        by_turns = ("sliding_attention", "conv", "full_attention", "conv")
        usual = [by_turns[n % 4] if n else "conv" for n in range(self.num_hidden_layers)]
        kinds = self.layer_kinds(usual, known=KINDS)
        arch = replace(
            super().architecture(),
            activation="silu",
            norm_eps=self.norm_eps,
            norm_outputs=self.use_sandwich_norm,
            qk_norm="head",
            window=self.sliding_window,
            sliding=tuple(kind == "sliding_attention" for kind in kinds),
            sliding_rope=self.rope(self.sliding_rope_fields()),
        )
        if self.use_attention_gate:
            arch = with_each_attention(arch, lambda mixer: replace(mixer, output_gate="g_proj"))
        mixer = ShortConvolution(self.hidden_size, taps=self.conv_L_cache, bias=self.conv_bias)
        pairs = zip(arch.blocks, kinds, strict=True)
        blocks = (replace(block, mixer=mixer) if kind == "conv" else block for block, kind in pairs)
        return replace(arch, blocks=tuple(blocks))

    def rope_fields(self) -> dict[str, Any]:
        return self._rope_of("full_attention", FULL_ROPE)

    def sliding_rope_fields(self) -> dict[str, Any]:
        return self._rope_of("sliding_attention", SLIDING_ROPE)

    def _rope_of(self, kind: str, usual: dict[str, Any]) -> dict[str, Any]:
        if not self.get("rope_parameters"):
            return dict(usual)
        return fields_of_layer_type(self.fields, kind, self.rope_theta)

    def standard_name(self, stored: str) -> str | None:
        return super().standard_name(stored.replace(".self_attn.gate_proj.", ".self_attn.g_proj."))
