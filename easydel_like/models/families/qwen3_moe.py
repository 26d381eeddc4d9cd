"""Qwen3 with experts in every layer, or in some."""

from dataclasses import replace
from typing import Any, ClassVar

from easydel_core.errors import UserError
from easydel_like.models.architecture import Architecture
from easydel_like.models.config import PretrainedConfig, register_family
from easydel_like.models.families.qwen3 import Qwen3Config
from easydel_like.models.feed_forward.mlp import Mlp
from easydel_like.models.feed_forward.routers import Experts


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
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "head_dim": None,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
        "output_router_logits": False,
        "router_aux_loss_coef": 1e-3,
    }

    def architecture(self) -> Architecture:
        is_dense = dense_layers(self)
        arch = replace(super().architecture(), sliding=())
        count = self.get("num_local_experts", self.num_experts)
        if not count:
            return arch
        aux_loss = self.router_aux_loss_coef if self.output_router_logits else 0.0
        experts = Experts(count, self.num_experts_per_tok, self.norm_topk_prob, aux_loss)
        arch = replace(arch, mlp_size=self.moe_intermediate_size, experts=experts)
        if not any(is_dense):
            return arch
        mlp = Mlp(self.intermediate_size, activation=self.hidden_act)
        blocks = tuple(
            replace(block, feed_forward=mlp) if is_dense[layer] else block
            for layer, block in enumerate(arch.blocks)
        )
        return replace(arch, blocks=blocks)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"num_experts": self.get("num_local_experts", self.num_experts)}


def dense_layers(config: PretrainedConfig) -> list[bool]:
    """Returns, for each layer of a Qwen with experts, whether it has a plain MLP instead."""
    step = config.decoder_sparse_step
    if step < 1:
        raise UserError(f"decoder_sparse_step is {step}: expected a positive integer.")
    listed = config.mlp_only_layers or ()
    return [n in listed or (n + 1) % step != 0 for n in range(config.num_hidden_layers)]
