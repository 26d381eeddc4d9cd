"""A list, short enough to print, of the tensors that `unfrozen_parameters` leaves trained."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from easydel_like.assembly.spec import ModelSpec
from easydel_like.models.declaration import EVERY_EXPERT, Parameter


def trained_tensors(spec: ModelSpec) -> list[str]:
    """Returns names such as `model.layers.{0,10-19}.mlp.up_proj.weight[0:64]`."""
    layers_of: dict[str, list[int]] = defaultdict(list)
    adaptation = spec.adaptation
    for path, parameter in spec.parameters.items():
        module = parameter.module_template.replace("{expert}", EVERY_EXPERT)
        layers = list(parameter.layer_numbers)
        if spec.formats[path].trained:
            part = _part(parameter, spec.row_masks[path]) if path in spec.row_masks else ""
            layers_of[f"{module}.{parameter.stored_as}{part}"] += layers
        elif adaptation and adaptation.trains(path):
            layers_of[f"{module} (adapter)"] += [n for n in layers if adaptation.rank(parameter, n)]
    return [name.replace("{layer}", _numbers(layers)) for name, layers in layers_of.items()]


def _part(parameter: Parameter, mask: np.ndarray) -> str:
    """Returns a mask's experts and rows, each in brackets."""
    parts = []
    for axis in np.flatnonzero(np.array(mask.shape) > 1):
        others = tuple(other for other in range(mask.ndim) if other != axis)
        runs = _runs(np.flatnonzero(mask.any(others)).tolist())
        listed = ",".join(f"{run.start}:{run.stop}" for run in runs)
        parts.append(f"[experts {listed}]" if parameter.experts and axis == 0 else f"[{listed}]")
    return "".join(parts)


def _numbers(layers: list[int]) -> str:
    listed = ",".join(str(x[0]) if len(x) == 1 else f"{x[0]}-{x[-1]}" for x in _runs(layers))
    return f"{{{listed}}}" if len(layers) > 1 else listed


def _runs(numbers: Iterable[int]) -> list[range]:
    """Returns the stretches of consecutive numbers."""
    runs: list[range] = []
    for number in sorted(numbers):
        start = runs.pop().start if runs and runs[-1].stop == number else number
        runs.append(range(start, number + 1))
    return runs
