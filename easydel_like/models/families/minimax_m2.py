"""MiniMax-M2: Mixtral with sigmoid routing, a norm across q's and k's heads, and partial RoPE."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from easydel_core.experts import Routing, route
from easydel_core.experts.routing import Scores
from easydel_like.models.architecture import Architecture
from easydel_like.models.config import register_family
from easydel_like.models.families.mixtral import MixtralConfig
from easydel_like.models.feed_forward.mixture import MixtureOfExperts
from easydel_like.models.feed_forward.routers import Experts, SigmoidRouter
from easydel_like.models.scope import Scope


@dataclass(frozen=True)
class BalancedSigmoidRouter(SigmoidRouter):
    """As in transformers, its balance loss is that of a softmax over the same logits."""

    has_balance_loss: ClassVar[bool] = True

    def routed(self, scope: Scope, logits: Scores, experts: Experts) -> Routing:
        by_softmax = route(logits, scope.tokens.example_length > 0, experts.per_token, False)
        return super().routed(scope, logits, experts)._replace(load=by_softmax.load)


@register_family
class MiniMaxM2Config(MixtralConfig):
    """The config of checkpoints whose `model_type` is `minimax_m2`."""

    model_type = "minimax_m2"
    torch_class = "MiniMaxM2ForCausalLM"
    defaults: ClassVar = MixtralConfig.defaults | {
        "vocab_size": 200064,
        "hidden_size": 3072,
        "intermediate_size": 1536,
        "num_hidden_layers": 62,
        "num_attention_heads": 48,
        "head_dim": 128,
        "rotary_dim": None,
        "max_position_embeddings": 196608,
        "rope_theta": 5e6,
        "rms_norm_eps": 1e-6,
        "eos_token_id": 200020,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    }

    def architecture(self) -> Architecture:
        arch = replace(super().architecture(), qk_norm="projection", window=None)
        assert arch.experts is not None
        router = BalancedSigmoidRouter(correction="e_score_correction_bias")
        mixture = MixtureOfExperts(
            arch.mlp_size, arch.experts, activation=arch.activation, router=router
        )
        return replace(arch, blocks=tuple(replace(x, feed_forward=mixture) for x in arch.blocks))

    def rope_fields(self) -> dict[str, Any]:
        share = (
            self.get("partial_rotary_factor") or (self.rotary_dim or self.head_dim) / self.head_dim
        )
        return {"partial_rotary_factor": share} | super().rope_fields()
