"""Which tensors `unfrozen_parameters` leaves to be trained, by axolotl's rules.

Layers that differ in what they train go into separate stacks. Each leaf of the parameter tree is
then trained or frozen as a whole, so a frozen layer gets no gradient and no optimiser state.
"""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from easydel_core.errors import UserError
from easydel_like.console import log
from easydel_like.models.adapter import Adaptation, untied_parameters
from easydel_like.models.config import PretrainedConfig
from easydel_like.models.declaration import EVERY_EXPERT, Parameter
from easydel_like.models.parameters import EMBEDDINGS, HEAD, SCORE, parameters_of
from easydel_like.models.peft_names import expert_tensor, in_peft, parameter_targets
from easydel_like.models.weight_mapping import Fused

ROWS = re.compile(r"(?P<name>.+)\[(?P<start>\d*)(?P<colon>:(?P<stop>\d*))?\]")
LITERAL_DOT = re.compile(r"(?<!\\)\.(?!\+)")
PEFT_PREFIX = "base_model.model."

# Bools that broadcast against a weight, or against one layer's piece of it. True is trained.
Mask = np.ndarray
Piece = tuple[str, int | None]  # a weight's path, and a layer number


class _Pattern(NamedTuple):
    text: str
    expression: re.Pattern[str]
    rows: slice | None

    @classmethod
    def parse(cls, text: str, model: PretrainedConfig) -> Self:
        name = text
        rows = None
        if found := ROWS.fullmatch(text):
            name = found["name"]
            start = int(found["start"] or 0)
            stop = int(found["stop"]) if found["stop"] else None
            is_one_row = found["start"] and not found["colon"]
            rows = slice(start, start + 1 if is_one_row else stop)
        if not model.is_multimodal:  # all of it is the language model
            name = name.replace("model.language_model.", "model.")
        try:
            return cls(text, re.compile(LITERAL_DOT.sub(r"\\.", name)), rows)
        except re.error as error:
            raise UserError(
                f"unfrozen_parameters: {text!r} is no regular expression: {error}."
            ) from None


class _Name(NamedTuple):
    """One of the names that a piece, or one expert's part of it, goes by."""

    text: str
    row_axis: int | None  # the piece's axis that is the named tensor's first, if one is
    expert: int | None = None


def unfreeze(
    patterns: Sequence[str], model: PretrainedConfig
) -> tuple[PretrainedConfig, dict[str, Mask]]:
    """Chooses what a fine-tune with no adapter trains.

    Returns:
      The model with its layers grouped by what they train, and a mask for each trained weight by
      its path in that model.
    """
    parameters = parameters_of(model)
    chosen = _chosen_pieces(patterns, parameters, model)
    if SCORE in parameters:  # a reward model learns nothing without it
        chosen.setdefault((SCORE, None), np.array(True))

    trained_in: dict[int | None, list[object]] = defaultdict(list)
    for (path, layer), mask in chosen.items():
        parameter = parameters[path]
        if not parameter.is_in_tower:
            trained_in[layer].append((path, mask.shape, mask.tobytes()))
        elif any(not np.array_equal(mask, chosen.get((path, x), ())) for x in parameter.layers):
            raise UserError(
                f"unfrozen_parameters names {parameter.name(layer)}, but not that tensor in all of "
                "the tower's layers. Name it for all of them."
            )
    kinds = [trained_in[layer] for layer in range(model.architecture().layers)]
    grouped = model.replace(layer_groups=tuple(map(kinds.index, kinds)))

    by_name = {parameters[path].name(layer): mask for (path, layer), mask in chosen.items()}
    names = {path: x.name(x.layers[0]) for path, x in parameters_of(grouped).items()}
    return grouped, {path: by_name[name] for path, name in names.items() if name in by_name}


def limit_adapter(
    patterns: Sequence[str], model: PretrainedConfig, adaptation: Adaptation
) -> Adaptation:
    """Takes the adapter off each module whose weight no pattern matches."""
    if with_rows := [text for text in patterns if _Pattern.parse(text, model).rows]:
        raise UserError(
            f"unfrozen_parameters: {with_rows[0]!r} names rows, but an adapter changes a whole "
            "matrix. To train some tokens' embeddings, set peft_trainable_token_indices."
        )
    parameters = untied_parameters(model)
    chosen = _chosen_pieces(patterns, parameters, model, prefixes=("", PEFT_PREFIX))
    ranks = {}
    scales = {}
    for path, own_ranks in adaptation.ranks.items():
        parameter = parameters[path]
        parts = expert_tensor(parameter, parameters).parts if parameter.experts else (parameter,)
        if not all(chosen.get((path, layer), np.array(True)).all() for layer in parameter.layers):
            raise UserError(
                "unfrozen_parameters names single experts, but an adapter covers all of a layer's. "
                "End the pattern at `experts`."
            )
        is_kept = [any((x.path, layer) in chosen for x in parts) for layer in parameter.layers]
        kept = np.reshape(is_kept, own_ranks.shape)
        if (own_ranks * kept).any():
            ranks[path] = np.asarray(own_ranks * kept)
            scales[path] = np.asarray(adaptation.scales[path] * kept)
    if not ranks:
        raise UserError(
            "unfrozen_parameters matches none of the adapter's targets. Widen one of the two."
        )
    by_parameter = adaptation.by_parameter.intersection(ranks)
    return dataclasses.replace(adaptation, ranks=ranks, scales=scales, by_parameter=by_parameter)


def _chosen_pieces(
    texts: Sequence[str],
    parameters: Mapping[str, Parameter],
    model: PretrainedConfig,
    prefixes: Sequence[str] = ("",),
) -> dict[Piece, Mask]:
    """Returns the mask of each piece that a pattern matches."""
    patterns = [_Pattern.parse(text, model) for text in texts]
    unmatched = set(texts)
    chosen = {}
    for (path, layer), names in _names_of_pieces(parameters, model):
        matches = [
            (pattern, name) for pattern in patterns for name in _matching(pattern, names, prefixes)
        ]
        unmatched -= {pattern.text for pattern, _ in matches}
        # As in axolotl, a pattern with rows wins over one that names the whole tensor.
        matches = [(pattern, name) for pattern, name in matches if pattern.rows] or matches
        mask = np.array(False)
        for pattern, name in matches:
            mask = mask | _mask(parameters[path], pattern, name)
        if mask.any():
            chosen[path, layer] = np.array(True) if mask.all() else mask
    for pattern in patterns:
        if pattern.text in unmatched:
            _report_unmatched(pattern, parameters, is_all=not chosen)
    return chosen


def _matching(pattern: _Pattern, names: Sequence[_Name], prefixes: Sequence[str]) -> list[_Name]:
    """Returns the first name of the whole piece that matches, or else those of single experts."""
    found = [x for x in names if any(pattern.expression.match(p + x.text) for p in prefixes)]
    return [name for name in found if name.expert is None][:1] or found


def _names_of_pieces(
    parameters: Mapping[str, Parameter], model: PretrainedConfig
) -> Iterator[tuple[Piece, list[_Name]]]:
    """Yields each piece that can be trained, with its names in checkpoints and in transformers."""
    in_memory = parameter_targets(parameters, model)
    fusions = [mapping for mapping in model.weight_mappings() if isinstance(mapping, Fused)]
    for path, parameter in parameters.items():
        if not parameter.trained:
            continue
        is_turned = parameter.transposed and len(parameter.piece_shape) == 2
        # Experts' biases are held as one flat vector, which has no rows.
        is_flat = len(parameter.piece_shape) == 1 and parameter.module_template.endswith(".experts")
        row_axis = int(is_turned) if parameter.piece_shape and not is_flat else None
        for layer in parameter.layers:
            own = parameter.name(layer)
            names = [] if EVERY_EXPERT in own else [_Name(own, row_axis)]
            if path in in_memory:
                names.append(_Name(in_memory[path][layer], row_axis))
            for fusion in fusions:
                has_same_rows = parameter.experts or len(fusion.parts) == 1
                for part in filter(lambda part: own.endswith(f".{part}"), fusion.parts):
                    fused = own.removesuffix(part) + fusion.stored
                    names.append(_Name(fused, row_axis if has_same_rows else None))
            if parameter.is_stored_by_expert:
                axis = len(parameter.piece_shape) - 1 if parameter.transposed else 1
                names += [_Name(x, axis, n) for n, x in enumerate(parameter.names(layer))]
            renamed = [name._replace(text=in_peft(name.text, model)) for name in names]
            yield (path, layer), list(dict.fromkeys([*names, *renamed]))


def _mask(parameter: Parameter, pattern: _Pattern, name: _Name) -> Mask:
    shape = parameter.piece_shape

    def along(axis: int, entries: slice | int) -> Mask:
        flags = np.zeros(shape[axis], bool)
        flags[entries] = True
        return flags.reshape([-1 if other == axis else 1 for other in range(len(shape))])

    mask = np.array(True) if name.expert is None else along(0, name.expert)
    if pattern.rows is None:
        return mask
    problem = f"unfrozen_parameters: {pattern.text!r} names rows of {name.text}"
    if name.row_axis is None:
        raise UserError(f"{problem}, which cannot be trained in part. Leave the brackets out.")
    rows = along(name.row_axis, pattern.rows)
    if not rows.any():
        raise UserError(
            f"{problem}, which has {rows.size:,}, and takes none of them. A final [a:b] or [a] "
            "always means rows; to choose among layers, end the pattern with a dot."
        )
    return mask & rows


def _report_unmatched(pattern: _Pattern, parameters: Mapping[str, Parameter], is_all: bool) -> None:
    """Warns of a pattern that matches nothing, and refuses it if no other matches either."""
    table = parameters[EMBEDDINGS].name(None)
    example = [x for x in parameters.values() if x.stacked and not x.is_in_tower][-1]
    advice = (
        f"A pattern matches from the start of a name such as {table} or "
        f"{example.name(example.layers[-1], 0)}, and only `.+` is a wildcard."
    )
    if HEAD not in parameters and pattern.expression.match("lm_head.weight"):
        advice = f"The model has no head of its own. A tied head is {table}."
    message = f"unfrozen_parameters: {pattern.text!r} matches no tensor. {advice}"
    if is_all:
        raise UserError(message)
    log.warning("%s", message)  # lists are often written for several models
