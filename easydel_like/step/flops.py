"""The floating-point operations that a batch needs. Neither padding nor recomputation counts."""

from typing import NamedTuple, Self

from easydel_like.assembly.spec import ModelSpec
from easydel_like.models.declaration import LINEAR_ROLES
from easydel_like.models.parameters import EMBEDDINGS, HEAD, SCORE

# A multiply and an add for each weight: forward, for the input's gradient, and for its own.
PER_TRAINED_WEIGHT = 6
PER_FROZEN_WEIGHT = 4
# The backward pass of a mixer costs twice its forward pass.
PER_MIXING_FLOP = 3


class FlopCounter(NamedTuple):
    """A model's FLOPs in training, forward and backward."""

    per_token: float
    per_supervised_token: float
    per_image_token: float = 0  # in the tower's matrices

    @classmethod
    def of(cls, spec: ModelSpec) -> Self:
        def cost(path: str) -> float:
            parameter = spec.parameters[path]
            per_weight = PER_TRAINED_WEIGHT if spec.formats[path].trained else PER_FROZEN_WEIGHT
            adapter = PER_TRAINED_WEIGHT * spec.adapter_size(path)
            return parameter.active_share * (parameter.size * per_weight + adapter)

        head = next(path for path in (SCORE, HEAD, EMBEDDINGS) if path in spec.parameters)
        linear = [p for p in spec.parameters.values() if p.role in LINEAR_ROLES]
        matrices = [p.path for p in linear if not p.is_in_tower]
        patches = spec.arch.tower.merge**2 if spec.arch.tower else 0
        in_tower = sum(
            cost(p.path) * (patches if p.stacked else 1) for p in linear if p.is_in_tower
        )
        # A frozen tower has no backward pass.
        return cls(
            per_token=sum(cost(path) for path in matrices if path != head),
            per_supervised_token=cost(head),
            per_image_token=in_tower if spec.trains_tower else in_tower / 2,
        )

    def __call__(
        self, tokens: float, supervised_tokens: float, mixing_flops: float, image_tokens: float = 0
    ) -> float:
        """Returns a batch's FLOPs. `mixing_flops` are those of its mixers' forward pass."""
        return (
            self.per_token * tokens
            + self.per_supervised_token * supervised_tokens
            + self.per_image_token * image_tokens
            + PER_MIXING_FLOP * mixing_flops
        )
