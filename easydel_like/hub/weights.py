"""Where a base model's weights come from.

Each source hands them out a piece at a time. A piece is one layer's part of a weight.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from easydel_core import sharded_table
from easydel_core.errors import UserError, some_of
from easydel_core.lora import Adapter, named_weights
from easydel_core.quantization import QuantizedWeight
from easydel_like.hub.fetching import Fetcher, layer_order
from easydel_like.hub.layout import Layout
from easydel_like.hub.tensors import StoredTensor
from easydel_like.models.config import PretrainedConfig
from easydel_like.models.declaration import Parameter
from easydel_like.models.model import without_root
from easydel_like.models.parameters import EMBEDDINGS, HEAD, SCORE, parameters_of
from easydel_like.models.weight_mapping import Tensor, whole_index

TIED_HEAD = "lm_head.weight"
Shapes = Mapping[str, tuple[int, ...]]


class WeightSource(Protocol):
    """A model's weights, by path."""

    @property
    def parameters(self) -> Mapping[str, Parameter]: ...

    def dtype(self, path: str) -> np.dtype: ...

    def piece(self, path: str, layer: int | None, mesh: Mesh) -> jax.Array:
        """Returns a layer's piece, sharded, in the source's dtype and our orientation."""


def stored_shape(parameter: Parameter) -> tuple[int, ...]:
    """Returns the shape of each tensor that `parameter.names` lists."""
    shape = parameter.stored_piece_shape
    return shape[1:] if parameter.is_stored_by_expert else shape


def in_layer_order(parameters: Iterable[Parameter]) -> list[tuple[Parameter, int | None]]:
    """Returns the parameters' pieces in the order that fetches a remote model only once."""
    pieces = [(parameter, layer) for parameter in parameters for layer in parameter.layers]
    return sorted(pieces, key=lambda piece: layer_order(piece[1]))


def read_piece(parameter: Parameter, tensor: Tensor, mesh: Mesh) -> jax.Array:
    """Reads a piece from a checkpoint. Each host reads only its own devices' slices."""
    spec = list(parameter.piece_sharding(mesh).spec)
    if parameter.transposed:
        spec[-2:] = spec[-1], spec[-2]
    sharding = NamedSharding(mesh, PartitionSpec(*spec))
    piece = jax.make_array_from_callback(tensor.shape, sharding, lambda at: tensor.read(at or ()))
    return piece.mT if parameter.transposed else piece


def _refuse_mismatch(source: str, expected: Shapes, tensors: Mapping[str, Any]) -> None:
    found = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    problems = {
        "missing": expected.keys() - found,
        "extra": found.keys() - expected,
        "misshapen": [
            f"{name} is {found[name]} and should be {shape}"
            for name, shape in expected.items()
            if found.get(name, shape) != shape
        ],
    }
    listed = "; ".join(f"{kind}: {some_of(names)}" for kind, names in problems.items() if names)
    if listed:
        raise UserError(
            f"The tensors of {source} do not match the model's config ({listed}). "
            "Check that both belong together."
        )


def _widest(tensors: Iterable[Tensor]) -> np.dtype:
    """Returns a dtype that holds the values of all the tensors."""
    dtypes = {tensor.dtype for tensor in tensors}
    return dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)


@dataclasses.dataclass(frozen=True)
class _Joined:
    """Tensors of one shape, seen as one with a further axis in front."""

    tensors: list[Tensor]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.tensors), *self.tensors[0].shape)

    @property
    def dtype(self) -> np.dtype:
        return _widest(self.tensors)

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        chosen, *within = whole_index(index, self.shape)
        parts = [tensor.read(tuple(within)) for tensor in self.tensors[chosen]]
        if len({tensor.dtype for tensor in self.tensors}) > 1:  # every shard needs the same dtype
            return np.stack([part.astype(self.dtype) for part in parts])
        return np.stack(parts)


class StoredWeights:
    """A checkpoint's safetensors, checked against its config before any is read.

    Every host must ask for the same pieces, in the same order.
    """

    def __init__(
        self, config: PretrainedConfig, stored: Mapping[str, StoredTensor], source: str
    ) -> None:
        self.parameters = parameters_of(config)
        self.layout = Layout(config, stored)
        # No host could hold such a table, and each device's part of it is one long range anyway.
        by_rows = tuple(
            f"{parameter.module(layer)}."
            for parameter in self.parameters.values()
            for layer in parameter.layers
            if parameter.piece_axes == sharded_table.AXES
        )
        used = [
            tensor
            for key, tensor in stored.items()
            if key not in self.layout.untouched
            and not (config.standard_name(key) or "").startswith(by_rows)
        ]
        layers = {layer for parameter in self.parameters.values() for layer in parameter.layers}
        self.fetcher = Fetcher(used, layers)
        self._source = source
        self._tensors = dict(self.layout.tensors)
        self._tied_head = None if HEAD in self.parameters else self._tensors.pop(TIED_HEAD, None)
        if self._tied_head is not None:
            self._tensors.setdefault(self.parameters[EMBEDDINGS].name(None), self._tied_head)
        if not self.fetcher.is_remote:  # otherwise once both tables are fetched
            self._check_tied_head()
        _refuse_mismatch(source, self._expected_shapes(), self._tensors)
        self._dtypes = {
            path: _widest(self._tensor(parameter, layer) for layer in parameter.layers)
            for path, parameter in self.parameters.items()
        }

    def _expected_shapes(self) -> Shapes:
        """A piece with experts may come as one tensor, or as one for each expert."""
        shapes = {}
        for parameter in self.parameters.values():
            for layer in parameter.layers:
                if parameter.name(layer) in self._tensors:
                    shapes[parameter.name(layer)] = parameter.stored_piece_shape
                else:
                    shapes |= dict.fromkeys(parameter.names(layer), stored_shape(parameter))
        return shapes

    def _tensor(self, parameter: Parameter, layer: int | None) -> Tensor:
        if parameter.name(layer) in self._tensors:
            return self._tensors[parameter.name(layer)]
        return _Joined([self._tensors[name] for name in parameter.names(layer)])

    def _check_tied_head(self) -> None:
        head = self._tied_head
        if head is None:
            return
        table = self._tensors[self.parameters[EMBEDDINGS].name(None)]
        if table is not head and not np.array_equal(table.read(), head.read()):
            raise UserError(
                f"{self._source} has an {TIED_HEAD} of its own, but its config ties it to the "
                "embeddings. Set overrides_of_model_config: {tie_word_embeddings: false}."
            )
        self._tied_head = None

    def dtype(self, path: str) -> np.dtype:
        return self._dtypes[path]

    def piece(self, path: str, layer: int | None, mesh: Mesh) -> jax.Array:
        parameter = self.parameters[path]
        self.fetcher.hold(layer)
        if path == EMBEDDINGS:
            self._check_tied_head()
        return read_piece(parameter, self._tensor(parameter, layer), mesh)


class GivenWeights:
    """A parameter tree that the user holds. It is never changed or donated."""

    def __init__(self, config: PretrainedConfig, params: Mapping[str, Any]) -> None:
        self.parameters = parameters_of(config)
        self.arrays = named_weights(without_root(params))
        if any(isinstance(weight, Adapter | QuantizedWeight) for weight in self.arrays.values()):
            raise UserError(
                "The given params hold adapters or quantised weights. "
                "Pass easydel_core.materialize(params)."
            )
        expected = {path: parameter.shape for path, parameter in self.parameters.items()}
        _refuse_mismatch("the given params", expected, self.arrays)

    def dtype(self, path: str) -> np.dtype:
        return np.dtype(jax.dtypes.canonicalize_dtype(self.arrays[path].dtype))

    def piece(self, path: str, layer: int | None, mesh: Mesh) -> jax.Array:
        parameter = self.parameters[path]
        piece = parameter.piece_of(self.arrays[path], layer)
        return jax.device_put(piece, parameter.piece_sharding(mesh))


@dataclasses.dataclass
class AdjustedWeights:
    """A source as a run needs it.

    Attributes:
        source: The base model's weights.
        parameters: The run's, which may have a separate head, a larger vocabulary or other stacks.
        replaced: An adapter's whole tensors, by name, which take the place of the base's.
        seed: Draws a reward model's head, where the base has none.
    """

    source: WeightSource
    parameters: Mapping[str, Parameter]
    replaced: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)
    seed: int = 0

    @cached_property
    def _source_paths(self) -> dict[str, str]:
        """The source's path for each piece, by the piece's name."""
        parameters = self.source.parameters.values()
        return {x.name(layer): x.path for x in parameters for layer in x.layers}

    def is_as_stored(self, path: str) -> bool:
        """Whether a weight is made of the base's tensors alone."""
        parameter = self.parameters[path]
        names = map(parameter.name, parameter.layers)
        return all(name in self._source_paths and name not in self.replaced for name in names)

    def dtype(self, path: str) -> np.dtype:
        parameter = self.parameters[path]
        name = parameter.name(parameter.layers[0])
        return self.source.dtype(self._source_paths.get(name, EMBEDDINGS))

    def piece(self, path: str, layer: int | None, mesh: Mesh) -> jax.Array:
        parameter = self.parameters[path]
        is_table = path in (EMBEDDINGS, HEAD)
        if parameter.name(layer) in self.replaced:
            tensor = self.replaced[parameter.name(layer)]
            as_stored = parameter
            if is_table:  # it may have fewer rows than the run's
                shape = tensor.shape[::-1] if parameter.transposed else tensor.shape
                as_stored = dataclasses.replace(parameter, shape=shape)
            piece = read_piece(as_stored, tensor, mesh)
        elif own_path := self._source_paths.get(parameter.name(layer)):
            piece = self.source.piece(own_path, layer, mesh)
        elif path == SCORE:
            drawn = np.asarray(parameter.init(jax.random.key(self.seed), parameter.shape))
            sharding = parameter.piece_sharding(mesh)
            piece = jax.make_array_from_callback(drawn.shape, sharding, drawn.__getitem__)
        else:
            piece = self.source.piece(EMBEDDINGS, None, mesh).T
        return _grown(piece, parameter.shape, int(path == HEAD)) if is_table else piece


@partial(jax.jit, static_argnums=(1, 2))
def _grown(table: jax.Array, shape: tuple[int, ...], axis: int) -> jax.Array:
    """Adds tokens at the mean of the old, so that they barely disturb what the model predicts."""
    if table.shape == shape:
        return table
    mean = table.mean(axis, jnp.float32, keepdims=True).astype(table.dtype)
    return jnp.concatenate([table, jnp.repeat(mean, shape[axis] - table.shape[axis], axis)], axis)
