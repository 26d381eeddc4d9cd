"""A line of metrics that is small enough to keep for every step of a long run."""

import functools
from array import array
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

from easydel_like.reporting.metric_names import is_per_tensor

if TYPE_CHECKING:  # mypy cannot order the two bases
    _DerivedDict = dict[str, Any]
else:

    class _DerivedDict(MutableMapping, dict):
        """A dict whose `get`, `items`, `update` and the like go through a subclass's methods."""

        __slots__ = ()


@functools.lru_cache(maxsize=16)
def _positions(names: tuple[str, ...]) -> dict[str, int]:
    return {name: position for position, name in enumerate(names)}


class CompactRecord(_DerivedDict):
    """A dict whose per-tensor figures lie in one array, under names that all records share.

    A deep model has over a thousand such figures for each step. It stays a `dict`, so that `json`
    and `pandas` take it; its copies are plain ones.
    """

    __slots__ = ("_figures", "_positions")

    def __init__(self, items: Mapping[str, Any] | Iterable[tuple[str, Any]] = ()) -> None:
        record = dict(items)
        packed = {
            key: value
            for key, value in record.items()
            if is_per_tensor(key) and isinstance(value, float)
        }
        dict.__init__(self, {key: value for key, value in record.items() if key not in packed})
        self._positions = _positions(tuple(packed))
        self._figures = array("d", packed.values())

    def __getitem__(self, key: str) -> Any:
        if key in self._positions:
            return self._figures[self._positions[key]]
        return dict.__getitem__(self, key)

    def __iter__(self) -> Iterator[str]:
        yield from dict.__iter__(self)
        yield from self._positions

    def __len__(self) -> int:
        return dict.__len__(self) + len(self._positions)

    def __setitem__(self, key: str, value: Any) -> None:
        if key in self._positions:
            self._unpack()
        dict.__setitem__(self, key, value)

    def __delitem__(self, key: str) -> None:
        if key in self._positions:
            self._unpack()
        dict.__delitem__(self, key)

    def _unpack(self) -> None:
        dict.update(self, zip(self._positions, self._figures, strict=True))
        self._positions = {}
        self._figures = array("d")

    # What follows would otherwise come from `dict`, and miss the packed figures.

    def copy(self) -> dict[str, Any]:
        return dict(self.items())

    def __reversed__(self) -> Iterator[str]:
        return reversed(self.copy())

    def __ne__(self, other: object) -> bool:
        return self.copy() != other

    def __or__(self, other: Any) -> Any:
        return self.copy() | dict(other)

    def __ror__(self, other: Any) -> Any:
        return dict(other) | self.copy()

    def __ior__(self, other: Any) -> Any:
        self.update(other)
        return self

    def __repr__(self) -> str:
        return repr(self.copy())

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return dict, (self.copy(),)
