"""A dropless mixture of experts that does only the routed work."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from easydel_core.kernels import grouped_matmul
from easydel_core.loss import ratio
from easydel_core.mesh import layout, mesh_axes_in, per_device


class RouterLoad(NamedTuple):
    """Sums over real tokens, [..., experts]."""

    assignments: jax.Array
    probability: jax.Array

    def balance_loss(self) -> jax.Array:
        """The Switch Transformer's auxiliary loss, with all layers pooled as transformers does."""
        assignments, probability = (field.reshape(-1, field.shape[-1]).sum(0) for field in self)
        tokens = lax.stop_gradient(probability.sum())
        return len(probability) * ratio((assignments * probability).sum(), tokens**2)


def route(
    logits: jax.Array, real: jax.Array, per_token: int, normalize: bool
) -> tuple[jax.Array, jax.Array, RouterLoad]:
    """Each token's experts and their weights, [batch, length, per_token], and the load from the `real` tokens."""
    probabilities = jax.nn.softmax(logits.astype(jnp.float32))
    tokens = layout(logits.shape, ("batch", "length", None))
    top = per_device(lambda local: lax.top_k(local, per_token)[1], (tokens,), tokens)
    chosen = top(lax.stop_gradient(probabilities))
    picks = jax.nn.one_hot(chosen, logits.shape[-1])
    shares = (picks * probabilities[..., None, :]).sum(-1)
    load = RouterLoad(*((x * real[..., None]).sum((0, 1)) for x in (picks.sum(-2), probabilities)))
    return chosen, shares / shares.sum(-1, keepdims=True) if normalize else shares, load


@jax.custom_vjp
def _permute(x: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    """`x[order]`, whose gradient is another gather; a TPU is slow at the scatter that autodiff would use."""
    return x[order]


_permute.defvjp(lambda x, order, inverse: (x[order], inverse), lambda inverse, d_y: (d_y[inverse], None, None))


def mix_experts(
    x: jax.Array,
    chosen: jax.Array,
    shares: jax.Array,
    matrices: tuple[jax.Array, jax.Array, jax.Array],
    activation: Callable[[jax.Array], jax.Array],
    *,
    pallas: bool = False,
) -> jax.Array:
    """x: [batch, length, width]; `matrices` are the gate, up and down projections, [experts, inputs, outputs]."""
    matmul = grouped_matmul.pallas if pallas else grouped_matmul.plain
    tokens, inward = layout(x.shape, ("batch", "length", None)), layout(matrices[0].shape, (None, None, "mlp"))

    def local(x: jax.Array, chosen: jax.Array, shares: jax.Array, gate: Any, up: Any, down: Any) -> jax.Array:
        per_token, experts = chosen.shape[-1], jnp.moveaxis(chosen, -1, 0).ravel()
        order = jnp.argsort(experts)
        inverse = jnp.argsort(order)
        sizes = (experts[:, None] == jnp.arange(len(gate))).sum(0, dtype=jnp.int32)
        rows = _permute(jnp.tile(x.reshape(-1, x.shape[-1]), (per_token, 1)), order, inverse)
        gated = activation(checkpoint_name(matmul(rows, gate, sizes), "gate"))
        rows = matmul(gated * checkpoint_name(matmul(rows, up, sizes), "up"), down, sizes)
        rows = checkpoint_name(rows, "down")
        outputs = _permute(rows, inverse, order).reshape(per_token, *x.shape)
        mixed = (outputs * jnp.moveaxis(shares, -1, 0)[..., None]).sum(0).astype(x.dtype)
        return lax.psum(mixed, mesh_axes_in(inward[2]))

    specs = (tokens, tokens, tokens, inward, inward, PartitionSpec(None, inward[2], None))
    return per_device(local, specs, tokens)(x, chosen, shares, *matrices)
