"""A model without its values: what is computed, how each weight is held, and where."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh

from easydel_core.lora import (
    ABSENT,
    Adapter,
    FusedLoraWeight,
    Tensors,
    Tree,
    Weight,
    adapt,
    split,
    widened,
)
from easydel_core.token_rows import train_tokens
from easydel_like.config.schema import AdapterKeys
from easydel_like.hub.loading import Form, abstract_weight
from easydel_like.models.adapter import Adaptation
from easydel_like.models.architecture import Architecture
from easydel_like.models.model import LanguageModel
from easydel_like.models.parameters import HEAD, Parameter, owner, parameters_of, shardings_of
from easydel_like.models.peft_names import expert_tensor, matrix_name
from easydel_like.models.scoring import architecture_of


class Partition(NamedTuple):
    """A parameter tree, split into what is trained and what is not."""

    trained: Tensors  # by path, such as `model/layers/mlp/up_proj/kernel/a`
    frozen: Tree  # the whole tree, with None in the trained tensors' places


class ParameterCounts(NamedTuple):
    trained: int
    frozen: int


class AdapterRoom(NamedTuple):
    """What an adapter is padded to, so that its arrays have the shapes of other runs' adapters."""

    ranks: Mapping[str, int] = {}  # by the weight's path
    has_dropout: bool = False


class AdapterValues(NamedTuple):
    """The settings of a new adapter that change no array's shape."""

    seed: np.uint32
    scales: Mapping[str, np.ndarray]
    dropout: float | None


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """Describes a model on a mesh. It holds no weights, and knows nothing of data or a run."""

    model: LanguageModel
    mesh: Mesh
    quantization_bits: int | None = None  # of the frozen projections
    adapter_keys: AdapterKeys = dataclasses.field(default_factory=AdapterKeys)
    adaptation: Adaptation | None = None  # None means that the weights themselves are trained
    adapter_seed: int = 0
    # For each weight that keeps its zeros, by path, which of its layers do.
    sparse: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    int8_matmul: bool = False  # of the frozen projections, but for the routed experts
    # With no adapter, the trained weights by path, with masks of their trained rows. None is all.
    unfrozen: Mapping[str, np.ndarray] | None = None
    freezes_tower: bool = False
    room: AdapterRoom = dataclasses.field(default_factory=AdapterRoom)

    @cached_property
    def arch(self) -> Architecture:
        return architecture_of(self.model.config)

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        return parameters_of(self.model.config)

    @cached_property
    def formats(self) -> dict[str, Form]:
        """How each weight is held on the devices, by path."""
        return {path: self._format_of(p).of(p) for path, p in self.parameters.items()}

    def _format_of(self, parameter: Parameter) -> Form:
        if self.unfrozen is not None and parameter.path not in self.unfrozen:
            return Form(self.model.dtype)
        if not parameter.gets_gradient and self.adaptation is None:
            return Form(self.model.dtype)
        if self.freezes_tower and parameter.is_in_tower and self.adaptation is None:
            return Form(self.model.dtype)
        if self.adaptation is None or parameter.path in self.adaptation.whole:
            return Form(self.model.param_dtype, trained=True)
        if self.int8_matmul and parameter.is_projection and not parameter.experts:
            return Form(self.model.dtype, int8_matmul=True)
        return Form(self.model.dtype, self.quantization_bits if parameter.is_projection else None)

    @property
    def row_masks(self) -> dict[str, np.ndarray]:
        """The masks of the weights that are trained only in part, by path."""
        return {path: mask for path, mask in (self.unfrozen or {}).items() if not mask.all()}

    @property
    def trains_tower(self) -> bool:
        """Whether any weight or adapter of the vision tower or its projector is trained."""
        return any(owner(x, self.parameters).parameter.is_in_tower for x in self.abstract.trained)

    @property
    def frozen_paths(self) -> list[str]:
        return [path for path, held in self.formats.items() if not held.trained]

    @cached_property
    def abstract(self) -> Partition:
        """The weights' shapes, dtypes and shardings."""
        base = {
            path: abstract_weight(self.parameters[path], held)
            for path, held in self.formats.items()
        }
        adapters = jax.eval_shape(self.fresh_adapters, base, self.adapter_values)
        trained, frozen = self.partition(base, adapters)
        return Partition(self._with_shardings(trained), self._with_shardings(frozen))

    def _with_shardings(self, shapes: Tree) -> Tree:
        return jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            shapes,
            shardings_of(shapes, self.parameters, self.mesh),
        )

    @cached_property
    def stacked(self) -> dict[str, bool]:
        """For each trained tensor, whether its first axis runs over layers."""
        return {name: owner(name, self.parameters)[0].stacked for name in self.abstract.trained}

    def partition(
        self, weights: Mapping[str, Weight], adapters: Mapping[str, Adapter]
    ) -> Partition:
        """Puts adapters on their weights and splits the tree. A weight not given is None in it."""
        leaves = {path: weights.get(path) for path in self.parameters}
        for path, adapter in adapters.items():
            base: Any = weights.get(path)
            leaves[path] = dataclasses.replace(adapter, w=base)
        whole = [path for path, held in self.formats.items() if held.trained]
        return Partition(*split(unflatten_dict(leaves, sep="/"), whole))

    @property
    def adapter_values(self) -> AdapterValues:
        rate = float(self.adapter_keys.lora_dropout)
        return AdapterValues(
            np.uint32(self.adapter_seed),
            self.adaptation.scales if self.adaptation else {},
            rate if rate or self.room.has_dropout else None,
        )

    def fresh_adapters(
        self, weights: Mapping[str, Weight], values: AdapterValues
    ) -> dict[str, Adapter]:
        """Returns new adapters by path, without their `w`, which a jitted function would copy.

        Only DoRA and trainable tokens read `weights`. Zeros stand in for any that is not given.
        """
        if self.adaptation is None:
            return {}

        def base_of(path: str) -> jax.Array:
            return weights.get(path, jnp.zeros(self.parameters[path].shape))  # type: ignore[return-value]

        adapters: dict[str, Adapter] = {}
        # The sorted order decides each adapter's random start, so it must never change.
        for number, path in enumerate(sorted(self.adaptation.ranks)):
            parameter = self.parameters[path]
            every_expert = np.s_[..., None] if parameter.experts else np.s_[...]
            lora = adapt(
                base_of(path),
                jax.random.fold_in(jax.random.key(values.seed), number),
                self.adaptation.ranks[path][every_expert],
                values.scales[path][every_expert],
                embedding=parameter.kind == "embedding",
                gaussian=self.adapter_keys.peft_init_lora_weights == "gaussian",
                dora=self.adapter_keys.peft_use_dora,
                dropout=None if parameter.experts else values.dropout,
                dtype=self.model.param_dtype,
            )
            lora = widened(lora, self.room.ranks.get(path, 0))
            if (holder := self._holder_of_a(path)) != path:
                lora = FusedLoraWeight(
                    ABSENT, ABSENT, lora.b, lora.scale, first=matrix_name(holder)
                )
            keep_zeros = jnp.asarray(self.sparse[path]) if path in self.sparse else None
            adapters[path] = dataclasses.replace(lora, w=ABSENT, keep_zeros=keep_zeros)
        for path, ids in self.adaptation.tokens.items():
            vocabulary_axis = 1 if path == HEAD else 0
            tokens = train_tokens(base_of(path), ids, vocabulary_axis, self.model.param_dtype)
            adapters[path] = dataclasses.replace(tokens, w=ABSENT)
        return adapters

    def _holder_of_a(self, path: str) -> str:
        """Returns the weight that holds this one's `a`. The experts' up uses their gate's."""
        parameter = self.parameters[path]
        if not parameter.experts:
            return path
        return expert_tensor(parameter, self.parameters).parts[0].path

    def adapter_size(self, path: str) -> int:
        """Counts the trained values in the adapter on one weight."""
        if self.adaptation is None:
            return 0
        if path in self.adaptation.tokens:
            return len(self.adaptation.tokens[path]) * self.arch.hidden_size
        if path not in self.adaptation.ranks:
            return 0
        ranks = self.adaptation.ranks[path]
        parameter = self.parameters[path]
        inputs, outputs = parameter.shape[-2:]
        per_rank = outputs + (inputs if self._holder_of_a(path) == path else 0)
        magnitudes = np.count_nonzero(ranks) * outputs if self.adapter_keys.peft_use_dora else 0
        return int(ranks.sum() * per_rank * (parameter.experts or 1) + magnitudes)

    @property
    def parameter_counts(self) -> ParameterCounts:
        total = sum(parameter.size for parameter in self.parameters.values())
        frozen = sum(self.parameters[path].size for path in self.frozen_paths)
        for path, mask in self.row_masks.items():
            frozen += self.parameters[path].size // mask.size * int(np.count_nonzero(~mask))
        adapters = sum(map(self.adapter_size, self.parameters))
        return ParameterCounts(trained=total - frozen + adapters, frozen=frozen)
