"""Qwen3.5's text model with routed experts, and a shared one that has a gate."""

from typing import ClassVar

from easydel_like.models.config import PretrainedConfig, register_family
from easydel_like.models.families.qwen3_5_text import Qwen35TextConfig
from easydel_like.models.feed_forward.mixture import MixtureOfExperts, SharedExpert
from easydel_like.models.feed_forward.mlp import Mlp
from easydel_like.models.feed_forward.protocol import FeedForward
from easydel_like.models.feed_forward.routers import Experts


@register_family
class Qwen35MoeTextConfig(Qwen35TextConfig):
    """The config of checkpoints whose `model_type` is `qwen3_5_moe_text`."""

    model_type = "qwen3_5_moe_text"
    torch_class = "Qwen3_5MoeForCausalLM"
    defaults: ClassVar = Qwen35TextConfig.defaults | {
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "output_router_logits": False,
        "router_aux_loss_coef": 1e-3,
    }

    def feed_forward(self, layer: int) -> FeedForward:
        return gated_mixture(self, normalize=True)


def gated_mixture(config: PretrainedConfig, *, normalize: bool) -> MixtureOfExperts:
    """Returns a layer's experts. `normalize` rescales the chosen ones' weights to sum to 1."""
    aux_loss = config.router_aux_loss_coef if config.output_router_logits else 0.0
    shared = Mlp(config.shared_expert_intermediate_size, activation=config.hidden_act)
    return MixtureOfExperts(
        config.moe_intermediate_size,
        Experts(config.num_experts, config.num_experts_per_tok, normalize, aux_loss),
        activation=config.hidden_act,
        shared=SharedExpert(shared, name="shared_expert", gate="shared_expert_gate"),
    )
