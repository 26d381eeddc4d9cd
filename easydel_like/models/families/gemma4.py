"""Gemma 4's text model: dense, with experts, or with shared keys and an input for each layer."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from easydel_core.errors import UserError
from easydel_like.models.architecture import Architecture
from easydel_like.models.config import PretrainedConfig, register_family
from easydel_like.models.families.gemma2 import Gemma2Config
from easydel_like.models.feed_forward.mixture import SharedExpert
from easydel_like.models.feed_forward.mlp import Mlp
from easydel_like.models.feed_forward.parallel_mixture import ParallelMixture, ScaledRouter
from easydel_like.models.feed_forward.protocol import FeedForward
from easydel_like.models.feed_forward.routers import Experts
from easydel_like.models.layer_inputs import LayerInputs, ScaledBlock
from easydel_like.models.mixers.attention import Attention
from easydel_like.models.mixers.shared_keys import SharedKeyAttention
from easydel_like.models.norm import Norm
from easydel_like.models.rope import make_rope
from easydel_like.models.weight_mapping import WeightMapping, fused_experts

SLIDING = "sliding_attention"
FULL = "full_attention"
DEFAULT_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}


@register_family
class Gemma4UnifiedTextConfig(PretrainedConfig):
    """The config of checkpoints whose `model_type` is `gemma4_unified_text`: the dense model."""

    model_type = "gemma4_unified_text"
    torch_class = "Gemma4UnifiedForCausalLM"
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 262144,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 30,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "num_global_key_value_heads": None,
        "per_layer_config": None,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 262144,
        "pad_token_id": 0,
        "tie_word_embeddings": True,
        "sliding_window": 1024,
        "final_logit_softcapping": None,
        "use_bidirectional_attention": "vision",  # which leaves text causal
        "attention_k_eq_v": False,
        "num_kv_shared_layers": 0,
        "use_double_wide_mlp": False,
    }
    renames: ClassVar = Gemma2Config.renames

    def architecture(self) -> Architecture:
        self.refuse("rope_scaling")
        if self.use_bidirectional_attention != "vision":
            self.refuse("use_bidirectional_attention")
        layers = range(self.num_hidden_layers)
        sliding = self.sliding_layers([layer % 6 != 5 for layer in layers])
        arch = replace(
            super().architecture(),
            embedding_scale=self.hidden_size**0.5,
            logit_soft_cap=self.final_logit_softcapping,
            sliding=(*sliding[:-1], False),  # transformers makes the last layer a full one
        )
        if set(arch.sliding[: self._first_sharing_layer]) != set(arch.sliding):
            raise UserError(
                f"num_kv_shared_layers is {self.num_kv_shared_layers}, which leaves a kind of "
                "layer with no keys to share. Check it against layer_types."
            )
        return replace(arch, blocks=tuple(self.block(arch, layer) for layer in layers))

    @property
    def _first_sharing_layer(self) -> int:
        return max(self.num_hidden_layers - self.num_kv_shared_layers, 0)

    def block(self, arch: Architecture, layer: int) -> ScaledBlock:
        """Returns the description of one layer."""
        norm = arch.default_norm
        is_wide = self.use_double_wide_mlp and layer >= self._first_sharing_layer
        return ScaledBlock(
            self._attention(arch, layer),
            Mlp(arch.mlp_size * (2 if is_wide else 1), activation=self.hidden_activation),
            mixer_input_norm=norm,
            mixer_output_norm=norm,
            feed_forward_input_norm=norm,
            feed_forward_output_norm=norm,
        )

    def _attention(self, arch: Architecture, layer: int) -> Attention:
        kind = SLIDING if arch.sliding[layer] else FULL
        sizes = self._own_sizes(layer, kind)
        head_dim = sizes.get("head_dim", arch.head_dim)
        attention = Attention(
            arch.heads,
            sizes.get("num_key_value_heads", arch.kv_heads),
            head_dim,
            rope=make_rope(self._rope_of(kind), head_dim, self.max_position_embeddings),
            window=self.sliding_window if kind == SLIDING else None,
            scale=1.0,
            dropout=arch.attention_dropout,
            qk_norm="head",
            norm=arch.default_norm,
            qkv_bias=arch.qkv_bias,
            output_bias=arch.output_bias,
            value_norm=Norm("bare_rms", arch.norm_eps),
            keys_as_values=self.attention_k_eq_v and kind == FULL,
        )
        if layer >= self._first_sharing_layer:
            return SharedKeyAttention(**vars(attention), source=kind)
        # Only the last one's are read, but layers that all do the same can share a stack.
        return replace(attention, shared_as=kind) if self.num_kv_shared_layers else attention

    def _own_sizes(self, layer: int, kind: str) -> dict[str, int]:
        """Returns the sizes in which a layer's heads differ from the config's, however given."""
        if "per_layer_config" in self.fields:
            by_layer = {int(number): own for number, own in (self.per_layer_config or {}).items()}
            sizes = by_layer.get(layer, {})
            if others := sizes.keys() - {"head_dim", "num_key_value_heads"}:
                raise UserError(
                    f"per_layer_config sets {min(others)}, but only head_dim and "
                    "num_key_value_heads may differ by layer. Use a checkpoint without it."
                )
            return sizes
        if kind == SLIDING:
            return {}
        sizes = {"head_dim": self.global_head_dim}
        if self.attention_k_eq_v and self.num_global_key_value_heads:
            sizes["num_key_value_heads"] = self.num_global_key_value_heads
        return sizes

    def _rope_of(self, kind: str) -> dict[str, Any]:
        given = (self.get("rope_parameters") or DEFAULT_ROPE).get(kind) or {}
        if "rope_theta" not in given:
            raise UserError(f"rope_parameters has no rope_theta for {kind}. Add it to the config.")
        return {"rope_type": "default"} | given

    def rope_fields(self) -> dict[str, Any]:
        return self._rope_of(FULL)

    def sliding_rope_fields(self) -> dict[str, Any]:
        return self._rope_of(SLIDING)

    def standard_name(self, stored: str) -> str | None:
        """Releases keep the unused key and value tensors of the layers that share another's."""
        match = re.search(r"layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.", stored)
        is_unused = match and int(match[1]) >= self._first_sharing_layer
        return None if is_unused else super().standard_name(stored)

    def to_dict(self) -> dict[str, Any]:
        """transformers 4 lacks this family, and its `rope_scaling` would replace both RoPEs."""
        older = ("rope_theta", "rope_scaling")
        return {name: value for name, value in super().to_dict().items() if name not in older}


@register_family
class Gemma4TextConfig(Gemma4UnifiedTextConfig):
    """The config of checkpoints whose `model_type` is `gemma4_text`."""

    model_type = "gemma4_text"
    torch_class = "Gemma4ForCausalLM"
    defaults: ClassVar = Gemma4UnifiedTextConfig.defaults | {
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "use_bidirectional_attention": None,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
        "enable_moe_block": False,
        "num_experts": None,
        "top_k_experts": None,
        "moe_intermediate_size": None,
    }

    def architecture(self) -> Architecture:
        return replace(super().architecture(), after_embedding=self._layer_inputs())

    def block(self, arch: Architecture, layer: int) -> ScaledBlock:
        block = replace(super().block(arch, layer), layer_inputs=self._layer_inputs())
        if not self.enable_moe_block:
            return block
        assert isinstance(block.feed_forward, Mlp)
        mixture = self._mixture(block.feed_forward, arch.default_norm)
        return replace(block, feed_forward=mixture, feed_forward_input_norm=None)

    def _layer_inputs(self) -> LayerInputs | None:
        if not self.hidden_size_per_layer_input:
            return None
        if self.vocab_size > self.vocab_size_per_layer_input:
            raise UserError(
                f"The model's per-layer embeddings have {self.vocab_size_per_layer_input} rows, "
                f"too few for {self.vocab_size} tokens, and cannot grow. Use tokens that it has."
            )
        return LayerInputs(
            layers=self.num_hidden_layers,
            size=self.hidden_size_per_layer_input,
            vocab_size=self.vocab_size_per_layer_input,
            padding_id=self.pad_token_id,
            norm=Norm("rms", self.rms_norm_eps),
            activation=self.hidden_activation,
        )

    def _mixture(self, dense: Mlp, norm: Norm) -> FeedForward:
        for name in ("num_experts", "top_k_experts", "moe_intermediate_size"):
            if not self.get(name):
                raise UserError(f"The model's config sets enable_moe_block, so it needs {name}.")
        return ParallelMixture(
            self.moe_intermediate_size,
            Experts(self.num_experts, self.top_k_experts, normalize=True),
            activation=self.hidden_activation,
            router=ScaledRouter(norm.eps),
            shared=SharedExpert(dense, name="mlp"),
            norm=norm,
        )

    def weight_mappings(self) -> Sequence[WeightMapping]:
        return fused_experts(self.renames, exported=True)
