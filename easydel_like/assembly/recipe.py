"""llm-compressor recipes: which weights keep their zeros."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from easydel_core.errors import UserError
from easydel_like.config.yaml_file import parse_yaml
from easydel_like.console import note_no_effect
from easydel_like.models.parameters import Parameter

MODIFIER = "ConstantPruningModifier"
# The kind of parameter that each of PyTorch's classes holds.
CLASSES = {"Linear": "kernel", "Conv1D": "kernel", "Embedding": "embedding"}
# The values that mean "for the whole run".
WHOLE_RUN = {"start": (None, -1, 0), "end": (None, -1)}


def recipe_text(recipe: str) -> str:
    """Returns a recipe that is given as text, or as the path of a file."""
    if "\n" in recipe or ": " in recipe:
        return recipe
    try:
        return Path(recipe).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"The recipe {recipe} cannot be read ({error}). Give a UTF-8 YAML file, or its text."
        ) from None


def sparse_layers(text: str, parameters: Mapping[str, Parameter]) -> dict[str, np.ndarray]:
    """Returns, for each targeted weight by path, which of its layers keep their zeros."""
    modifiers = list(_modifiers(parse_yaml(text, "the recipe")))
    if not modifiers:
        raise UserError(
            f"The recipe has no modifier. Nest it as NAME_stage: pruning_modifiers: {MODIFIER}: "
            "targets."
        )
    chosen: dict[str, np.ndarray] = {}
    for name, arguments in modifiers:
        for target in _targets(name, arguments):
            for path, layers in _matching_layers(target, parameters).items():
                chosen[path] = np.array(layers | chosen.get(path, False))
    return chosen


def _matching_layers(target: str, parameters: Mapping[str, Parameter]) -> dict[str, np.ndarray]:
    found = {}
    for path, parameter in parameters.items():
        matches = np.array([_matches(target, parameter, layer) for layer in parameter.layers])
        if matches.any():
            found[path] = matches if parameter.stacked else matches.reshape(())
    if not found:
        raise UserError(
            f"The recipe's target {target!r} matches no weight. Try 're:.*q_proj.weight'."
        )
    return found


def _modifiers(node: object) -> Iterator[tuple[str, object]]:
    """Yields each modifier's name and arguments, at any depth."""
    if not isinstance(node, dict):
        return
    for key, value in node.items():
        if str(key).endswith("Modifier"):
            yield key, value or {}
        else:
            yield from _modifiers(value)


def _targets(name: str, arguments: object) -> list[str]:
    if name != MODIFIER:
        raise UserError(
            f"The recipe's {name} is not supported; only {MODIFIER} is. Compress the model "
            "beforehand."
        )
    if not isinstance(arguments, dict) or not arguments.get("targets"):
        raise UserError(
            f"The recipe's {MODIFIER} has no targets. Add them, such as ['re:.*_proj.weight']."
        )
    for key, value in arguments.items():
        if key in WHOLE_RUN and value not in WHOLE_RUN[key]:
            raise UserError(
                f"The recipe's {key} is {value}, but zeros are kept for the whole run. Leave it "
                "out, or make two runs and give only one of them the recipe."
            )
        if key != "targets" and key not in WHOLE_RUN:
            note_no_effect([f"the recipe's {key}"])
    targets = arguments["targets"]
    return [str(target) for target in targets] if isinstance(targets, list) else [str(targets)]


def _matches(target: str, parameter: Parameter, layer: int | None) -> bool:
    if parameter.kind not in CLASSES.values():
        return False
    if target.startswith("re:"):
        try:
            pattern = re.compile(target.removeprefix("re:"))
        except re.error as error:
            raise UserError(
                f"The recipe's target {target!r} is no regular expression: {error}."
            ) from None
        return any(map(pattern.match, parameter.names(layer)))
    if target in ("__ALL__", "__ALL_PRUNABLE__"):
        return parameter.kind == "kernel"
    if target in CLASSES:
        return CLASSES[target] == parameter.kind
    return target in (parameter.name(layer), parameter.module(layer))
