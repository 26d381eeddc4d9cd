"""Mixtral: Mistral with experts."""

from dataclasses import replace
from typing import ClassVar

from easydel_like.models.architecture import Architecture
from easydel_like.models.config import register_family
from easydel_like.models.families.mistral import MistralConfig
from easydel_like.models.feed_forward.mixture import Experts


@register_family
class MixtralConfig(MistralConfig):
    """The config of checkpoints whose `model_type` is `mixtral`.

    Args:
        **keywords: The fields of transformers' `MixtralConfig`. See `PretrainedConfig`.

    Example:
        >>> MixtralConfig(num_hidden_layers=2).architecture().layers
        2
    """

    model_type = "mixtral"
    torch_class = "MixtralForCausalLM"
    defaults: ClassVar = MistralConfig.defaults | {
        "sliding_window": None,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-5,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "output_router_logits": False,
        "router_aux_loss_coef": 1e-3,
        "router_jitter_noise": 0,
    }
    renames: ClassVar = {
        "mlp": "block_sparse_moe",
        "gate_proj": "w1",
        "down_proj": "w2",
        "up_proj": "w3",
    }

    def architecture(self) -> Architecture:
        aux_loss = self.router_aux_loss_coef if self.output_router_logits else 0.0
        experts = Experts(
            count=self.num_local_experts,
            per_token=self.num_experts_per_tok,
            normalize=True,
            aux_loss=aux_loss,
            jitter=self.router_jitter_noise,
        )
        return replace(super().architecture(), experts=experts, sliding=())

    def standard_name(self, stored: str) -> str | None:
        return super().standard_name(stored.replace(".mlp.", ".block_sparse_moe."))
