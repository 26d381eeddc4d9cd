"""The decoder's small parts: parameters, norms and projections."""

import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from easydel_core import noise
from easydel_core.mesh import Axes, constrain
from easydel_core.projection import linears
from easydel_like.models.architecture import Architecture
from easydel_like.models.execution import Execution

Projections = Callable[[jax.Array, jax.Array | None], list[jax.Array]]


class Parameter(nn.Module):
    """Declares one weight. An existing one may be any leaf type, which `self.param` would refuse."""

    @nn.compact
    def __call__(self, name: str, shape: tuple[int, ...], axes: Axes, init: Any) -> Any:
        if self.has_variable("params", name):
            return nn.unbox(self.get_variable("params", name))
        return self.param(name, nn.with_partitioning(init, axes), shape)

    def bias(self, size: int) -> jax.Array:
        return self("bias", (size,), (None,), nn.initializers.zeros)


class Layer(nn.Module):
    arch: Architecture
    execution: Execution

    @nn.nowrap
    def matrix(self, module: str, shape: tuple[int, ...], axes: Axes, leaf: str = "kernel") -> Any:
        return Parameter(name=module)(leaf, shape, axes, nn.initializers.normal(self.arch.init_std))

    @nn.nowrap
    def seeds_for(self, use: str, seeds: jax.Array | None) -> jax.Array | None:
        return None if seeds is None else noise.fold(seeds, zlib.crc32(use.encode()) >> 1)

    @nn.nowrap
    def norm(self, name: str, x: jax.Array) -> jax.Array:
        arch, module, y = self.arch, Parameter(name=name), x.astype(jnp.float32)
        if arch.norm != "rms":
            y -= y.mean(-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + arch.norm_eps)
        if arch.norm != "bare_layer":
            scale = module("scale", x.shape[-1:], (None,), nn.initializers.constant(1 - arch.norm_offset))
            y *= arch.norm_offset + scale.astype(jnp.float32)
        return (y + module.bias(x.shape[-1]) if arch.norm == "layer" else y).astype(x.dtype)

    @nn.nowrap
    def projections(self, inputs: int, outputs: dict[str, int], axes: Axes, bias: bool) -> Projections:
        """Declares linear modules that share an input, and returns the pure function that applies them."""
        kernels, biases = [], []
        for name, size in outputs.items():
            module = Parameter(name=name)
            kernels.append(module("kernel", (inputs, size), axes, nn.initializers.normal(self.arch.init_std)))
            biases.append(module.bias(size) if bias else None)

        def apply(x: jax.Array, seeds: jax.Array | None) -> list[jax.Array]:
            results = linears(x, kernels, [axes] * len(kernels), self.seeds_for(next(iter(outputs)), seeds))
            return [
                constrain(y if offset is None else y + offset.astype(y.dtype), ("batch", "length", axes[1]))
                for y, offset in zip(results, biases, strict=True)
            ]

        return apply
