"""Which kernels a model runs on, in words."""

import jax

from easydel_like.assembly.spec import ModelSpec


def kernels_in_use(spec: ModelSpec) -> str:
    """Returns a line such as "splash attention (Pallas), fused loss (chunked XLA)"."""
    execution = spec.model.config.execution
    pallas = "Pallas" if spec.mesh.devices.flat[0].platform == "tpu" else "Pallas, interpreted"
    with jax.set_mesh(spec.mesh):
        attention = execution.attention_kernel(spec.arch.attention_dropout > 0)
        if attention.mechanism == "vanilla":
            how = "XLA"
        else:
            how = pallas if attention.pallas else "blockwise XLA"
        parts = [
            f"{attention.mechanism} attention ({how})",
            f"fused loss ({pallas if execution.pallas_loss else 'chunked XLA'})",
        ]
        if spec.arch.experts:
            parts.append(f"experts (gmm, {pallas})" if execution.pallas else "experts (XLA)")
    return ", ".join(parts)
