"""Fetches a remote model a few layers at a time, with each host fetching a share.

A host's slice of a matrix may be thousands of short ranges, and the hub limits requests. So the
hosts fetch long runs of whole tensors and pass them round through the devices. Each then takes its
own slices from memory. A tensor that is not held is simply fetched when it is read.
"""

import itertools
import re
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future
from functools import cached_property, partial
from typing import NamedTuple

import jax
import numpy as np
import xxhash

from easydel_like.hub.files import WeightFile
from easydel_like.hub.ranges import RemoteFile
from easydel_like.hub.tensors import StoredTensor, read_bytes
from easydel_like.runtime.background import in_background, when_all_are_done
from easydel_like.runtime.hosts import from_all_hosts, gather_bytes

SHARE_BYTES = 2**27  # that a host fetches of a window, unless one layer has more
LARGEST_WINDOW_BYTES = 2**32  # unless one layer has more
CONNECTIONS = 8  # of each host
SHORTEST_REQUEST_BYTES = 2**25  # into which a run is cut to keep them busy
LAYER_NUMBER = re.compile(r"(?:^|\.)(\d+)\.")


class Run(NamedTuple):
    """Bytes that follow each other in a file."""

    file: WeightFile
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Window(NamedTuple):
    """Layers that are fetched and held together. None stands for the tensors outside any layer."""

    layers: list[int | None]
    runs: list[Run]

    @property
    def size(self) -> int:
        return sum(run.size for run in self.runs)


def window_bytes(hosts: int) -> int:
    """Returns the size past which a window takes no further layer."""
    return min(hosts * SHARE_BYTES, LARGEST_WINDOW_BYTES)


def layer_in(name: str) -> int | None:
    """Returns the layer that a tensor's name puts it in."""
    number = LAYER_NUMBER.search(name)
    return int(number[1]) if number else None


def layer_order(layer: int | None) -> int:
    """The key that sorts layers in the order in which they are fetched."""
    return -1 if layer is None else layer


class Fetcher:
    """Holds one window of a model, while this host's share of the next is on its way.

    Args:
      tensors: The stored tensors that the model reads.
      layers: The model's layers.
    """

    def __init__(self, tensors: Iterable[StoredTensor], layers: Collection[int | None]) -> None:
        self._by_layer: dict[int | None, list[StoredTensor]] = defaultdict(list)
        for tensor in tensors:
            if (layer := layer_in(tensor.key)) in layers:
                self._by_layer[layer].append(tensor)
        self._tensors = list(itertools.chain(*self._by_layer.values()))
        self.is_remote = any(isinstance(tensor.file, RemoteFile) for tensor in self._tensors)
        self._held: int | None = None
        self._ahead: dict[int, Future[np.ndarray]] = {}
        self._connections = threading.Semaphore(CONNECTIONS)

    def hold(self, layer: int | None) -> None:
        """Brings a layer's tensors into every host's memory. All hosts call it together."""
        number = next((n for n, x in enumerate(self._windows) if layer in x.layers), self._held)
        if number is None or number == self._held:
            return
        self._held = None
        for tensor in self._tensors:
            if isinstance(tensor.file, RemoteFile):
                tensor.file.held.clear()
        coming = self._ahead.get(number) or self._start(number)
        self._ahead = {}
        share = when_all_are_done(coming)
        if number + 1 < len(self._windows):
            self._ahead[number + 1] = self._start(number + 1)
        content = gather_bytes(share)
        for run, place in _placed(self._windows[number].runs, content):
            if isinstance(run.file, RemoteFile):
                run.file.held[run.start] = place
        self._held = number

    @cached_property
    def _windows(self) -> list[Window]:
        """There are none if no host has anything to fetch, or if the hosts' files differ."""
        places = [(x.file.name, x.key, x.start, x.stop) for x in self._tensors]
        own = [self.is_remote, xxhash.xxh3_64_hexdigest(repr(sorted(places)).encode())]
        are_remote, digests = zip(*from_all_hosts(own), strict=True)
        if not any(are_remote) or len(set(digests)) > 1:
            return []
        return _windows_of(self._by_layer, window_bytes(jax.process_count()))

    def _start(self, number: int) -> Future[np.ndarray]:
        window = self._windows[number]
        host, hosts = jax.process_index(), jax.process_count()
        share = _between(
            window.runs, window.size * host // hosts, window.size * (host + 1) // hosts
        )
        return in_background(partial(self._fetch, list(share)))

    def _fetch(self, runs: list[Run]) -> np.ndarray:
        content = np.empty(sum(run.size for run in runs), np.uint8)
        longest = max(len(content) // CONNECTIONS + 1, SHORTEST_REQUEST_BYTES)
        requests = [
            Run(run.file, start, min(start + longest, run.stop))
            for run in runs
            for start in range(run.start, run.stop, longest)
        ]
        fetches = [in_background(partial(self._fill, *x)) for x in _placed(requests, content)]
        for fetch in fetches:
            fetch.result()
        return content

    def _fill(self, run: Run, place: np.ndarray) -> None:
        with self._connections:
            if isinstance(run.file, RemoteFile):
                run.file.read_into(place, run.start)
            else:  # this host has it cached, and another has not
                place[:] = read_bytes(*run)


def _windows_of(by_layer: Mapping[int | None, list[StoredTensor]], limit: int) -> list[Window]:
    groups: list[list[int | None]] = []
    size = limit
    for layer in sorted(by_layer, key=layer_order):
        own = sum(tensor.stop - tensor.start for tensor in by_layer[layer])
        if size + own > limit:
            groups.append([])
            size = 0
        groups[-1].append(layer)
        size += own
    return [Window(each, _runs_of(x for layer in each for x in by_layer[layer])) for each in groups]


def _runs_of(tensors: Iterable[StoredTensor]) -> list[Run]:
    """Joins the tensors that are neighbours in a file."""
    runs: list[Run] = []
    for tensor in sorted(tensors, key=lambda tensor: (tensor.file.name, tensor.start)):
        if runs and (runs[-1].file, runs[-1].stop) == (tensor.file, tensor.start):
            runs[-1] = runs[-1]._replace(stop=tensor.stop)
        else:
            runs.append(Run(tensor.file, tensor.start, tensor.stop))
    return runs


def _between(runs: Iterable[Run], start: int, stop: int) -> Iterator[Run]:
    """Yields the runs' parts that lie between two places, when the runs lie end to end."""
    before = 0
    for run in runs:
        first, last = max(start - before, 0), min(stop - before, run.size)
        if first < last:
            yield Run(run.file, run.start + first, run.start + last)
        before += run.size


def _placed(runs: list[Run], content: np.ndarray) -> Iterator[tuple[Run, np.ndarray]]:
    """Pairs each run with its part of an array in which the runs lie end to end."""
    ends = np.cumsum([run.size for run in runs], dtype=int)
    return zip(runs, np.split(content, ends), strict=False)
