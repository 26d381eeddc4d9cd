"""Distillation from a teacher, on the answers in the data or on the student's own."""

import dataclasses
from collections.abc import Mapping

from jax.typing import ArrayLike

from easydel_like.objectives.batch import TokenBatch
from easydel_like.objectives.models import Models
from easydel_like.objectives.protocol import Mean, TrainingObjective


@dataclasses.dataclass(frozen=True)
class Distillation(TrainingObjective):
    """The mean generalised Jensen-Shannon divergence from the teacher, on the supervised tokens."""

    beta: float
    temperature: float = 1.0

    def normalizers(self, batch: TokenBatch) -> Mapping[str, ArrayLike]:
        return {"loss": batch.weights.sum()}

    def loss(self, models: Models, batch: TokenBatch) -> dict[str, Mean]:
        teacher = models.teacher(batch).at_temperature(self.temperature)
        student = models.policy(batch).at_temperature(self.temperature)
        return {"loss": Mean(student.divergence(teacher, self.beta), batch.weights.sum())}
