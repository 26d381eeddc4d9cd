"""Which kernels a model runs on, in words."""

import jax

from easydel_like.assembly.spec import ModelSpec
from easydel_like.models.architecture import kernels_of
from easydel_like.models.execution import pallas_in_words


def kernels_in_use(spec: ModelSpec) -> str:
    """Returns a line such as "splash attention (Pallas), fused loss (chunked XLA)"."""
    execution = spec.model.config.execution
    with jax.set_mesh(spec.mesh):
        loss = pallas_in_words() if execution.pallas_loss else "chunked XLA"
        return ", ".join([*kernels_of(spec.arch, execution), f"fused loss ({loss})"])
