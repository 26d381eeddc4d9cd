"""llm-compressor recipes: which weights keep their zeros, and how sparse they are."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from easydel_core.errors import UserError
from easydel_core.lora import as_array
from easydel_core.sparsity import is_two_of_four
from easydel_like.config.axolotl import note_no_effect
from easydel_like.config.yaml_file import parse_yaml
from easydel_like.hub.merging import layer_of
from easydel_like.models.parameters import Parameter

RECIPE = "recipe.yaml"
MODIFIER = "ConstantPruningModifier"
CLASSES = {"Linear": "kernel", "Conv1D": "kernel", "Embedding": "embedding"}
TWO_OF_FOUR_SHARE = 0.8  # of the projections, as in llm-compressor


def recipe_text(recipe: str) -> str:
    if "\n" in recipe or ": " in recipe:
        return recipe
    try:
        return Path(recipe).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"The recipe {recipe} cannot be read ({error}). Give a UTF-8 YAML file, or its text.") from None


def sparse_layers(text: str, parameters: Mapping[str, Parameter]) -> dict[str, np.ndarray]:
    """For each targeted weight, by path, which of its layers keep their zeros."""
    modifiers = list(_modifiers(parse_yaml(text, "the recipe")))
    if not modifiers:
        raise UserError(f"The recipe has no modifier. Nest it as NAME_stage: pruning_modifiers: {MODIFIER}: targets.")
    chosen: dict[str, np.ndarray] = {}
    for name, arguments in modifiers:
        for target in _targets(name, arguments):
            hits = {
                path: np.array([_matches(target, p, layer) for layer in p.layers]).reshape(p.shape[: p.stacked])
                for path, p in parameters.items()
            }
            if not any(hit.any() for hit in hits.values()):
                raise UserError(f"The recipe's target {target!r} matches no weight. Try 're:.*q_proj.weight'.")
            chosen |= {path: np.array(hit | chosen.get(path, False)) for path, hit in hits.items() if hit.any()}
    return chosen


def _modifiers(node: Any) -> Iterator[tuple[str, Any]]:
    for key, value in node.items() if isinstance(node, dict) else ():
        yield from [(key, value or {})] if str(key).endswith("Modifier") else _modifiers(value)


def _targets(name: str, arguments: Any) -> list[str]:
    if name != MODIFIER:
        raise UserError(f"The recipe's {name} is not supported; only {MODIFIER} is. Compress the model beforehand.")
    if not isinstance(arguments, dict) or not arguments.get("targets"):
        raise UserError(f"The recipe's {MODIFIER} has no targets. Add them, such as ['re:.*_proj.weight'].")
    for key, value in arguments.items():
        if key in ("start", "end") and value not in (None, -1, 0 if key == "start" else -1):
            raise UserError(f"The recipe's {key} is {value}, but zeros are kept for the whole run. Remove it.")
        if key not in ("targets", "start", "end"):
            note_no_effect([f"the recipe's {key}"])
    targets = arguments["targets"]
    return [str(target) for target in targets] if isinstance(targets, list) else [str(targets)]


def _matches(target: str, parameter: Parameter, layer: int | None) -> bool:
    if parameter.kind not in ("kernel", "embedding"):
        return False
    if target.startswith("re:"):
        try:
            return any(re.match(target.removeprefix("re:"), name) for name in parameter.names(layer))
        except re.error as error:
            raise UserError(f"The recipe's target {target!r} is no regular expression: {error}.") from None
    everything = target in ("__ALL__", "__ALL_PRUNABLE__") and parameter.kind == "kernel"
    return (
        everything
        or CLASSES.get(target) == parameter.kind
        or target in (parameter.name(layer), parameter.module(layer))
    )


@jax.jit
def _measure(weight: Any) -> tuple[jax.Array, jax.Array]:
    array = as_array(weight, jnp.float32)
    return (array == 0).mean(), is_two_of_four(array).all() if array.ndim > 1 else jnp.array(False)


def sparsity_record(weights: Mapping[str, Any], parameters: Mapping[str, Parameter]) -> dict[str, Any]:
    """The share of exact zeros in all weights and in each matrix, with any adapter merged."""
    record, zeros, structured = {}, 0.0, []
    for path, parameter in parameters.items():
        for layer in parameter.layers:
            share, two_of_four = jax.device_get(_measure(layer_of(weights[path], layer)))
            zeros += float(share) * parameter.size / len(parameter.layers)
            if parameter.kind in ("kernel", "embedding"):
                record[f"sparsity/{parameter.name(layer)}"] = float(share)
            if parameter.is_projection:
                structured.append(two_of_four)
    structure = "2:4" if np.mean(structured) > TWO_OF_FOUR_SHARE else "unstructured"
    return {"sparsity": zeros / sum(p.size for p in parameters.values()), "sparsity_structure": structure} | record
