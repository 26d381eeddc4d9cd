"""The weights as a gradient pass reads them."""

from typing import NamedTuple, Self

from easydel_core.lora import Tensors, Tree, merge
from easydel_core.master import MasterWeight
from easydel_core.mesh import gather
from easydel_core.projection import field_axes
from easydel_like.models.parameters import owner
from easydel_like.step.job import Job
from easydel_like.step.other_weights import OtherWeights


class PassWeights(NamedTuple):
    """What every micro-batch of an update reads."""

    trained: Tensors
    masters: Tensors  # the stored values of those that each layer casts for itself
    frozen: Tree
    others: OtherWeights

    @classmethod
    def of(cls, job: Job, trained: Tensors, frozen: Tree, others: OtherWeights) -> Self:
        if others.reference and "ref_model" not in job.frozen_models:  # so that both round alike
            others = others._replace(reference=_cast_for_compute(job, others.reference))
        return cls(_cast_for_compute(job, trained), _masters(job, trained), frozen, others)

    def params(self, trained: Tensors) -> Tree:
        """Returns the policy's whole tree, whose gradients go to `trained`."""
        masters: Tree = {name: MasterWeight(x, trained[name]) for name, x in self.masters.items()}
        return merge(trained | masters, self.frozen)


def _cast_for_compute(job: Job, trained: Tensors) -> Tensors:
    """Casts the layers' matrices to their matmuls' dtype.

    One micro-batch's gradient of them then takes half the memory, and has lost nothing: a
    matmul made it in that dtype. Adapters are small, so they are gathered here too. Those of
    experts are not small, and each layer gathers its own.
    """
    result = {}
    for name, tensor in trained.items():
        parameter, field = owner(name, job.spec.parameters)
        adds_up_slices = job.config.use_scan_mlp and parameter.is_in_feed_forward
        if parameter.is_projection and field != "magnitude" and not adds_up_slices:
            tensor = tensor.astype(job.model.dtype)
        if field and not parameter.experts:
            tensor = gather(tensor, field_axes(field, parameter.axes))
        result[name] = tensor
    return result


def _masters(job: Job, trained: Tensors) -> Tensors:
    """Returns the whole stacks of matrices, of which a copy in another dtype would be large."""
    spec = job.spec
    return {
        name: tensor
        for name, tensor in trained.items()
        if name in spec.parameters and spec.stacked[name] and spec.parameters[name].is_projection
    }
