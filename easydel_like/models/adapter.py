"""Which of a model's modules an adapter's settings choose, by PEFT's rules."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from easydel_core.errors import UserError, did_you_mean
from easydel_like.config.schema import AdapterKeys
from easydel_like.models.parameters import EMBEDDINGS, HEAD, Parameter


@dataclasses.dataclass(frozen=True)
class Adaptation:
    """By path. Ranks and scales have a value for each layer of a stacked weight, and 0 where it has no adapter."""

    ranks: dict[str, np.ndarray]
    scales: dict[str, np.ndarray]
    whole: frozenset[str]  # trained in full
    tokens: dict[str, tuple[int, ...]]  # of the embeddings and the head, the ids whose vectors are trained

    def trains(self, path: str) -> bool:
        return path in self.ranks or path in self.whole or path in self.tokens

    def rank(self, parameter: Parameter, layer: int | None) -> int:
        ranks = self.ranks.get(parameter.path)
        return 0 if ranks is None else int(ranks if layer is None else ranks[layer])


def choose_modules(keys: AdapterKeys, parameters: Mapping[str, Parameter], *, strict: bool = True) -> Adaptation:
    """With `strict`, every name must match; PEFT's own files may name modules that other families have."""
    whole = frozenset(path for path, parameter in parameters.items() if _is_saved(keys, parameter))
    matrices = [p for p in parameters.values() if p.kind in ("kernel", "embedding")]
    if strict:
        _check_names(keys, parameters, matrices)
    ranks, scales = {}, {}
    for parameter in matrices:
        settings = [_rank_and_scale(keys, parameter, layer) for layer in parameter.layers]
        rank, scale = np.array(settings).T.reshape(2, *parameter.shape[: parameter.stacked])
        if parameter.path in whole or not rank.any():
            continue
        if parameter.experts or parameter.is_router:
            raise UserError(
                f"LoRA on {parameter.module(0)} is not supported: PEFT adapts experts and routers through "
                "target_parameters. Target the attention projections, or train every weight."
            )
        ranks[parameter.path], scales[parameter.path] = np.array(rank, int), np.array(scale, np.float32)
    if not ranks:
        raise UserError("The adapter's targets leave no module to adapt. Check lora_target_modules and its exclusions.")
    tokens = _trainable_tokens(keys, parameters)
    if twice := [parameters[path].module(None) for path in tokens if path in ranks or path in whole]:
        raise UserError(
            f"peft_trainable_token_indices names {twice[0]}, which the adapter trains already. Keep one of the two."
        )
    return Adaptation(ranks, scales, whole, tokens)


def _trainable_tokens(keys: AdapterKeys, parameters: Mapping[str, Parameter]) -> dict[str, tuple[int, ...]]:
    """Returns the trained token ids by the table's path. A bare list means the embeddings, as in PEFT."""
    given = keys.peft_trainable_token_indices or {}
    modules = {path: parameters[path].module(None) for path in (EMBEDDINGS, HEAD)}
    vocab_size = parameters[EMBEDDINGS].shape[0]
    tokens = {}
    for name, ids in ({modules[EMBEDDINGS]: given} if isinstance(given, list) else given).items():
        path = next((path for path, module in modules.items() if _matches([name], module)), None)
        if path is None:
            raise UserError(f"peft_trainable_token_indices names {name!r}. Use {' or '.join(modules.values())}.")
        if len(set(ids)) < len(ids) or max(ids, default=0) >= vocab_size:
            raise UserError(f"peft_trainable_token_indices has {ids}. Give each id once, and below {vocab_size}.")
        if ids:
            tokens[path] = tuple(ids)
    return tokens


def _matches(targets: list[str] | str | None, module: str) -> bool:
    if isinstance(targets, str):
        return bool(_pattern(targets).fullmatch(module))
    return any(f".{module}".endswith(f".{target}") for target in targets or ())


def _pattern(expression: str) -> re.Pattern[str]:
    try:
        return re.compile(expression)
    except re.error as error:
        raise UserError(f"The adapter's pattern {expression!r} is no regular expression: {error}.") from None


def _saves(name: str, parameter: Parameter, layer: int | None) -> bool:
    """PEFT saves each module whose name ends so, and all that is in it."""
    return f".{name}." in f".{parameter.module(layer)}."


def _is_saved(keys: AdapterKeys, parameter: Parameter) -> bool:
    saved = [any(_saves(name, parameter, layer) for name in keys.lora_modules_to_save) for layer in parameter.layers]
    if any(saved) and not all(saved):
        module = parameter.module(saved.index(True))
        raise UserError(f"lora_modules_to_save names {module} in some layers only. Name it for all of them.")
    return all(saved)


def _rank_and_scale(keys: AdapterKeys, parameter: Parameter, layer: int | None) -> tuple[int, float]:
    module, targets, layers = parameter.module(layer), keys.lora_target_modules, keys.peft_layers_to_transform
    all_linear = keys.lora_target_linear or targets == "all-linear"
    chosen = (all_linear and parameter.is_projection and not parameter.experts) or _matches(targets, module)
    if layers not in (None, []) and not (isinstance(targets, list) and module in targets):
        chosen = chosen and layer in np.atleast_1d(layers).tolist()  # type: ignore[arg-type]
    if not chosen or _matches(keys.lora_exclude_modules, module):
        return 0, 0.0

    def setting(patterns: Mapping[str, Any], default: Any) -> Any:
        found = (value for key, value in patterns.items() if _pattern(rf"(.*\.)?({key})").fullmatch(module))
        return next(found, default)

    rank, alpha = setting(keys.lora_rank_pattern, keys.lora_r), setting(keys.lora_alpha_pattern, keys.lora_alpha)
    return rank, alpha / (rank**0.5 if keys.peft_use_rslora else rank)


def _check_names(keys: AdapterKeys, parameters: Mapping[str, Parameter], matrices: list[Parameter]) -> None:
    modules = [parameter.module(layer) for parameter in matrices for layer in parameter.layers]
    endings = sorted({module.rpartition(".")[2] for module in modules})
    for key in ("lora_target_modules", "lora_exclude_modules"):
        given = getattr(keys, key)
        for target in [given] if isinstance(given, str) else [[name] for name in given or ()]:
            if target != "all-linear" and not any(_matches(target, module) for module in modules):
                is_pattern = isinstance(target, str)
                hint = (
                    " Text is a pattern for the whole name; use a list."
                    if is_pattern
                    else did_you_mean(target[0], endings)
                )
                raise UserError(f"{key}: {target} matches no module.{hint} This model has {', '.join(endings)}.")
    for name in keys.lora_modules_to_save:
        if not any(_saves(name, parameter, layer) for parameter in parameters.values() for layer in parameter.layers):
            raise UserError(f"lora_modules_to_save: {name!r} matches no module.{did_you_mean(name, endings)}")
    for key in ("lora_rank_pattern", "lora_alpha_pattern"):
        for name in getattr(keys, key):
            if not any(_matches(rf"(.*\.)?({name})", module) for module in modules):
                raise UserError(f"{key}: {name!r} matches no module.{did_you_mean(name, endings)}")
    depth = max(len(parameter.layers) for parameter in matrices)
    layers = keys.peft_layers_to_transform
    for layer in [layers] if isinstance(layers, int) else layers or ():
        if not 0 <= layer < depth:
            raise UserError(f"peft_layers_to_transform has {layer}, but the layers run from 0 to {depth - 1}.")
