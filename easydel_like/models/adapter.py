"""Which of a model's modules an adapter's settings choose, by PEFT's rules."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from easydel_core.errors import UserError, did_you_mean
from easydel_like.config.schema import AdapterKeys
from easydel_like.models.config import PretrainedConfig
from easydel_like.models.declaration import Parameter, Role
from easydel_like.models.parameters import EMBEDDINGS, HEAD, parameters_of
from easydel_like.models.peft_names import expert_tensor, in_peft, is_forbidden, parameter_targets

Setting = TypeVar("Setting")
NamesByLayer = dict[int | None, str]
TOWER_WORDS = re.compile("vision|visual|projector|connector|merger")


@dataclasses.dataclass(frozen=True)
class Adaptation:
    """What an adapter trains, by the weight's path.

    Attributes:
        ranks: The rank at each place of a stacked weight, and 0 where a layer has no adapter.
        scales: Likewise, the factor on the update.
        whole: The weights that are trained in full.
        tokens: Of the embeddings and the head, the ids whose vectors are trained.
        by_parameter: The adapted weights that `lora_target_parameters` chose.
    """

    ranks: dict[str, np.ndarray]
    scales: dict[str, np.ndarray]
    whole: frozenset[str]
    tokens: dict[str, tuple[int, ...]]
    by_parameter: frozenset[str] = frozenset()

    def trains(self, path: str) -> bool:
        return path in self.ranks or path in self.whole or path in self.tokens

    def rank(self, parameter: Parameter, layer: int | None) -> int:
        """Returns the rank in the layer of this number, or 0 if it has no adapter."""
        ranks = self.ranks.get(parameter.path)
        return 0 if ranks is None else int(parameter.piece_of(ranks, layer))


class _RankAndScale(NamedTuple):
    rank: int
    scale: float


def untied_parameters(model: PretrainedConfig) -> dict[str, Parameter]:
    """Returns the model's parameters with a head of their own, which an adapter may name."""
    return parameters_of(model.replace(tie_word_embeddings=False))


def choose_modules(
    keys: AdapterKeys, model: PretrainedConfig, *, strict: bool = True
) -> Adaptation:
    """Returns what the keys adapt and train.

    With `strict`, every name must match. PEFT's own files may name modules of other families.
    """
    parameters = untied_parameters(model)
    trainable = [parameter for parameter in parameters.values() if parameter.trained]
    whole = frozenset(parameter.path for parameter in trainable if _is_saved(keys, parameter))
    matrices = [parameter for parameter in trainable if parameter.is_matrix]
    targets = parameter_targets(parameters, model)
    if strict:
        target_names = [name for names in targets.values() for name in names.values()]
        _check_names(keys, trainable, matrices, target_names)
    ranks = {}
    scales = {}
    by_parameter = set()
    of_tower = _for_tower(keys, matrices)
    for parameter in matrices:
        if parameter.path in whole:
            continue
        chosen = _chosen_parameters(keys, targets.get(parameter.path, {}))
        if chosen:
            by_parameter.add(parameter.path)
        chosen = chosen or _chosen_modules(
            of_tower if parameter.is_in_tower else keys, parameter, model
        )
        if not chosen:
            continue
        settings = [_rank_and_scale(keys, chosen.get(layer)) for layer in parameter.layers]
        stack = (len(settings),) if parameter.stacked else ()
        ranks[parameter.path] = np.array([s.rank for s in settings], int).reshape(stack)
        scales[parameter.path] = np.array([s.scale for s in settings], np.float32).reshape(stack)
    if not ranks:
        raise UserError(
            "The adapter's targets leave no module to adapt. "
            "Check lora_target_modules and its exclusions."
        )
    if by_parameter and (keys.lora_dropout or keys.peft_use_dora):
        key = "lora_dropout" if keys.lora_dropout else "peft_use_dora"
        raise UserError(f"As in PEFT, lora_target_parameters does not go with {key}. Remove one.")
    tokens = _trainable_tokens(keys, parameters)
    if twice := [path for path in tokens if path in ranks or path in whole]:
        raise UserError(
            f"peft_trainable_token_indices names {parameters[twice[0]].module(None)}, which the "
            "adapter trains already. Keep one of the two."
        )
    return Adaptation(ranks, scales, whole, tokens, frozenset(by_parameter))


def _for_tower(keys: AdapterKeys, matrices: list[Parameter]) -> AdapterKeys:
    """Returns the keys with only the targets that name a tower: `q_proj` means the text model's."""
    in_text = _modules_of([parameter for parameter in matrices if not parameter.is_in_tower])
    in_tower = _modules_of([parameter for parameter in matrices if parameter.is_in_tower])
    named = [
        module
        for target in _one_by_one(keys.lora_target_modules if in_tower else None)
        if TOWER_WORDS.search(str(target)) or not any(_matches(target, x) for x in in_text)
        for module in in_tower
        if _matches(target, module)
    ]
    return keys.model_copy(update={"lora_target_modules": named, "lora_target_linear": False})


def _chosen_parameters(keys: AdapterKeys, names: NamesByLayer) -> NamesByLayer:
    """Returns the names that `lora_target_parameters` has. As in PEFT, nothing else limits them."""
    targets = keys.lora_target_parameters
    return {layer: name for layer, name in names.items() if _matches(targets, name)}


def _chosen_modules(
    keys: AdapterKeys, parameter: Parameter, model: PretrainedConfig
) -> NamesByLayer:
    """Returns the weight's module in each layer that targets it. Experts are no modules."""
    if parameter.role is Role.EXPERT:
        return {}
    layers = [layer for layer in parameter.layers if _is_target(keys, parameter, layer, model)]
    modules = {layer: parameter.module(layer) for layer in layers}
    # Only a router that is named as a projection is a linear module in transformers.
    if layers and parameter.role is Role.ROUTER and not modules[layers[0]].endswith("proj"):
        name = ".".join(in_peft(parameter.name(layers[0]), model).split(".")[-2:])
        raise UserError(
            f"lora_target_modules names the router {modules[layers[0]]}, which is no linear module "
            f"to PEFT. Leave it out, and to adapt it, set lora_target_parameters: [{name}]."
        )
    return modules


def reaches_experts(targets: list[str] | str | None, parameters: Iterable[Parameter]) -> bool:
    """Returns whether targets for modules also match the names of the experts' own matrices."""
    experts = [parameter for parameter in parameters if parameter.role is Role.EXPERT]
    return any(_matches(targets, module) for module in _modules_of(experts))


def how_to_reach_experts(parameters: Mapping[str, Parameter]) -> str:
    """Returns a sentence with the setting that adapts this model's experts."""
    experts = [parameter for parameter in parameters.values() if parameter.role is Role.EXPERT]
    names = {f"experts.{expert_tensor(parameter, parameters).name}" for parameter in experts}
    listed = ", ".join(sorted(names, reverse=True))
    return f"To adapt the experts, set lora_target_parameters: [{listed}]."


def _trainable_tokens(
    keys: AdapterKeys, parameters: Mapping[str, Parameter]
) -> dict[str, tuple[int, ...]]:
    """Returns the trained ids by the table's path. A bare list means the embeddings, as in PEFT."""
    tables = [path for path in (EMBEDDINGS, HEAD) if path in parameters]
    modules = {path: parameters[path].module(None) for path in tables}
    given = keys.peft_trainable_token_indices or {}
    if isinstance(given, list):
        given = {modules[EMBEDDINGS]: given}
    vocab_size = parameters[EMBEDDINGS].shape[0]
    tokens = {}
    for name, ids in given.items():
        path = next((path for path, module in modules.items() if _matches([name], module)), None)
        if path is None:
            raise UserError(
                f"peft_trainable_token_indices names {name!r}. Use {' or '.join(modules.values())}."
            )
        if len(set(ids)) < len(ids) or max(ids, default=0) >= vocab_size:
            raise UserError(
                f"peft_trainable_token_indices has {ids}. "
                f"Give each id once, and below {vocab_size}."
            )
        if ids:
            tokens[path] = tuple(ids)
    return tokens


def _matches(targets: list[str] | str | None, module: str) -> bool:
    """A text is a pattern for the whole name, and a list has endings."""
    if isinstance(targets, str):
        return bool(_pattern(targets).fullmatch(module))
    return any(f".{module}".endswith(f".{target}") for target in targets or ())


def _ends_with_pattern(expression: str, module: str) -> bool:
    return _matches(rf"(.*\.)?({expression})", module)


def _pattern(expression: str) -> re.Pattern[str]:
    try:
        return re.compile(expression)
    except re.error as error:
        raise UserError(
            f"The adapter's pattern {expression!r} is no regular expression: {error}."
        ) from None


def _saves(name: str, module: str) -> bool:
    """PEFT saves each module whose name ends so, and all that is in it."""
    return f".{name}." in f".{module}."


def _is_saved(keys: AdapterKeys, parameter: Parameter) -> bool:
    modules = [parameter.module(layer) for layer in parameter.layers]
    names = keys.lora_modules_to_save
    saved = [module for module in modules if any(_saves(name, module) for name in names)]
    if saved and saved != modules:
        raise UserError(
            f"lora_modules_to_save names {saved[0]} in some layers only. Name it for all of them."
        )
    return bool(saved)


def _chosen_layers(keys: AdapterKeys) -> list[int]:
    """Returns the layers to which the adapter is limited. Empty means all."""
    layers = keys.peft_layers_to_transform
    return [layers] if isinstance(layers, int) else list(layers or ())


def _is_target(
    keys: AdapterKeys, parameter: Parameter, layer: int | None, model: PretrainedConfig
) -> bool:
    module = parameter.module(layer)
    targets = keys.lora_target_modules
    if _matches(keys.lora_exclude_modules, module):
        return False
    is_named_in_full = isinstance(targets, list) and module in targets
    layers = _chosen_layers(keys)
    if layers and layer not in layers and not is_named_in_full:
        return False
    is_linear = parameter.role is Role.PROJECTION and not is_forbidden(module, model)
    return (targets_all_linear(keys) and is_linear) or _matches(targets, module)


def targets_all_linear(keys: AdapterKeys) -> bool:
    """Returns whether the keys ask for every projection, in either spelling."""
    return keys.lora_target_linear or keys.lora_target_modules == "all-linear"


def _rank_and_scale(keys: AdapterKeys, name: str | None) -> _RankAndScale:
    """Returns the settings of the module or parameter of this name. None has no adapter."""
    if name is None:
        return _RankAndScale(0, 0.0)

    def setting(patterns: Mapping[str, Setting], default: Setting) -> Setting:
        found = (value for key, value in patterns.items() if _ends_with_pattern(key, name))
        return next(found, default)

    assert keys.lora_r is not None and keys.lora_alpha is not None
    rank = setting(keys.lora_rank_pattern, keys.lora_r)
    alpha = setting(keys.lora_alpha_pattern, keys.lora_alpha)
    return _RankAndScale(rank, alpha / (rank**0.5 if keys.peft_use_rslora else rank))


def _modules_of(parameters: list[Parameter]) -> list[str]:
    return [parameter.module(layer) for parameter in parameters for layer in parameter.layers]


def _check_names(
    keys: AdapterKeys,
    trainable: list[Parameter],
    matrices: list[Parameter],
    target_names: list[str],
) -> None:
    """Refuses a name, pattern or layer number that matches nothing."""
    modules = _modules_of(matrices)
    endings = sorted({module.rpartition(".")[2] for module in modules})
    _check_names_of_experts(keys, matrices, target_names)
    for key in ("lora_target_modules", "lora_exclude_modules"):
        for target in _one_by_one(getattr(keys, key)):
            if target == "all-linear" or any(_matches(target, module) for module in modules):
                continue
            if isinstance(target, str):
                hint = " Text is a pattern for the whole name; use a list."
            else:
                hint = did_you_mean(target[0], endings)
            raise UserError(
                f"{key}: {target} matches no module.{hint} This model has {', '.join(endings)}."
            )
    for name in keys.lora_modules_to_save:
        if not any(_saves(name, module) for module in _modules_of(trainable)):
            hint = did_you_mean(name, endings)
            raise UserError(f"lora_modules_to_save: {name!r} matches no module.{hint}")
    for key in ("lora_rank_pattern", "lora_alpha_pattern"):
        for name in getattr(keys, key):
            if not any(_ends_with_pattern(name, module) for module in (*modules, *target_names)):
                raise UserError(f"{key}: {name!r} matches no module.{did_you_mean(name, endings)}")
    last = max(layer or 0 for parameter in trainable for layer in parameter.layers)
    for layer in _chosen_layers(keys):
        if not 0 <= layer <= last:
            raise UserError(
                f"peft_layers_to_transform has {layer}, but the layers run from 0 to {last}."
            )


def _one_by_one(targets: list[str] | str | None) -> list[list[str] | str]:
    """Returns each target alone, in the form that `_matches` takes."""
    return [targets] if isinstance(targets, str) else [[name] for name in targets or ()]


def _check_names_of_experts(
    keys: AdapterKeys, matrices: list[Parameter], target_names: list[str]
) -> None:
    """Refuses a target for modules that only experts match, and one for parameters that none do."""
    others = _modules_of([parameter for parameter in matrices if parameter.role is not Role.EXPERT])
    for target in _one_by_one(keys.lora_target_modules):
        if reaches_experts(target, matrices) and not any(_matches(target, x) for x in others):
            advice = how_to_reach_experts({parameter.path: parameter for parameter in matrices})
            raise UserError(
                f"lora_target_modules: {target} matches only the experts, which are no modules to "
                f"PEFT. Leave it out. {advice}"
            )
    endings = sorted({".".join(name.split(".")[-2:]) for name in target_names})
    for name in keys.lora_target_parameters:
        if not any(_matches([name], target) for target in target_names):
            known = ", ".join(endings) or "none"
            raise UserError(
                f"lora_target_parameters: {name!r} matches no experts or router."
                f"{did_you_mean(name, endings)} This model has {known}. Name linear modules in "
                "lora_target_modules."
            )
