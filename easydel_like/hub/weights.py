"""Where a base model's weights come from. Each source hands them out a piece, that is one layer's tensor, at a time."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from easydel_core.errors import UserError, some_of
from easydel_core.lora import Adapter, named_weights
from easydel_core.quantization import QuantizedWeight
from easydel_like.hub.tensors import StoredTensor
from easydel_like.models.config import PretrainedConfig
from easydel_like.models.model import without_root
from easydel_like.models.parameters import EMBEDDINGS, HEAD, Parameter, parameters_of

TIED_HEAD = "lm_head.weight"


class WeightSource(Protocol):
    @property
    def parameters(self) -> Mapping[str, Parameter]: ...

    def dtype(self, path: str) -> np.dtype: ...

    def piece(self, path: str, layer: int | None, mesh: Mesh) -> jax.Array:
        """In the source's dtype and our orientation, sharded."""


def stored_shape(parameter: Parameter) -> tuple[int, ...]:
    shape = parameter.shape[parameter.stacked + bool(parameter.experts) :]
    return shape[::-1] if parameter.transposed else shape


def read_piece(parameter: Parameter, tensors: list[Any], mesh: Mesh) -> jax.Array:
    """Each host reads only its devices' slices. `tensors` has one `StoredTensor` for each expert, or just one."""
    spec = list(parameter.piece_sharding(mesh).spec)
    spec = [*spec[:-2], spec[-1], spec[-2]] if parameter.transposed else spec

    def read(index: Any) -> np.ndarray:
        if parameter.experts:
            return np.stack([tensor.read(index[1:]) for tensor in tensors[index[0]]])
        return tensors[0].read(index)

    shape = (len(tensors),) * bool(parameter.experts) + stored_shape(parameter)
    piece = jax.make_array_from_callback(shape, NamedSharding(mesh, PartitionSpec(*spec)), read)
    return piece.mT if parameter.transposed else piece


def _refuse_mismatch(source: str, expected: Mapping[str, tuple[int, ...]], found: Mapping[str, Any]) -> None:
    misshapen = [
        f"{name} is {tuple(found[name].shape)} and should be {shape}"
        for name, shape in expected.items()
        if name in found and tuple(found[name].shape) != shape
    ]
    problems = {"missing": expected.keys() - found, "extra": found.keys() - expected, "misshapen": misshapen}
    listed = "; ".join(f"{kind}: {some_of(names)}" for kind, names in problems.items() if names)
    if listed:
        raise UserError(
            f"The tensors of {source} do not match the model's config ({listed}). Check that both belong together."
        )


@dataclasses.dataclass(frozen=True)
class _ExpertSlice:
    """One expert's matrix within the fused tensors that transformers 5 can write."""

    fused: StoredTensor
    expert: int
    rows: range

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), self.fused.shape[2])

    @property
    def dtype(self) -> np.dtype:
        return self.fused.dtype

    def read(self, index: tuple[slice, ...]) -> np.ndarray:
        rows = self.rows[index[0]]
        return self.fused.read((slice(self.expert, self.expert + 1), slice(rows.start, rows.stop), index[1]))[0]


class StoredWeights:
    """A checkpoint's safetensors, checked against its config before any is read."""

    def __init__(self, config: PretrainedConfig, stored: Mapping[str, StoredTensor], source: str) -> None:
        self.parameters = parameters_of(config)
        self._tensors: dict[str, Any] = {}
        for key, tensor in stored.items():
            if (name := config.standard_name(key)) is not None:
                self._tensors |= _unfused(config, name, tensor)
        if HEAD not in self.parameters and TIED_HEAD in self._tensors:
            self._drop_tied_head(source)
        expected = {
            name: stored_shape(parameter)
            for parameter in self.parameters.values()
            for layer in parameter.layers
            for name in parameter.names(layer)
        }
        _refuse_mismatch(source, expected, self._tensors)
        self._dtypes = {path: self._tensors[p.names(p.layers[0])[0]].dtype for path, p in self.parameters.items()}

    def _drop_tied_head(self, source: str) -> None:
        head = self._tensors.pop(TIED_HEAD)
        table = self._tensors.setdefault(self.parameters[EMBEDDINGS].name(None), head)
        if table is not head and not np.array_equal(table.read(), head.read()):
            raise UserError(
                f"{source} has an {TIED_HEAD} of its own, but its config ties it to the embeddings. "
                "Set overrides_of_model_config: {tie_word_embeddings: false}."
            )

    def dtype(self, path: str) -> np.dtype:
        return self._dtypes[path]

    def piece(self, path: str, layer: int | None, mesh: Mesh) -> jax.Array:
        parameter = self.parameters[path]
        return read_piece(parameter, [self._tensors[name] for name in parameter.names(layer)], mesh)


def _unfused(config: PretrainedConfig, name: str, tensor: StoredTensor) -> dict[str, Any]:
    prefix, _, last = name.rpartition(".")
    if not prefix.endswith(".experts") or last not in ("gate_up_proj", "down_proj") or len(tensor.shape) != 3:
        return {name: tensor}
    modules = ("gate_proj", "up_proj") if last == "gate_up_proj" else ("down_proj",)
    rows = tensor.shape[1] // len(modules)
    return {
        f"{prefix}.{expert}.{config.renames.get(module, module)}.weight": _ExpertSlice(
            tensor, expert, range(part * rows, (part + 1) * rows)
        )
        for expert in range(tensor.shape[0])
        for part, module in enumerate(modules)
    }


class GivenWeights:
    """A parameter tree that the user holds. It is never changed or donated."""

    def __init__(self, config: PretrainedConfig, params: Mapping[str, Any]) -> None:
        self.parameters, self.arrays = parameters_of(config), named_weights(without_root(params))
        if any(isinstance(weight, Adapter | QuantizedWeight) for weight in self.arrays.values()):
            raise UserError(
                "The given params hold adapters or quantised weights. Pass easydel_core.materialize(params)."
            )
        _refuse_mismatch("the given params", {path: p.shape for path, p in self.parameters.items()}, self.arrays)

    def dtype(self, path: str) -> np.dtype:
        return np.dtype(jax.dtypes.canonicalize_dtype(self.arrays[path].dtype))

    def piece(self, path: str, layer: int | None, mesh: Mesh) -> jax.Array:
        array = self.arrays[path]
        return jax.device_put(array if layer is None else array[layer], self.parameters[path].piece_sharding(mesh))


@dataclasses.dataclass
class AdjustedWeights:
    """A source as a run needs it: a tied head made separate, a grown vocabulary, and an adapter's whole tensors."""

    source: WeightSource
    parameters: Mapping[str, Parameter]
    replaced: Mapping[str, StoredTensor] = dataclasses.field(default_factory=dict)

    def dtype(self, path: str) -> np.dtype:
        return self.source.dtype(path if path in self.source.parameters else EMBEDDINGS)

    def piece(self, path: str, layer: int | None, mesh: Mesh) -> jax.Array:
        parameter = self.parameters[path]
        if parameter.name(layer) in self.replaced:
            tensor = self.replaced[parameter.name(layer)]
            shape = tensor.shape[::-1] if parameter.transposed else tensor.shape
            own = dataclasses.replace(parameter, shape=parameter.shape[: parameter.stacked] + shape)
            piece = read_piece(own, [tensor], mesh)
        elif path in self.source.parameters:
            piece = self.source.piece(path, layer, mesh)
        else:
            piece = self.source.piece(EMBEDDINGS, None, mesh).T
        return _grown(piece, parameter.shape, int(path == HEAD)) if path in (EMBEDDINGS, HEAD) else piece


@partial(jax.jit, static_argnums=(1, 2))
def _grown(table: jax.Array, shape: tuple[int, ...], axis: int) -> jax.Array:
    """New tokens start at the mean of the old, so that they barely disturb what the model predicts."""
    if table.shape == shape:
        return table
    mean = table.mean(axis, jnp.float32, keepdims=True).astype(table.dtype)
    return jnp.concatenate([table, jnp.repeat(mean, shape[axis] - table.shape[axis], axis)], axis)
