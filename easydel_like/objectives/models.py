"""The models that an objective calls."""

import dataclasses
from typing import NamedTuple

from jaxtyping import Array, Float

from easydel_core.linear_loss import linear_cross_entropy
from easydel_core.log_probs import token_log_probs
from easydel_core.lora import Tree
from easydel_core.loss import Objective, TokenScores
from easydel_like.assembly.spec import ModelSpec
from easydel_like.models.decoder import Output
from easydel_like.models.model import run_module
from easydel_like.objectives.batch import TokenBatch


@dataclasses.dataclass(frozen=True)
class Prediction:
    """A model's output for one batch. Its logits are never formed whole, so they cost no memory.

    Example:
      >>> log_probs = models.policy(batch).log_probs()
    """

    spec: ModelSpec
    batch: TokenBatch
    output: Output

    def log_probs(self) -> Float[Array, "rows length"]:
        """Returns each supervised target's log-probability, with its gradient, and 0 elsewhere."""
        return token_log_probs(
            self.output.hidden,
            self.output.head,
            self.batch.targets,
            self.batch.mask,
            soft_cap=self.spec.arch.logit_soft_cap,
            pallas=self.spec.model.config.execution.pallas_loss,
        )

    def cross_entropy(
        self, weights: Float[Array, "rows length"], form: Objective | None = None
    ) -> tuple[Float[Array, ""], TokenScores]:
        """Returns a weighted sum of the tokens' losses. It saves a matmul over `log_probs`.

        Args:
          weights: Each position's weight, such as `batch.mask`. It gets no gradient.
          form: Label smoothing and z-loss, if any.

        Returns:
          The sum, which has a gradient, and each token's scores, which have none: `cross_entropy`,
          `correct` and `entropy`.
        """
        return linear_cross_entropy(
            self.output.hidden,
            self.output.head,
            self.batch.targets,
            weights,
            form or Objective(),
            soft_cap=self.spec.arch.logit_soft_cap,
            pallas=self.spec.model.config.execution.pallas_loss,
        )


class BoundModel:
    """A model with its weights, for the length of one micro-batch."""

    def __init__(self, spec: ModelSpec, params: Tree) -> None:
        self._spec = spec
        self._params = params
        self.predictions: list[Prediction] = []  # the step reads the routers' load from these

    def __call__(self, batch: TokenBatch) -> Prediction:
        """Runs the model. A second call with the same batch costs nothing."""
        for earlier in self.predictions:
            if earlier.batch is batch:
                return earlier
        output = run_module(self._spec.model.module, self._params, batch.tokens)
        self.predictions.append(Prediction(self._spec, batch, output))
        return self.predictions[-1]


class Models(NamedTuple):
    """The models of a run, as `TrainingObjective.loss` gets them.

    Attributes:
      policy: The model that is trained. Call it with a batch to get a `Prediction`.

    Example:
      >>> prediction = models.policy(batch)
    """

    policy: BoundModel
