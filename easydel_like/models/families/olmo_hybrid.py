"""OLMo Hybrid: three Gated DeltaNet layers for each of OLMo 2's, and as released no RoPE."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from easydel_like.models.architecture import Architecture
from easydel_like.models.block import Block
from easydel_like.models.config import register_family
from easydel_like.models.families.olmo2 import Olmo2Config
from easydel_like.models.mixers.delta_net import SplitGatedDeltaNet
from easydel_like.models.rope import Rope
from easydel_like.models.stored_forms import InParts
from easydel_like.models.weight_mapping import WeightMapping

STORED_NORMS = {
    ".attention_layer_norm.": ".input_layernorm.",
    ".feedforward_layer_norm.": ".post_attention_layernorm.",
}


@register_family
class OlmoHybridConfig(Olmo2Config):
    """The config of checkpoints whose `model_type` is `olmo_hybrid`."""

    model_type = "olmo_hybrid"
    torch_class = "OlmoHybridForCausalLM"
    has_several_layouts = True
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 100352,
        "hidden_size": 3840,
        "intermediate_size": 11008,
        "num_attention_heads": 30,
        "max_position_embeddings": 65536,
        "pad_token_id": 100277,
        "eos_token_id": 100257,
        "linear_num_key_heads": None,
        "linear_num_value_heads": None,
        "linear_key_head_dim": None,
        "linear_value_head_dim": None,
        "linear_conv_kernel_dim": 4,
        "linear_allow_neg_eigval": True,
    }
    renames: ClassVar = Olmo2Config.renames | {
        "linear_attn.out_proj": "linear_attn.o_proj",
        "linear_attn.norm": "linear_attn.o_norm",
    }

    def architecture(self) -> Architecture:
        arch = super().architecture()
        attending = arch.blocks[0]
        norm = arch.default_norm
        recurrent = Block(
            self._delta_net(),
            attending.feed_forward,
            mixer_input_norm=norm,
            feed_forward_input_norm=norm,
        )
        blocks = {"full_attention": attending, "linear_attention": recurrent}
        period = min(arch.layers, 4)
        usual = [
            "linear_attention" if (n + 1) % period else "full_attention" for n in range(arch.layers)
        ]
        return replace(arch, blocks=tuple(map(blocks.__getitem__, self.layer_kinds(usual, blocks))))

    def _delta_net(self) -> SplitGatedDeltaNet:
        groups = self.linear_num_key_heads or self.num_attention_heads
        key_dim = self.linear_key_head_dim or int(0.75 * self.hidden_size / groups)
        return SplitGatedDeltaNet(
            heads=self.linear_num_value_heads or self.num_attention_heads,
            groups=groups,
            key_dim=key_dim,
            value_dim=self.linear_value_head_dim or 2 * key_dim,
            taps=self.linear_conv_kernel_dim,
            activation=self.hidden_act,
            norm_eps=1e-5,  # whatever `rms_norm_eps` says
            highest_rate=2.0 if self.linear_allow_neg_eigval else 1.0,
        )

    def rope(self, fields: Any) -> Rope | None:  # type: ignore[override]
        return None if fields["rope_theta"] is None else super().rope(fields)

    def standard_name(self, stored: str) -> str | None:
        for name, ours in STORED_NORMS.items():
            stored = stored.replace(name, ours)
        return super().standard_name(stored)

    def weight_mappings(self) -> Sequence[WeightMapping]:
        return (InParts("conv1d.weight", tuple(f"{part}_conv1d.weight" for part in "qkv")),)
