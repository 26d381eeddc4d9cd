"""Where a model's starting values come from: a base model, and perhaps an adapter on it."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from easydel_core.errors import UserError
from easydel_core.lora import Tree
from easydel_like.assembly.spec import ModelSpec
from easydel_like.hub.fetching import Fetcher
from easydel_like.hub.files import ModelFiles
from easydel_like.hub.layout import Layout
from easydel_like.hub.peft import StoredAdapter
from easydel_like.hub.tensors import StoredTensor, model_tensors
from easydel_like.hub.weights import (
    AdjustedWeights,
    GivenWeights,
    StoredWeights,
    WeightSource,
    in_layer_order,
)
from easydel_like.models.config import PretrainedConfig
from easydel_like.runtime.hosts import together


class StartingAdapter(NamedTuple):
    """What a stored adapter gives a model."""

    factors: Mapping[str, np.ndarray]  # by path, stacked as the model's are
    replaced: Mapping[str, StoredTensor]  # whole tensors in place of the base's, by stored name


class BaseAddress(NamedTuple):
    """A base model that may have gone since a checkpoint named it."""

    name: str
    revision: str | None


class StoredBase(NamedTuple):
    """A base model's files, as an export follows them."""

    files: ModelFiles
    layout: Layout


@dataclasses.dataclass(frozen=True)
class ModelSource:
    """Names a model's files, or holds the arrays that a user gave. It reads them when asked."""

    base_config: PretrainedConfig
    files: ModelFiles | None  # the base's, unless it exists only in memory
    given_params: Tree = None
    adapter: ModelFiles | None = None
    # A checkpoint's record of the base's dtypes, which spares opening the base.
    stored_dtypes: Mapping[str, str] | None = None
    # For a checkpoint that loads without its base, but whose export copies tensors from it.
    export_base: BaseAddress | None = None
    is_altered: bool = False  # whether the base is known to be another model than its files hold
    _fetchers: dict[str, Fetcher] = dataclasses.field(
        default_factory=dict, init=False, compare=False
    )

    @cached_property
    def stored_base(self) -> StoredBase | None:
        """The base that a whole export follows, or None if it needs and has no files."""
        if self.files is None:
            return self._reopened(self.export_base) if self.export_base else None
        if self.given_params is not None and not self.base_config.is_multimodal:
            return None
        return StoredBase(self.files, Layout(self.base_config, model_tensors(self.files)))

    def _reopened(self, address: BaseAddress) -> StoredBase:
        try:
            files = ModelFiles(*address)
            # The base's own config says whether it is quantised, and a copy may not be.
            quantization = files.model_config().get("quantization_config")
            config = self.base_config.replace(quantization_config=quantization)
            return StoredBase(files, StoredWeights(config, model_tensors(files), files.name).layout)
        except UserError as error:
            raise UserError(
                "The export copies the tensors that were not trained, such as a vision tower, "
                f"from the base model {address.name}, which cannot be used. Put it back, or give "
                f"a copy with --base-model. {error}"
            ) from None

    @property
    def export_needs_base(self) -> bool:
        """Whether the base has more than the model's tensors, which an export must carry."""
        return self.stored_base is not None and self.stored_base.layout.is_needed_for_export

    @property
    def location(self) -> str | None:
        return self.files.location if self.files else None

    def differs_from_files(self, mesh: Mesh) -> bool:
        """Whether the base is not what its files hold, but for a cast. All hosts call it."""
        if self.is_altered or self.given_params is None:
            return self.is_altered
        if self.files is None:
            return True
        given = GivenWeights(self.base_config, self.given_params)
        try:
            stored = together(self._stored_weights, self.files)
        except UserError:
            return True
        pieces = (
            (given.piece(parameter.path, layer, mesh), stored.piece(parameter.path, layer, mesh))
            for parameter, layer in in_layer_order(given.parameters.values())
        )
        return not all(jnp.array_equal(own, other.astype(own.dtype)) for own, other in pieces)

    def starting_adapter(self, spec: ModelSpec) -> StartingAdapter:
        if self.adapter is None or spec.adaptation is None:
            return StartingAdapter({}, {})
        stored = StoredAdapter(self.adapter)
        return StartingAdapter(*stored.read(spec.model.config, spec.parameters, spec.adaptation))

    def base_weights(self, spec: ModelSpec) -> AdjustedWeights:
        """Opens the base, and checks its tensors' names and shapes. It reads none of them yet."""
        base: WeightSource
        if self.given_params is not None:
            base = GivenWeights(self.base_config, self.given_params)
        elif self.files is not None:
            base = self._stored_weights(self.files)
        else:
            raise UserError(
                "The base model was given in memory, and has no files. Give a folder with "
                "--base-model."
            )
        replaced = self.starting_adapter(spec).replaced
        return AdjustedWeights(base, spec.parameters, replaced, spec.adapter_seed)

    def _stored_weights(self, files: ModelFiles) -> StoredWeights:
        """Opens the base's files again, with what has been fetched of them so far."""
        weights = StoredWeights(self.base_config, model_tensors(files), files.name)
        weights.fetcher = self._fetchers.setdefault(files.name, weights.fetcher)
        return weights

    def base_dtypes(self, spec: ModelSpec) -> Mapping[str, str]:
        """Returns the dtype that the base stores each weight in, by path."""
        if self.stored_dtypes:
            return self.stored_dtypes
        base = self.base_weights(spec)
        return {path: str(base.dtype(path)) for path in spec.parameters}

    def carried_paths(self, spec: ModelSpec) -> list[str]:
        """Returns the frozen weights that the adapter replaces, such as resized embeddings."""
        replaced = self.starting_adapter(spec).replaced
        frozen = (spec.parameters[path] for path in spec.frozen_paths)
        return [
            parameter.path
            for parameter in frozen
            if any(parameter.name(layer) in replaced for layer in parameter.layers)
        ]
