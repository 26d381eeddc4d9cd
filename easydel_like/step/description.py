"""Which kernels a model runs on, in words."""

import jax

from easydel_like.models.architecture import kernels_of
from easydel_like.models.execution import pallas_in_words
from easydel_like.step.job import Job


def kernels_in_use(job: Job) -> str:
    """Returns a line such as "splash attention (Pallas), fused loss (chunked XLA)"."""
    execution = job.execution
    with jax.set_mesh(job.mesh):
        kernels = kernels_of(job.arch, execution)
        if job.config.teacher_model:
            kernels.append("fused divergence (chunked XLA)")
        elif not job.arch.gives_score:
            loss = pallas_in_words() if execution.pallas_loss else "chunked XLA"
            kernels.append(f"fused loss ({loss})")
    return ", ".join(kernels)
