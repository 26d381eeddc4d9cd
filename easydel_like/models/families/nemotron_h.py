"""Nemotron-H: each layer is one norm and one of Mamba-2, attention, an MLP or experts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from easydel_core.errors import UserError
from easydel_like.models.architecture import Architecture
from easydel_like.models.block import Block
from easydel_like.models.config import PretrainedConfig, register_family
from easydel_like.models.feed_forward.mixture import Latent, MixtureOfExperts, SharedExpert
from easydel_like.models.feed_forward.mlp import Mlp
from easydel_like.models.feed_forward.routers import Experts, SigmoidRouter
from easydel_like.models.mixers.mamba import Mamba2, time_step_limits
from easydel_like.models.weight_mapping import Fused, PendingTensor, WeightMapping

# A layer's letter in `hybrid_override_pattern`, by each of its names in `layers_block_type`.
LETTERS = {
    "linear_attention": "M",
    "mamba": "M",
    "full_attention": "*",
    "attention": "*",
    "mlp": "-",
    "moe": "E",
}


class _ExportedAsBackbone(WeightMapping):
    """Checkpoints call the decoder `backbone`. In transformers and in adapters it is `model`."""

    def to_checkpoint(self, tensors: Mapping[str, PendingTensor]) -> dict[str, PendingTensor]:
        return {name.replace("model.", "backbone.", 1): x for name, x in tensors.items()}


@register_family
class NemotronHConfig(PretrainedConfig):
    """The config of checkpoints whose `model_type` is `nemotron_h`."""

    model_type = "nemotron_h"
    torch_class = "NemotronHForCausalLM"
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 131072,
        "intermediate_size": 21504,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 4096,
        "layer_norm_epsilon": 1e-5,
        "pad_token_id": 0,
        "eos_token_id": 2,
        "layers_block_type": None,
        "hybrid_override_pattern": "ME*-",
        "mlp_hidden_act": "relu2",
        "mlp_bias": False,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "mamba_hidden_act": "silu",
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "use_conv_bias": True,
        "use_bias": False,
        "time_step_limit": None,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 7688,
        "moe_shared_expert_intermediate_size": 7688,
        "moe_latent_size": None,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    }
    renames: ClassVar = {
        "embed_tokens": "embeddings",
        "model.norm": "model.norm_f",
        "input_layernorm": "norm",
        "post_attention_layernorm": "norm",
        "mamba": "mixer",
        "self_attn": "mixer",
        "mlp": "mixer",
    }

    def architecture(self) -> Architecture:
        pattern = self._pattern()
        flat = replace(
            super().architecture(),
            layers=len(pattern),
            rope=None,
            norm_eps=self.layer_norm_epsilon,
            qkv_bias=False,
            output_bias=False,
        )
        return replace(flat, blocks=tuple(self._block(letter, flat) for letter in pattern))

    def _pattern(self) -> Sequence[str]:
        """Returns a letter for each layer."""
        listed = self.layer_types or self.layers_block_type
        pattern = [LETTERS.get(kind, kind) for kind in listed or self.hybrid_override_pattern]
        if unknown := set(pattern) - set(LETTERS.values()):
            raise UserError(
                f"The model's config has a layer of the kind {min(unknown)!r}. Only Mamba-2 (M), "
                "attention (*), MLPs (-) and experts (E) are supported."
            )
        return pattern

    def _block(self, letter: str, flat: Architecture) -> Block:
        if letter in "M*":
            mixer = self._mamba() if letter == "M" else flat.blocks[0].mixer
            return Block(mixer, None, mixer_input_norm=flat.default_norm)
        feed_forward = self._mixture() if letter == "E" else self._mlp(self.intermediate_size)
        return Block(None, feed_forward, feed_forward_input_norm=flat.default_norm)

    def _mamba(self) -> Mamba2:
        """Where a field has two names, the older one wins, as in transformers."""
        return Mamba2(
            heads=self.mamba_num_heads,
            groups=self.get("mamba_n_groups", self.n_groups),
            key_dim=self.ssm_state_size,
            value_dim=self.mamba_head_dim,
            taps=self.get("mamba_d_conv", self.conv_kernel),
            convolution_bias=self.get("mamba_conv_bias", self.use_conv_bias),
            activation=self.mamba_hidden_act,
            norm_eps=self.layer_norm_epsilon,
            bias=self.use_bias,
            time_step_limits=time_step_limits(self.get("mamba_dt_limit", self.time_step_limit)),
        )

    def _mlp(self, size: int) -> Mlp:
        return Mlp(size, activation=self.mlp_hidden_act, form="plain", bias=self.mlp_bias)

    def _mixture(self) -> MixtureOfExperts:
        count = self.get("num_local_experts", self.n_routed_experts)
        return MixtureOfExperts(
            self.moe_intermediate_size,
            Experts(count, self.num_experts_per_tok, self.norm_topk_prob),
            activation=self.mlp_hidden_act,
            gated=False,
            router=SigmoidRouter(self.n_group, self.topk_group, self.routed_scaling_factor),
            shared=SharedExpert(self._mlp(self.moe_shared_expert_intermediate_size)),
            latent=Latent(self.moe_latent_size, self.mlp_bias) if self.moe_latent_size else None,
        )

    def standard_name(self, stored: str) -> str | None:
        """Skips the multi-token predictor, as transformers does."""
        return None if stored.startswith("mtp.") else stored.replace("backbone.", "model.", 1)

    def weight_mappings(self) -> Sequence[WeightMapping]:
        return (
            _ExportedAsBackbone(),
            Fused("experts.up_proj", ("experts.*.up_proj.weight",), exported=False),
            Fused("experts.down_proj", ("experts.*.down_proj.weight",), exported=False),
        )
