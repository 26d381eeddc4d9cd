"""The seam between the trainer and what it minimises."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol, Self, runtime_checkable

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from easydel_like.config import RunConfig
from easydel_like.data import ExampleGroup, Group, GroupLayout
from easydel_like.data.fitting import Fitter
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


class TrainingObjective:
    """What a run minimises and measures. Subclass it, and write at least `loss`.

    The result does not depend on the mesh, on packing or on gradient accumulation, because every
    figure is summed over the whole update before it is divided.

    Attributes:
      uses_reference: Set it to call `models.reference`.
      adds_bos: Whether a prompt and its answers start with BOS even where the chat template or
        the tokenizer would write none.

    Example:
      >>> class PlainLikelihood(TrainingObjective):
      ...     def loss(self, models, batch):
      ...         log_probs = models.policy(batch).log_probs()
      ...         return {"loss": Mean(-log_probs.sum(), batch.mask.sum())}
      >>> easydel_like.train("job.yaml", objective=PlainLikelihood())
    """

    adds_bos: ClassVar[bool] = False
    uses_reference: bool = False

    def examples(self, row: Any) -> Group:
        """Turns a row of the data into the sequences that stay together. It runs on the host.

        Args:
          row: The row's columns, as a dict.

        Returns:
          The sequences, each in a shape that SFT reads, and numbers that go with them. By default
          the row is one sequence.
        """
        return Group([row])

    def fit(self, group: ExampleGroup, fitter: Fitter) -> Sequence[ExampleGroup]:
        """Makes a row's tokens fit `sequence_len`, and may change which are supervised.

        Args:
          group: What `examples` returned, tokenised.
          fitter: `fitter.cut(group)` applies the run's keys, and returns a list of what is kept.
            `fitter.drop(reason)` counts the group as dropped, and returns an empty list.

        Returns:
          The groups to train on, each from `fitter.cut`.
        """
        return fitter.cut(group)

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


def reads_rows(objective: TrainingObjective) -> bool:
    """Whether an objective has its own way to read or to fit a row."""
    kind = type(objective)
    return kind.examples is not TrainingObjective.examples or kind.fit is not TrainingObjective.fit


class Method(TrainingObjective):
    """An objective that the keys of a run can choose, and that `plan` knows without any data.

    Attributes:
      layout: What its groups have in common, once they are fitted.
      has_dropout: Whether it trains with dropout, unless `disable_dropout` says.
      dials: Its fields that the loss may get as traced arrays, so that a sweep compiles once.
    """

    layout: ClassVar[GroupLayout] = GroupLayout()
    has_dropout: ClassVar[bool] = False
    dials: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def of(cls, config: RunConfig, vocab_size: int) -> "Method":
        """Returns the objective that a run's keys describe."""
        raise NotImplementedError


@runtime_checkable
class ComparesMismatches(Protocol):
    """An objective that also measures each update's prompts with each other's answers."""

    @property
    def uses_mismatches(self) -> bool: ...

    def mismatch_metrics(self, models: Models, batch: TokenBatch) -> Mapping[str, Mean]:
        """Measures one micro-batch of mismatches, before the update and with no gradient.

        Each metric, divided over the whole update, reaches `loss` among the batch's numbers.
        """
