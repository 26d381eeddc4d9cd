"""A model's values on the devices, and how they get there."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from easydel_core.errors import UserError, some_of
from easydel_core.lora import Adapter, Tensors, Tree, Weight, merge
from easydel_like.assembly.source import ModelSource
from easydel_like.assembly.spec import ModelSpec
from easydel_like.config.program_keys import VALUE_KEYS
from easydel_like.console import log
from easydel_like.hub.loading import Form, load_weights, piece_checksum
from easydel_like.hub.weights import WeightSource
from easydel_like.models.declaration import Parameter
from easydel_like.models.parameters import shardings_of
from easydel_like.runtime.chips import compiler_options
from easydel_like.runtime.reuse import reused

Checksums = Mapping[str, int]  # of each frozen weight as its source has it, by path


@dataclasses.dataclass(frozen=True)
class Weights:
    """The values of a `ModelSpec`."""

    trained: Tensors
    frozen: Tree
    base_checksums: Checksums

    @property
    def params(self) -> Tree:
        """The whole tree, as the model takes it."""
        return merge(self.trained, self.frozen)


class _Kept(NamedTuple):
    """A frozen weight on the devices."""

    parameter: Parameter
    form: Form
    weight: Weight
    checksum: int


class TrainedOn(NamedTuple):
    """What a checkpoint or an adapter remembers of the base that it was trained on."""

    checksums: Checksums
    origin: str  # the checkpoint or adapter, for messages
    is_binding: bool = True  # whether another base is refused, or only warned of
    remedy: str = "Point base_model at the original."

    def check(self, found: Checksums, base_model: str) -> None:
        """Refuses, or warns of, a base whose weights differ."""
        differing = [path for path in found if self.checksums.get(path, found[path]) != found[path]]
        if not differing:
            return
        problem = (
            f"base_model {base_model} is not the one that {self.origin} was trained on: "
            f"{some_of(differing)} differ."
        )
        if self.is_binding:
            raise UserError(f"{problem} {self.remedy}")
        log.warning("%s The adapter may not suit it.", problem)


def load(
    spec: ModelSpec,
    source: ModelSource,
    *,
    trained: Tensors | None = None,
    with_frozen: bool = True,
) -> Weights:
    """Reads a model's weights into their shards.

    Args:
      spec: The model.
      source: Its base, and the adapter to start from if there is one.
      trained: Tensors from a checkpoint, to use in place of the starting values.
      with_frozen: False leaves the frozen arrays out, for an export that reads them from files.
    """
    wanted = {
        path: held
        for path, held in spec.formats.items()
        if (trained is None if held.trained else with_frozen)
    }
    weights: Mapping[str, Weight] = {}
    checksums: dict[str, int] = {}
    if wanted:
        weights, checksums = _read_or_reuse(spec, source, wanted)
    fresh = spec.partition(weights, _fresh_adapters(spec, weights))
    if trained is None:
        trained = _with_starting_factors(fresh.trained, source, spec)
    of_frozen = {path: checksums[path] for path in spec.frozen_paths if path in checksums}
    return Weights(trained, fresh.frozen, of_frozen)


def _read_or_reuse(
    spec: ModelSpec, source: ModelSource, wanted: Mapping[str, Form]
) -> tuple[dict[str, Weight], dict[str, int]]:
    """Reads weights, but for the frozen ones that an earlier run in this scope has left."""
    base = source.base_weights(spec)
    origin = (source.location, source.files and source.files.revision, id(source.given_params))
    kept: dict[str, _Kept] = reused(("base", origin, spec.mesh, spec.quantization_bits), dict)

    def is_kept_as_wanted(path: str) -> bool:
        held = (kept[path].parameter, kept[path].form)
        return base.is_as_stored(path) and held == (spec.parameters[path], wanted[path])

    for path in [path for path in kept if path in wanted and not is_kept_as_wanted(path)]:
        del kept[path]  # it makes room for its other form
    weights: dict[str, Any] = {}
    checksums: dict[str, int] = {}
    if missing := {path: form for path, form in wanted.items() if path not in kept}:
        weights, checksums = load_weights(base, missing, spec.mesh)
    for path, form in wanted.items():
        if path in kept:
            weights[path], checksums[path] = kept[path].weight, kept[path].checksum
        elif not form.trained and base.is_as_stored(path):
            kept[path] = _Kept(spec.parameters[path], form, weights[path], checksums[path])
    return weights, checksums


class WatchedWeights:
    """A source that adds up the checksums of the pieces that are read, each of them once.

    Attributes:
      checksums: Those that `load` would give, for the weights that have been read whole.
    """

    def __init__(self, source: WeightSource) -> None:
        self.checksums: Counter[str] = Counter()
        self.parameters = source.parameters
        self._source = source
        self._seen: set[tuple[str, int | None]] = set()

    def dtype(self, path: str) -> np.dtype:
        return self._source.dtype(path)

    def piece(self, path: str, layer: int | None, mesh: Mesh) -> jax.Array:
        piece = self._source.piece(path, layer, mesh)
        if (path, layer) not in self._seen:
            self._seen.add((path, layer))
            self.checksums[path] += piece_checksum(piece, layer)
        return piece


def _fresh_adapters(spec: ModelSpec, weights: Mapping[str, Weight]) -> dict[str, Adapter]:
    if spec.adaptation is None:
        return {}
    values = spec.adapter_values

    def program() -> jax.stages.Wrapped:
        shapes = jax.eval_shape(spec.fresh_adapters, weights, values)
        shardings = shardings_of(shapes, spec.parameters, spec.mesh)
        options = compiler_options(spec.mesh)
        return jax.jit(spec.fresh_adapters, out_shardings=shardings, compiler_options=options)

    settings = spec.adapter_keys.model_dump_json(exclude=VALUE_KEYS - {"lora_r"})
    held = (spec.model.param_dtype, repr(spec.room), jax.tree.structure(values))
    return reused(("adapters", spec.arch, spec.mesh, settings, held), program)(weights, values)


def _with_starting_factors(fresh: Tensors, source: ModelSource, spec: ModelSpec) -> Tensors:
    started = dict(fresh)
    for name, factor in source.starting_adapter(spec).factors.items():
        started[name] = put_like(factor, fresh[name])
    return started


def put_like(values: np.ndarray, array: jax.Array) -> jax.Array:
    """Puts values that every host has on the devices, with the dtype and sharding of `array`."""
    values = values.astype(array.dtype)
    return jax.make_array_from_callback(values.shape, array.sharding, values.__getitem__)
