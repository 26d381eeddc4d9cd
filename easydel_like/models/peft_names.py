"""A model's weights as PEFT sees them: under transformers' names in memory, with experts fused."""

from collections.abc import Mapping
from typing import NamedTuple

from easydel_like.models.config import PretrainedConfig
from easydel_like.models.declaration import Parameter, Role
from easydel_like.models.weight_mapping import Fused

# By model type, the parts of a checkpoint's names that transformers changes as it loads.
RENAMED_ON_LOAD = {name: {".block_sparse_moe.": ".mlp."} for name in ("mixtral", "minimax_m2")}
# By model type, the linear modules on which PEFT refuses to load an adapter.
FORBIDDEN_MODULES = {"nemotron_h": ("out_proj",)}


def in_peft(name: str, model: PretrainedConfig) -> str:
    """Returns PEFT's spelling of a name in a checkpoint."""
    if model.is_in_tower(name):
        return f"model.{name}"
    for stored, held in RENAMED_ON_LOAD.get(model.model_type, {}).items():
        name = name.replace(stored, held)
    return model.decoder_module + name.removeprefix("model") if name.startswith("model.") else name


def is_forbidden(module: str, model: PretrainedConfig) -> bool:
    """Returns whether PEFT refuses an adapter on this module."""
    return module.rpartition(".")[2] in FORBIDDEN_MODULES.get(model.model_type, ())


def module_of_experts(parameter: Parameter, layer: int | None) -> str:
    """Returns the module that holds all of a layer's experts, as `model.layers.3.mlp.experts`."""
    return parameter.module_template.partition(".{expert}")[0].format(layer=layer)


def matrix_name(path: str) -> str:
    """Returns which of an expert's matrices lies at `path`, such as `up_proj`."""
    return path.split("/")[-2]


def sibling(path: str, name: str) -> str:
    """Returns the path of the same experts' matrix of another name."""
    experts, _, leaf = path.rsplit("/", 2)
    return f"{experts}/{name}/{leaf}"


class ExpertTensor(NamedTuple):
    """One tensor in which transformers holds a matrix of all of a layer's experts.

    Attributes:
        name: `gate_up_proj`, `up_proj` or `down_proj`.
        parts: Our weights that it joins along their outputs. An adapter has one `a` for them all.
    """

    name: str
    parts: tuple[Parameter, ...]

    def is_interleaved(self, model: PretrainedConfig) -> bool:
        """Returns whether its parts' outputs alternate, and do not follow each other."""
        return any(
            isinstance(mapping, Fused)
            and mapping.interleaved
            and mapping.stored.endswith(f"experts.{self.name}")
            for mapping in model.weight_mappings()
        )


def expert_tensor(parameter: Parameter, parameters: Mapping[str, Parameter]) -> ExpertTensor:
    """Returns the tensor that one of the experts' matrices is a part of."""
    name = matrix_name(parameter.path)
    gate = parameters.get(sibling(parameter.path, "gate_proj"))
    if gate is None or name not in ("gate_proj", "up_proj"):
        return ExpertTensor(name, (parameter,))
    return ExpertTensor("gate_up_proj", (gate, parameters[sibling(parameter.path, "up_proj")]))


def parameter_targets(
    parameters: Mapping[str, Parameter], model: PretrainedConfig
) -> dict[str, dict[int | None, str]]:
    """Returns what `target_parameters` calls each expert and router weight, by path and layer."""

    def target(parameter: Parameter, layer: int | None) -> str:
        if parameter.role is Role.ROUTER:
            return in_peft(parameter.name(layer), model)
        name = expert_tensor(parameter, parameters).name
        return in_peft(f"{module_of_experts(parameter, layer)}.{name}", model)

    return {
        path: {layer: target(parameter, layer) for layer in parameter.layers}
        for path, parameter in parameters.items()
        if parameter.role in (Role.EXPERT, Role.ROUTER)
    }
