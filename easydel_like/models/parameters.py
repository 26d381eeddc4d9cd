"""A model's parameters without their values: Hugging Face names, and places on the mesh."""

import dataclasses
import re
from collections.abc import Mapping
from typing import NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding
from jaxtyping import PyTree

from easydel_core.lora import path_name
from easydel_core.projection import field_axes
from easydel_like.models.config import PretrainedConfig
from easydel_like.models.declaration import TOWER, Parameter, Role, stored_sharding
from easydel_like.models.decoder import declared_parameters
from easydel_like.models.scoring import architecture_of

EMBEDDINGS = "model/embed_tokens/embedding"
HEAD = "lm_head/kernel"
SCORE = "score/kernel"  # a reward model has it in place of the head


def parameters_of(config: PretrainedConfig) -> dict[str, Parameter]:
    """Returns each parameter by its path, named as the family's checkpoints name it."""
    parameters = {}
    arch = architecture_of(config)
    for declared in declared_parameters(arch):
        if arch.tower and declared.is_in_tower:
            module = _renamed(
                declared.module_template.removeprefix(f"{TOWER}."), arch.tower.renames
            )
            parameters[declared.path] = dataclasses.replace(declared, module_template=module)
            continue
        is_inputs_first = config.stores_inputs_first and declared.role is not Role.HEAD
        parameters[declared.path] = dataclasses.replace(
            declared,
            module_template=_renamed(declared.module_template, config.renames),
            transposed=declared.transposed and not is_inputs_first,
        )
    return parameters


def _renamed(module: str, renames: Mapping[str, str]) -> str:
    """Replaces whole parts of a dotted name, all at once, and the longest match first."""
    if not renames:
        return module
    parts = sorted(renames, key=len, reverse=True)
    pattern = "|".join(rf"\b{re.escape(part)}\b" for part in parts)
    return re.sub(pattern, lambda match: renames[match[0]], module)


class Owner(NamedTuple):
    """The parameter that an array lies in, and its field if the weight is adapted or quantised."""

    parameter: Parameter
    field: str


def owner(name: str, parameters: Mapping[str, Parameter]) -> Owner:
    """Returns the owner of the array whose path is `name`."""
    path = name
    while path not in parameters:
        path = path[: path.rindex("/")]
    field = "" if path == name else name.rpartition("/")[2]
    return Owner(parameters[path], field)


def shardings_of(tree: PyTree, parameters: Mapping[str, Parameter], mesh: Mesh) -> PyTree:
    """Returns the sharding of each array of a parameter tree, or of a flat dict by path."""

    def sharding(path: jax.tree_util.KeyPath, array: jax.Array) -> NamedSharding:
        parameter, field = owner(path_name(path), parameters)
        return stored_sharding(array.shape, field_axes(field, parameter.axes), mesh)

    return jax.tree.map_with_path(sharding, tree)
