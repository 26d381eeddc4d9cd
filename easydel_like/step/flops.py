"""The floating-point operations that a batch needs. Neither padding nor recomputation counts."""

from typing import NamedTuple, Self

from easydel_like.assembly.spec import ModelSpec
from easydel_like.models.parameters import EMBEDDINGS, HEAD

# A multiply and an add for each weight: forward, for the input's gradient, and for its own.
PER_TRAINED_WEIGHT = 6
PER_FROZEN_WEIGHT = 4
# Two matmuls forward and four backward, for each feature of a query and a key that it sees.
PER_ATTENDED_FEATURE = 12


class FlopCounter(NamedTuple):
    """A model's FLOPs in training, forward and backward."""

    per_token: float
    per_supervised_token: float
    per_attended_pair: float

    @classmethod
    def of(cls, spec: ModelSpec) -> Self:
        arch = spec.arch

        def cost(path: str) -> float:
            parameter = spec.parameters[path]
            used_share = 1.0
            if arch.experts and parameter.experts:
                used_share = arch.experts.per_token / parameter.experts
            per_weight = PER_TRAINED_WEIGHT if spec.formats[path].trained else PER_FROZEN_WEIGHT
            adapter = PER_TRAINED_WEIGHT * spec.adapter_size(path)
            return parameter.size * used_share * per_weight + adapter

        matrices = [p.path for p in spec.parameters.values() if p.stacked and p.kind == "kernel"]
        return cls(
            per_token=sum(map(cost, matrices)),
            per_supervised_token=cost(EMBEDDINGS if arch.tied else HEAD),
            per_attended_pair=PER_ATTENDED_FEATURE * arch.heads * arch.head_dim,
        )

    def __call__(
        self, tokens: float = 0, supervised_tokens: float = 0, attended_pairs: float = 0
    ) -> float:
        return (
            self.per_token * tokens
            + self.per_supervised_token * supervised_tokens
            + self.per_attended_pair * attended_pairs
        )
