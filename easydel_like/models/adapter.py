"""Which of a model's modules an adapter's settings choose, by PEFT's rules."""

import dataclasses
import re
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from easydel_core.errors import UserError, did_you_mean
from easydel_like.config.schema import AdapterKeys
from easydel_like.models.declaration import Parameter, Role
from easydel_like.models.parameters import EMBEDDINGS, HEAD

Setting = TypeVar("Setting")


@dataclasses.dataclass(frozen=True)
class Adaptation:
    """What an adapter trains, by the weight's path.

    Attributes:
        ranks: The rank at each place of a stacked weight, and 0 where a layer has no adapter.
        scales: Likewise, the factor on the update.
        whole: The weights that are trained in full.
        tokens: Of the embeddings and the head, the ids whose vectors are trained.
    """

    ranks: dict[str, np.ndarray]
    scales: dict[str, np.ndarray]
    whole: frozenset[str]
    tokens: dict[str, tuple[int, ...]]

    def trains(self, path: str) -> bool:
        return path in self.ranks or path in self.whole or path in self.tokens

    def rank(self, parameter: Parameter, layer: int | None) -> int:
        """Returns the rank in the layer of this number, or 0 if it has no adapter."""
        ranks = self.ranks.get(parameter.path)
        return 0 if ranks is None else int(parameter.piece_of(ranks, layer))


class _RankAndScale(NamedTuple):
    rank: int
    scale: float


def choose_modules(
    keys: AdapterKeys, parameters: Mapping[str, Parameter], *, strict: bool = True
) -> Adaptation:
    """Returns what the keys adapt and train.

    With `strict`, every name must match. PEFT's own files may name modules of other families.
    """
    trainable = [parameter for parameter in parameters.values() if parameter.trained]
    whole = frozenset(parameter.path for parameter in trainable if _is_saved(keys, parameter))
    matrices = [parameter for parameter in trainable if parameter.is_matrix]
    if strict:
        _check_names(keys, trainable, matrices)
    ranks = {}
    scales = {}
    for parameter in matrices:
        settings = [_rank_and_scale(keys, parameter, layer) for layer in parameter.layers]
        if parameter.path in whole or not any(setting.rank for setting in settings):
            continue
        if parameter.role in (Role.EXPERT, Role.ROUTER):
            raise UserError(
                f"LoRA on {parameter.module(parameter.layers[0])} is not supported: PEFT adapts "
                "experts and routers through target_parameters. Target the attention projections, "
                "or train every weight."
            )
        stack = (len(settings),) if parameter.stacked else ()
        ranks[parameter.path] = np.array([s.rank for s in settings], int).reshape(stack)
        scales[parameter.path] = np.array([s.scale for s in settings], np.float32).reshape(stack)
    if not ranks:
        raise UserError(
            "The adapter's targets leave no module to adapt. "
            "Check lora_target_modules and its exclusions."
        )
    tokens = _trainable_tokens(keys, parameters)
    if twice := [path for path in tokens if path in ranks or path in whole]:
        raise UserError(
            f"peft_trainable_token_indices names {parameters[twice[0]].module(None)}, which the "
            "adapter trains already. Keep one of the two."
        )
    return Adaptation(ranks, scales, whole, tokens)


def _trainable_tokens(
    keys: AdapterKeys, parameters: Mapping[str, Parameter]
) -> dict[str, tuple[int, ...]]:
    """Returns the trained ids by the table's path. A bare list means the embeddings, as in PEFT."""
    modules = {path: parameters[path].module(None) for path in (EMBEDDINGS, HEAD)}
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


def _is_target(keys: AdapterKeys, parameter: Parameter, layer: int | None) -> bool:
    module = parameter.module(layer)
    targets = keys.lora_target_modules
    if _matches(keys.lora_exclude_modules, module):
        return False
    is_named_in_full = isinstance(targets, list) and module in targets
    layers = _chosen_layers(keys)
    if layers and layer not in layers and not is_named_in_full:
        return False
    all_linear = keys.lora_target_linear or targets == "all-linear"
    return (all_linear and parameter.role is Role.PROJECTION) or _matches(targets, module)


def _rank_and_scale(keys: AdapterKeys, parameter: Parameter, layer: int | None) -> _RankAndScale:
    if not _is_target(keys, parameter, layer):
        return _RankAndScale(0, 0.0)
    module = parameter.module(layer)

    def setting(patterns: Mapping[str, Setting], default: Setting) -> Setting:
        found = (value for key, value in patterns.items() if _ends_with_pattern(key, module))
        return next(found, default)

    assert keys.lora_r is not None and keys.lora_alpha is not None
    rank = setting(keys.lora_rank_pattern, keys.lora_r)
    alpha = setting(keys.lora_alpha_pattern, keys.lora_alpha)
    return _RankAndScale(rank, alpha / (rank**0.5 if keys.peft_use_rslora else rank))


def _modules_of(parameters: list[Parameter]) -> list[str]:
    return [parameter.module(layer) for parameter in parameters for layer in parameter.layers]


def _check_names(keys: AdapterKeys, trainable: list[Parameter], matrices: list[Parameter]) -> None:
    """Refuses a name, pattern or layer number that matches nothing."""
    modules = _modules_of(matrices)
    endings = sorted({module.rpartition(".")[2] for module in modules})
    for key in ("lora_target_modules", "lora_exclude_modules"):
        given = getattr(keys, key)
        targets = [given] if isinstance(given, str) else [[name] for name in given or ()]
        for target in targets:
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
            if not any(_ends_with_pattern(name, module) for module in modules):
                raise UserError(f"{key}: {name!r} matches no module.{did_you_mean(name, endings)}")
    last = max(layer or 0 for parameter in trainable for layer in parameter.layers)
    for layer in _chosen_layers(keys):
        if not 0 <= layer <= last:
            raise UserError(
                f"peft_layers_to_transform has {layer}, but the layers run from 0 to {last}."
            )
