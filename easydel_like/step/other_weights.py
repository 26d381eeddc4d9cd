"""The weights that a step reads beside the policy's, and the models that they make."""

from typing import NamedTuple

from easydel_core.lora import Tree
from easydel_like.assembly import first_weights
from easydel_like.objectives.models import BoundModel, Models
from easydel_like.step.job import Job


class OtherWeights(NamedTuple):
    """Each is None if the job has no use for it."""

    reference: Tree = None  # of `ref_model`, or else the first values of the trained tensors
    teacher: Tree = None


def abstract_others(job: Job) -> OtherWeights:
    """Returns the shapes of what stays on the devices while the job trains."""
    frozen = {key: model.spec.abstract.frozen for key, model in job.frozen_models.items()}
    reference = None
    if job.uses_reference and not job.precomputes_reference:
        reference = frozen.get("ref_model") or first_weights.abstract(job.spec)
    return OtherWeights(reference, frozen.get("teacher_model"))


def bind(job: Job, params: Tree, others: OtherWeights) -> Models:
    """Returns the job's models with their weights. Only the policy ever has dropout."""
    models = Models(BoundModel(job.spec, params, with_dropout=job.has_dropout))
    if others.reference is not None:
        if given := job.frozen_models.get("ref_model"):
            reference = BoundModel(given.spec, others.reference, with_dropout=False)
        else:
            first = first_weights.reference_params(job.spec, params, others.reference)
            reference = BoundModel(job.spec, first, with_dropout=False)
        models = models._replace(reference=reference)
    if others.teacher is not None:
        spec = job.frozen_models["teacher_model"].spec
        models = models._replace(teacher=BoundModel(spec, others.teacher, with_dropout=False))
    return models
