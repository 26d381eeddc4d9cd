"""How a checkpoint's tensors become the model's, and what an export must put back."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from easydel_core.errors import UserError
from easydel_core.rounding import round_stochastically, seed_of
from easydel_like.hub.expanding import expanded
from easydel_like.hub.shards import NamedTensor, Tensors
from easydel_like.hub.tensors import StoredTensor
from easydel_like.models.config import PretrainedConfig
from easydel_like.models.multimodal import named_like
from easydel_like.models.released import release_format
from easydel_like.models.weight_mapping import Tensor, WeightMapping

# Old checkpoints hold tables that follow from the config. A copy could contradict a changed one.
DERIVED = re.compile(r".*(rotary_emb\.inv_freq|\bh\.\d+\.attn\.(masked_)?bias)")


class Layout:
    """A checkpoint's tensors, sorted by what becomes of them. None is read yet.

    Attributes:
        tensors: The model's, by the names that its layers declare.
        untouched: Those that the model does not use, such as a vision tower's, by stored name.
        mappings: The family's, set to export what this checkpoint fuses, fused.
    """

    def __init__(self, config: PretrainedConfig, stored: Mapping[str, StoredTensor]) -> None:
        self._is_followed = config.is_multimodal or config.has_several_layouts
        self._is_in_tower = config.is_in_tower
        self._stored = expanded(stored, release_format(config.get("quantization_config")))
        self._stored_names: dict[str, str] = {}
        unused = []
        for key in self._stored:
            name = config.standard_name(key)
            if name is None:
                unused.append(key)
            elif self._stored_names.setdefault(name, key) != key:
                raise UserError(
                    f"The checkpoint has {key} and {self._stored_names[name]}. Remove one."
                )

        self.tensors: Mapping[str, Tensor] = {
            name: self._stored[key] for name, key in self._stored_names.items()
        }
        self.mappings: list[WeightMapping] = []
        for mapping in config.weight_mappings():
            before = self.tensors
            mapping = mapping.as_in(before)
            self.tensors = mapping.from_checkpoint(before)
            if self.tensors.keys() <= before.keys():  # it only leaves tensors out
                left_out = (before.keys() - self.tensors.keys()) & self._stored_names.keys()
                unused += [self._stored_names[name] for name in sorted(left_out)]
            self.mappings.append(mapping)
        self.untouched = {key: self._stored[key] for key in unused if not DERIVED.fullmatch(key)}

    @property
    def is_needed_for_export(self) -> bool:
        """Whether the model's own tensors and config would make less than this checkpoint."""
        return self._is_followed or bool(self.untouched)

    @property
    def untouched_bytes(self) -> int:
        return sum(math.prod(x.shape) * _own_dtype(x).itemsize for x in self.untouched.values())

    def untouched_tensors(self) -> Tensors:
        """Returns the untouched tensors, bit for bit unless they were quantised."""
        shapes = [
            (name, jax.ShapeDtypeStruct(tensor.shape, _own_dtype(tensor)))
            for name, tensor in self.untouched.items()
        ]
        return Tensors(shapes, [partial(_read_as_it_is, x) for x in self.untouched.values()])

    def with_stored_dtypes(self, tensors: Iterable[NamedTensor]) -> Iterator[NamedTensor]:
        """Casts each tensor to its dtype here, which may differ between the layers of a stack."""
        for names, array in tensors:
            listed = [names] if isinstance(names, str) else names
            keys = (self._stored_names.get(name, name) for name in listed)
            is_float = jnp.issubdtype(array.dtype, jnp.floating)
            dtypes = {self._stored[key].dtype for key in keys if is_float and key in self._stored}
            if len(dtypes) == 1 and array.dtype not in dtypes:
                array = round_stochastically(array, dtypes.pop(), seed_of(listed[0]))
            yield names, array

    def with_stored_names(self, tensors: Iterable[NamedTensor]) -> Iterator[NamedTensor]:
        """Gives each tensor the name that it has here, or would have."""
        of_text = (key for key in self._stored_names.values() if not self._is_in_tower(key))
        example = next(key for key in of_text if "lm_head" not in key)

        def stored_name(name: str) -> str:
            return self._stored_names.get(name) or named_like(name, example)

        for names, array in tensors:
            if isinstance(names, str):
                yield stored_name(names), array
            else:
                yield [stored_name(name) for name in names], array


def _own_dtype(tensor: Tensor) -> np.dtype:
    return tensor.raw_dtype if isinstance(tensor, StoredTensor) else tensor.dtype


def _read_as_it_is(tensor: Tensor) -> np.ndarray:
    if isinstance(tensor, StoredTensor):
        return tensor.read_raw()
    return tensor.read().astype(tensor.dtype)
