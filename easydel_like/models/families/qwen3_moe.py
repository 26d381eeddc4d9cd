"""Qwen3 with experts in every layer."""

from dataclasses import replace
from typing import Any, ClassVar

from easydel_core.errors import UserError
from easydel_like.models.architecture import Architecture
from easydel_like.models.config import register_family
from easydel_like.models.families.qwen3 import Qwen3Config
from easydel_like.models.feed_forward.mixture import Experts


@register_family
class Qwen3MoeConfig(Qwen3Config):
    """The config of checkpoints whose `model_type` is `qwen3_moe`.

    Args:
        **keywords: The fields of transformers' `Qwen3MoeConfig`. See `PretrainedConfig`.

    Example:
        >>> Qwen3MoeConfig(num_hidden_layers=2).architecture().layers
        2
    """

    model_type = "qwen3_moe"
    torch_class = "Qwen3MoeForCausalLM"
    defaults: ClassVar = Qwen3Config.defaults | {
        "hidden_size": 2048,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "head_dim": None,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "output_router_logits": False,
        "router_aux_loss_coef": 1e-3,
    }

    def architecture(self) -> Architecture:
        self.refuse("mlp_only_layers")
        if self.decoder_sparse_step != 1:
            raise UserError(
                "decoder_sparse_step other than 1 is not supported: every layer must have experts."
            )
        aux_loss = self.router_aux_loss_coef if self.output_router_logits else 0.0
        count = self.get("num_local_experts", self.num_experts)
        experts = Experts(count, self.num_experts_per_tok, self.norm_topk_prob, aux_loss)
        return replace(
            super().architecture(), mlp_size=self.moe_intermediate_size, experts=experts, sliding=()
        )

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"num_experts": self.get("num_local_experts", self.num_experts)}
