"""The log-probabilities of an update's tokens, under the policy or the reference."""

from functools import cached_property, partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from easydel_core.lora import Tree
from easydel_core.precision import precision_for
from easydel_like.batching.batch import Batch, BatchShape
from easydel_like.batching.rows import Update, by_example, device_batch
from easydel_like.objectives.batch import TokenBatch
from easydel_like.objectives.models import Prediction
from easydel_like.runtime.chips import compiler_options
from easydel_like.runtime.interruption import heed_signals
from easydel_like.runtime.reuse import reused
from easydel_like.step.forward import token_batch
from easydel_like.step.job import Job
from easydel_like.step.other_weights import OtherWeights, bind

Model = Literal["policy", "reference"]


class Scorer:
    """Runs one of a job's models, with no dropout. It compiles once for each shape."""

    def __init__(self, job: Job, model: Model = "policy", temperature: float = 1.0) -> None:
        self._mesh = job.mesh
        self._job = job
        self._settings = (model, temperature)

    @cached_property
    def _score(self) -> jax.stages.Wrapped:
        job = self._job
        return reused(
            ("scorer", job.program_key, self._settings),
            lambda: jax.jit(
                partial(_log_probs, job, *self._settings),
                out_shardings=NamedSharding(job.mesh, PartitionSpec()),
                compiler_options=compiler_options(job.mesh),
            ),
        )

    def __call__(
        self, params: Tree, others: OtherWeights, update: Update, shape: BatchShape
    ) -> dict[int, list[np.ndarray]]:
        """Returns each example's log-probabilities by its group, with 0 for unsupervised tokens."""
        heed_signals()
        batch = device_batch(update._replace(mismatched=None), shape, self._mesh)
        with jax.set_mesh(self._mesh):
            values = self._score(params, others, batch._replace(extras={}))
        return by_example(update, shape, jax.device_get(values))


def log_probs_in_order(prediction: Prediction) -> Float[Array, "rows length"]:
    """Returns the log-probabilities as the rows were written, which ring attention changes."""
    order = jnp.argsort(prediction.batch.tokens.index)
    return jnp.take_along_axis(prediction.log_probs(), order, axis=1)


def _log_probs(
    job: Job, model: Model, temperature: float, params: Tree, others: OtherWeights, batch: Batch
) -> Float[Array, "micro_batches rows length"]:
    def score(rows: TokenBatch) -> Float[Array, "rows length"]:
        prediction = getattr(bind(job, params, others), model)(rows)
        return log_probs_in_order(prediction.at_temperature(temperature))

    with precision_for(job.model.dtype):
        return jax.lax.map(score, token_batch(job, batch, group_size=1))
