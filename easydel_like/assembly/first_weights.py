"""A run's first weights as a reference model, which shares the frozen ones with the policy.

A fresh adapter starts by changing nothing, so the reference has it switched off and costs no
memory. Only what the run trains from other values is held twice.
"""

import zlib

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from easydel_core.lora import Adapter, Tensors, Tree, map_weights, path_name
from easydel_core.master import MasterWeight
from easydel_like.assembly.source import ModelSource
from easydel_like.assembly.spec import ModelSpec
from easydel_like.assembly.weights import Checksums, put_like
from easydel_like.hub.loading import Form, load_weights
from easydel_like.models.declaration import Role


def has_fresh_adapter(spec: ModelSpec) -> bool:
    return spec.adaptation is not None and not spec.adapter_keys.lora_model_dir


def abstract(spec: ModelSpec) -> Tensors:
    """Returns the shapes of the trained tensors whose first values must be kept."""
    return {
        name: jax.ShapeDtypeStruct(x.shape, _dtype(spec, name), sharding=x.sharding)  # type: ignore[misc]
        for name, x in spec.abstract.trained.items()
        if name in spec.parameters or not has_fresh_adapter(spec)
    }


def load(spec: ModelSpec, source: ModelSource) -> tuple[Tensors, Checksums]:
    """Reads those tensors from where the run started, whatever it has done since."""
    wanted = abstract(spec)
    whole = {
        name: Form(x.dtype, trained=True) for name, x in wanted.items() if name in spec.parameters
    }
    tensors: Tree = {}
    checksums: dict[str, int] = {}
    if whole:
        tensors, checksums = load_weights(source.base_weights(spec), whole, spec.mesh)
    for name, factor in source.starting_adapter(spec).factors.items():
        tensors[name] = put_like(factor, wanted[name])
        checksums[name] = zlib.crc32(factor.tobytes())
    return tensors, checksums


def reference_params(spec: ModelSpec, params: Tree, first: Tensors) -> Tree:
    """Returns the policy's parameter tree as it was at the start."""
    params = jax.tree.map_with_path(
        lambda path, leaf: first.get(path_name(path), leaf),
        params,
        is_leaf=lambda node: isinstance(node, MasterWeight),
    )
    if not has_fresh_adapter(spec):
        return params
    return map_weights(
        lambda _, weight: weight.w if isinstance(weight, Adapter) else weight, params
    )


def _dtype(spec: ModelSpec, name: str) -> DTypeLike:
    """Large matrices are cast for their matmuls anyway, so holding them cast loses nothing."""
    parameter = spec.parameters.get(name)
    is_cast = parameter is not None and parameter.is_matrix and parameter.role is not Role.ROUTER
    return jnp.bfloat16 if is_cast and spec.model.dtype == jnp.bfloat16 else spec.model.param_dtype
