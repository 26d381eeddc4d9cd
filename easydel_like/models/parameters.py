"""A model's parameters without their values: shapes, places on the mesh, and Hugging Face names."""

import dataclasses
import math
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh, NamedSharding

from easydel_core.lora import path_name
from easydel_core.mesh import Axes, layout
from easydel_core.projection import field_axes
from easydel_like.models.architecture import Architecture
from easydel_like.models.config import PretrainedConfig
from easydel_like.models.decoder import CausalLM
from easydel_like.models.execution import Execution
from easydel_like.models.tokens import Tokens

EMBEDDINGS = "model/embed_tokens/embedding"
HEAD = "lm_head/kernel"


@dataclasses.dataclass(frozen=True)
class Parameter:
    """One leaf of the tree. A stacked leaf has one piece per layer, and a piece holds all of a layer's experts."""

    path: str
    shape: tuple[int, ...]
    axes: Axes
    module_template: str
    transposed: bool  # whether Hugging Face stores it [outputs, inputs]

    @property
    def kind(self) -> str:
        """kernel, embedding, scale or bias."""
        return self.path.rpartition("/")[2]

    @property
    def stacked(self) -> bool:
        return self.axes[0] == "layers"

    @property
    def layers(self) -> list[int | None]:
        return list(range(self.shape[0])) if self.stacked else [None]

    @property
    def experts(self) -> int:
        return self.shape[1] if "experts" in self.axes else 0

    @property
    def is_router(self) -> bool:
        return self.path.endswith("mlp/gate/kernel")

    @property
    def is_projection(self) -> bool:
        """Whether it is one of the layers' large matrices."""
        return self.stacked and self.kind == "kernel" and not self.is_router

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def module(self, layer: int | None, expert: int | str = "*") -> str:
        return self.module_template.format(layer=layer, expert=expert)

    def name(self, layer: int | None, expert: int | str = "*") -> str:
        return f"{self.module(layer, expert)}.{'bias' if self.kind == 'bias' else 'weight'}"

    def names(self, layer: int | None) -> list[str]:
        """The tensors that make up one piece."""
        return [self.name(layer, expert) for expert in range(self.experts or 1)]

    def piece_sharding(self, mesh: Mesh) -> NamedSharding:
        return _stored(self.shape[self.stacked :], self.axes[self.stacked :], mesh)


def blank_tokens() -> Tokens:
    """The least input that makes a model declare its parameters."""
    return Tokens.of(jnp.zeros((1, 1), jnp.int32), jnp.ones((1, 1), jnp.int32))


def declare(arch: Architecture, key: jax.Array) -> Any:
    """Fresh parameters, each boxed with its logical axes."""
    module = CausalLM(arch, Execution(kernels="xla", attn_mechanism="vanilla"), jnp.float32)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return module.init(key, blank_tokens())["params"]


@cache
def _declared(arch: Architecture) -> dict[str, Any]:
    return flatten_dict(jax.eval_shape(lambda: declare(arch, jax.random.key(0))), sep="/")


def parameters_of(config: PretrainedConfig) -> dict[str, Parameter]:
    """By path, such as `model/layers/mlp/up_proj/kernel`."""
    parts = sorted(config.renames, key=len, reverse=True)
    renamed = re.compile("|".join(rf"\b{re.escape(part)}\b" for part in parts) or "(?!)")
    result = {}
    for path, box in _declared(config.architecture()).items():
        assert isinstance(box, nn.Partitioned)
        module, _, kind = path.replace("/", ".").rpartition(".")
        module = module.replace(".layers.", ".layers.{layer}.").replace(".experts.", ".experts.{expert}.")
        module = renamed.sub(lambda match: config.renames[match[0]], module)
        transposed = kind == "kernel" and (path == HEAD or not config.stores_inputs_first)
        result[path] = Parameter(path, box.value.shape, box.names, module, transposed)  # type: ignore[arg-type]
    return result


def owner(name: str, parameters: Mapping[str, Parameter]) -> tuple[Parameter, str]:
    """The parameter that an array's path lies in, and the array's field if the weight is a wrapped one."""
    path = name
    while path not in parameters:
        path = path[: path.rindex("/")]
    return parameters[path], "" if path == name else name.rpartition("/")[2]


def _stored(shape: tuple[int, ...], axes: Axes, mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, layout(shape, axes, stored=True, sizes=mesh.shape))


def shardings_of(tree: Any, parameters: Mapping[str, Parameter], mesh: Mesh) -> Any:
    """For a parameter tree with any leaf types, or a flat dict of its arrays by path."""

    def sharding(path: tuple[Any, ...], array: Any) -> NamedSharding:
        parameter, field = owner(path_name(path), parameters)
        return _stored(array.shape, field_axes(field, parameter.axes), mesh)

    return jax.tree.map_with_path(sharding, tree)
