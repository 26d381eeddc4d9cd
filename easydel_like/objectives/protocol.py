"""The seam between the trainer and what it minimises."""

from collections.abc import Mapping
from typing import Any, Protocol, Self, runtime_checkable

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from easydel_like.data import Group
from easydel_like.objectives.batch import TokenBatch
from easydel_like.objectives.models import Models


@struct.dataclass
class Mean:
    """A mean that is not yet divided, so that it adds up over micro-batches and hosts.

    Attributes:
      total: The sum over this micro-batch, a scalar.
      weight: What the sum is to be divided by, such as a count of tokens or of pairs.
      coefficient: If it is not 0, this metric is a further term of the loss, times this number.

    Example:
      >>> Mean(total=(token_losses * batch.mask).sum(), weight=batch.mask.sum())
    """

    total: ArrayLike
    weight: ArrayLike
    coefficient: float = struct.field(pytree_node=False, default=0.0)

    def joined(self) -> Self:
        """Returns the mean of several micro-batches, whose own lie along the arrays' first axis."""
        return jax.tree.map(lambda parts: parts.sum(0), self)

    def neutral(self) -> Self:
        """Returns a mean of this kind that changes no other when they are joined."""
        return jax.tree.map(lambda _: jnp.float32(0), self)


@runtime_checkable
class TrainingObjective(Protocol):
    """What a run minimises and measures. Subclass it, and write at least `loss`.

    The result does not depend on the mesh, on packing or on gradient accumulation, because every
    figure is summed over the whole update before it is divided.

    To call `models.reference`, give the class the attribute `uses_reference = True`.

    Example:
      >>> class PlainLikelihood(TrainingObjective):
      ...     def loss(self, models, batch):
      ...         log_probs = models.policy(batch).log_probs()
      ...         return {"loss": Mean(-log_probs.sum(), batch.mask.sum())}
      >>> easydel_like.train("job.yaml", objective=PlainLikelihood())
    """

    def examples(self, row: Mapping[str, Any]) -> Group:
        """Turns a row of the data into the sequences that stay together. It runs on the host.

        Args:
          row: The row's columns.

        Returns:
          The sequences, each in a shape that SFT reads, and numbers that go with them. By default
          the row is one sequence.
        """
        return Group([row])

    def normalizers(self, batch: TokenBatch) -> Mapping[str, ArrayLike]:
        """Returns what each term of the loss is divided by. It runs once for each update.

        Args:
          batch: The whole update. Its arrays have one more leading axis, for the micro-batches.

        Returns:
          For "loss", and for any metric that has a coefficient, the sum of the weights that `loss`
          gives it in the micro-batches. By default, the supervised tokens.
        """
        return {"loss": batch.mask.sum()}

    def loss(self, models: Models, batch: TokenBatch) -> Mapping[str, Mean]:
        """Computes the loss and the metrics of one micro-batch. It is traced by `jax.jit`.

        Args:
          models: The models to call. Gradients flow through `models.policy` alone.
          batch: One micro-batch.

        Returns:
          Metrics by name. "loss" is minimised. All are logged, and measured in evaluation.
        """
        raise NotImplementedError

    def derived_metrics(self, means: Mapping[str, float]) -> Mapping[str, float]:
        """Returns figures that follow from the divided metrics, such as a perplexity.

        Args:
          means: Each metric of `loss`, over an update or an evaluation.

        Returns:
          More figures to log. By default there are none.
        """
        return {}


@runtime_checkable
class ComparesMismatches(Protocol):
    """An objective that also measures each update's prompts with each other's answers."""

    @property
    def uses_mismatches(self) -> bool: ...

    def mismatch_metrics(self, models: Models, batch: TokenBatch) -> Mapping[str, Mean]:
        """Measures one micro-batch of mismatches, before the update and with no gradient.

        Each metric, divided over the whole update, reaches `loss` among the batch's numbers.
        """
