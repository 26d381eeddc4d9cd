"""Granite 4: Mamba-2 or attention, then a shared MLP with optional experts beside it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from easydel_like.models.architecture import Architecture
from easydel_like.models.config import register_family
from easydel_like.models.families.granite import GraniteConfig
from easydel_like.models.feed_forward.mixture import MixtureOfExperts, SharedExpert
from easydel_like.models.feed_forward.mlp import Mlp
from easydel_like.models.feed_forward.protocol import FeedForward
from easydel_like.models.feed_forward.routers import Experts, SoftmaxRouter
from easydel_like.models.mixers.attention import Attention
from easydel_like.models.mixers.mamba import Mamba2, time_step_limits
from easydel_like.models.weight_mapping import Fused, WeightMapping, fused_experts

EXPERT = "block_sparse_moe.experts.*"


@register_family
class GraniteMoeHybridConfig(GraniteConfig):
    """The config of checkpoints whose `model_type` is `granitemoehybrid`."""

    model_type = "granitemoehybrid"
    torch_class = "GraniteMoeHybridForCausalLM"
    defaults: ClassVar[dict[str, Any]] = GraniteConfig.defaults | {
        "position_embedding_type": None,
        "layers_block_type": None,
        "shared_intermediate_size": 1024,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "output_router_logits": False,
        "router_aux_loss_coef": 1e-3,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_conv_bias": True,
        "mamba_proj_bias": False,
        "time_step_limit": None,
    }
    renames: ClassVar = {
        "mlp": "block_sparse_moe",
        "mlp.shared_experts.gate_up_proj": "shared_mlp.input_linear",
        "mlp.shared_experts.down_proj": "shared_mlp.output_linear",
        "mlp.gate_up_proj": "shared_mlp.input_linear",  # in a model without experts
        "mlp.down_proj": "shared_mlp.output_linear",
    }

    def architecture(self) -> Architecture:
        granite = super().architecture()
        usual = replace(granite.blocks[0], feed_forward=self._feed_forward())
        attention = usual.mixer
        assert isinstance(attention, Attention)
        if self.position_embedding_type != "rope":
            attention = replace(attention, rope=None)
        mixers = {
            "linear_attention": self._mamba(),
            "mamba": self._mamba(),
            "full_attention": attention,
            "attention": attention,
        }
        kinds = self.layer_kinds(self.layers_block_type or ["mamba"] * granite.layers, known=mixers)
        return replace(granite, blocks=tuple(replace(usual, mixer=mixers[kind]) for kind in kinds))

    def _mamba(self) -> Mamba2:
        return Mamba2(
            heads=self.mamba_n_heads,
            groups=self.mamba_n_groups,
            key_dim=self.mamba_d_state,
            value_dim=self.mamba_expand * self.hidden_size // self.mamba_n_heads,
            taps=self.mamba_d_conv,
            convolution_bias=self.mamba_conv_bias,
            activation=self.hidden_act,
            norm_eps=self.rms_norm_eps,
            bias=self.mamba_proj_bias,
            time_step_limits=time_step_limits(self.time_step_limit),
        )

    def _feed_forward(self) -> FeedForward:
        shared = Mlp(self.shared_intermediate_size, activation=self.hidden_act, form="fused_gated")
        if not self.num_local_experts:
            return shared
        aux_loss = self.router_aux_loss_coef if self.output_router_logits else 0.0
        return MixtureOfExperts(
            self.intermediate_size,
            Experts(self.num_local_experts, self.num_experts_per_tok, True, aux_loss),
            activation=self.hidden_act,
            router=SoftmaxRouter("router"),
            shared=SharedExpert(shared),
        )

    def weight_mappings(self) -> Sequence[WeightMapping]:
        """Checkpoints have older names than transformers' modules. Either kind loads."""
        inward = (f"{EXPERT}.gate_proj.weight", f"{EXPERT}.up_proj.weight")
        return (
            *fused_experts({}, exported=False),
            Fused("block_sparse_moe.input_linear.weight", inward, axis=1),
            Fused("block_sparse_moe.output_linear.weight", (f"{EXPERT}.down_proj.weight",)),
            Fused("router.layer.weight", ("router.weight",)),
        )
