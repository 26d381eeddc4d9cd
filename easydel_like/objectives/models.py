"""The models that an objective calls."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from easydel_core.divergence import Factors, linear_divergence
from easydel_core.errors import UserError
from easydel_core.linear_loss import linear_cross_entropy
from easydel_core.log_probs import log_probs_and_scores
from easydel_core.lora import Tree
from easydel_core.loss import TokenLoss, TokenScores
from easydel_core.precision import precision_for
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
    soft_cap: float | None

    def at_temperature(self, temperature: float) -> "Prediction":
        """Returns the prediction whose logits are these, divided by a temperature.

        Args:
          temperature: A positive number.
        """
        if temperature == 1:
            return self
        # cap * tanh(z / cap) / t is the same function of z / t, with the cap divided too.
        output = self.output._replace(hidden=self.output.hidden / temperature)
        soft_cap = self.soft_cap and self.soft_cap / temperature
        return dataclasses.replace(self, output=output, soft_cap=soft_cap)

    def log_probs(self) -> Float[Array, "rows length"]:
        """Returns each supervised target's log-probability, with its gradient, and 0 elsewhere."""
        log_probs, _ = self.log_probs_and_scores()
        return log_probs

    def log_probs_and_scores(self) -> tuple[Float[Array, "rows length"], TokenScores]:
        """Returns `log_probs`, and the tokens' scores as `cross_entropy` gives them."""
        return log_probs_and_scores(
            self.output.hidden,
            self.output.head,
            _within_table(self.spec, self.batch.targets),
            self.batch.mask,
            soft_cap=self.soft_cap,
            pallas=self.spec.model.config.execution.pallas_loss,
        )

    def cross_entropy(
        self, weights: Float[Array, "rows length"], form: TokenLoss | None = None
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
            _within_table(self.spec, self.batch.targets),
            weights,
            form or TokenLoss(),
            soft_cap=self.soft_cap,
            pallas=self.spec.model.config.execution.pallas_loss,
        )

    def divergence(self, teacher: "Prediction", beta: float) -> Float[Array, ""]:
        """Returns the generalised Jensen-Shannon divergence, summed with `batch.weights`.

        Args:
          teacher: Another model's prediction for the same batch. It gets no gradient.
          beta: 0 gives KL(teacher, self), 1 gives KL(self, teacher), and 0.5 is symmetric.
        """
        rows = min(len(self.output.head), len(teacher.output.head))  # any others are padding
        return linear_divergence(
            Factors(self.output.hidden, self.output.head[:rows]),
            Factors(teacher.output.hidden, teacher.output.head[:rows]),
            self.batch.weights,
            beta,
            student_cap=self.soft_cap,
            teacher_cap=teacher.soft_cap,
        )

    def rewards(self) -> Float[Array, "rows length"]:
        """Returns a reward model's score at each position."""
        if not self.spec.arch.gives_score:
            raise UserError("The model has no score head. Set reward_model: true.")
        with precision_for(self.spec.model.dtype):
            return self.output.logits(soft_cap=None)[..., 0]


class BoundModel:
    """A model with its weights, for the length of one micro-batch."""

    def __init__(self, spec: ModelSpec, params: Tree, *, with_dropout: bool = True) -> None:
        self._spec = spec
        self._params = params
        self._with_dropout = with_dropout
        self.predictions: list[Prediction] = []  # the step reads the routers' load from these

    def __call__(self, batch: TokenBatch) -> Prediction:
        """Runs the model. A second call with the same batch costs nothing."""
        for earlier in self.predictions:
            if earlier.batch is batch:
                return earlier
        tokens = batch.tokens if self._with_dropout else batch.tokens._replace(seeds=None)
        tokens = tokens._replace(ids=_within_table(self._spec, tokens.ids))
        output = run_module(self._spec.model.module, self._params, tokens)
        self.predictions.append(
            Prediction(self._spec, batch, output, self._spec.arch.logit_soft_cap)
        )
        return self.predictions[-1]


def _within_table(spec: ModelSpec, ids: Int[Array, "rows length"]) -> Int[Array, "rows length"]:
    """Returns ids that a model has rows for.

    The policy may sample a padding row that a frozen model lacks. Its own last row stands in.
    """
    return ids if spec.abstract.trained else jnp.minimum(ids, spec.arch.vocab_size - 1)


def no_reference(batch: TokenBatch) -> Prediction:
    raise UserError(
        "The objective calls models.reference, and the run holds none. Give its class "
        "uses_reference = True. With precompute_ref_log_probs, call models.reference_log_probs."
    )


def no_teacher(batch: TokenBatch) -> Prediction:
    raise UserError("The objective calls models.teacher, and the run has none. Set teacher_model.")


def precomputed_names(group_size: int) -> list[str]:
    """Returns the names of the numbers that hold the reference's score of each sequence."""
    return [f"reference_log_prob_{place}" for place in range(group_size)]


class Models(NamedTuple):
    """The models of a run, as `TrainingObjective.loss` gets them. Each gives a `Prediction`.

    Attributes:
      policy: The model that is trained.
      reference: The run's first weights, or `ref_model`, if the objective has `uses_reference`.
      teacher: The model that `teacher_model` names.

    Example:
      >>> prediction = models.policy(batch)
    """

    policy: BoundModel
    reference: Callable[[TokenBatch], Prediction] = no_reference
    teacher: Callable[[TokenBatch], Prediction] = no_teacher

    def reference_log_probs(self, batch: TokenBatch) -> Float[Array, "rows groups group_size"]:
        """Returns the reference's log-probability of each sequence, precomputed or not.

        Args:
          batch: The micro-batch.
        """
        names = precomputed_names(batch.group_size)
        if names[0] in batch.numbers:
            return jnp.stack([batch.group_number(name) for name in names], axis=-1)
        return batch.sum_per_sequence(self.reference(batch).log_probs())
