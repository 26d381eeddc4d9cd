"""Distillation from a teacher, on the answers in the data or on the student's own."""

import dataclasses
from collections.abc import Mapping

from jax.typing import ArrayLike

from easydel_like.config import RunConfig
from easydel_like.data import Group
from easydel_like.data.groups import Columns
from easydel_like.data.prompt_rows import read_prompt
from easydel_like.objectives.batch import TokenBatch
from easydel_like.objectives.models import Models
from easydel_like.objectives.protocol import Mean, Method


@dataclasses.dataclass(frozen=True)
class Distillation(Method):
    """The mean generalised Jensen-Shannon divergence from the teacher, on the supervised tokens."""

    beta: float
    temperature: float = 1.0

    @classmethod
    def of(cls, config: RunConfig, vocab_size: int) -> "Distillation":
        kind = OnPolicyDistillation if config.reads_prompts else Distillation
        return kind(config.kd_beta, config.distillation_temperature)

    def normalizers(self, batch: TokenBatch) -> Mapping[str, ArrayLike]:
        return {"loss": batch.weights.sum()}

    def loss(self, models: Models, batch: TokenBatch) -> dict[str, Mean]:
        teacher = models.teacher(batch).at_temperature(self.temperature)
        student = models.policy(batch).at_temperature(self.temperature)
        return {"loss": Mean(student.divergence(teacher, self.beta), batch.weights.sum())}


class OnPolicyDistillation(Distillation):
    """The student writes every answer, so the data needs only prompts."""

    def examples(self, row: Columns) -> Group:
        return read_prompt(row)
