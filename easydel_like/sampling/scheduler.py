"""Keeps the rows of a cache busy: one that finishes takes a waiting prompt."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import jax
import numpy as np
import xxhash

from easydel_core.lora import Tree
from easydel_like.batching.images import lag_after
from easydel_like.data.example import images_of
from easydel_like.models.cache import Cache
from easydel_like.models.model import without_root
from easydel_like.runtime.interruption import heed_signals
from easydel_like.sampling.programs import Until, empty_rows

if TYPE_CHECKING:
    from easydel_like.sampling.sampler import Sampler

STEPS_IN_A_CALL = 64  # few enough that a signal is answered within seconds
STEPS_BETWEEN_STOP_CHECKS = 16
STEPS_BETWEEN_REPLIES = 8

Ids = Sequence[int]
Decode = Callable[[list[int]], str]


class Completion(NamedTuple):
    """What follows a prompt."""

    ids: list[int]  # with the token that ended it
    log_probs: list[float]
    has_stopped: bool  # at a stop token or text, and not at the length limit


class Replier(Protocol):
    """What may answer a sample's turn. Its row keeps its cache meanwhile, and others decode."""

    def hears(self, sample: int, completion: Completion) -> bool:
        """Is given all of a sample so far when a turn ends. Returns whether a reply will come."""

    def replies(self, is_idle: bool) -> dict[int, list[int]]:
        """Returns the replies that are ready, alike on all hosts. An empty one ends its sample."""


class _Seat(NamedTuple):
    """Where some samples of one prompt go."""

    samples: range
    place: int  # in a prefill
    rows: list[int]  # of the cache


class Scheduler:
    """The rows of one call, and the prompts that wait for one. Each sample has its own prompt."""

    def __init__(
        self,
        sampler: "Sampler",
        params: Tree,
        prompts: Sequence[Ids],
        groups: Sequence[range],
        seed: Sequence[int],
        replier: Replier | None,
    ) -> None:
        programs = sampler.programs
        self._sampler = sampler
        self._params = without_root(params)
        self._prompts = prompts
        self._replier = replier
        self._keys = _sample_keys(prompts, seed)
        # Longest first, so that those prefilled together are of similar length.
        longest_first = sorted(groups, key=lambda group: -len(prompts[group[0]]))
        self._waiting = list(self._fixed_seats(longest_first))
        self._held: dict[int, int] = {}  # the sample's number, by its row
        self._paused: dict[int, int] = {}  # the row of each sample that awaits a reply
        self._rows = empty_rows(programs.rows, programs.capacity, sampler.size.has_turns)
        with jax.set_mesh(programs.mesh):
            self._cache: Cache = programs.empty_cache()

    def completions(self) -> Iterator[tuple[int, Completion]]:
        """Yields each sample as it finishes, with its number."""
        while self._waiting or self._held:
            while seats := self._next_prefill():
                self._admit(seats)
            heed_signals()
            if self._rows.alive.any():
                self._decode()
            for row, sample in list(self._held.items()):
                if sample not in self._paused and (completion := self._finished(row)):
                    self._rows.alive[row] = False
                    if self._replier and self._replier.hears(sample, completion):
                        self._paused[sample] = row
                    else:
                        yield self._held.pop(row), completion
            if self._replier and self._paused:
                is_idle = not self._rows.alive.any() and not self._next_prefill()
                for sample, reply in self._replier.replies(is_idle).items():
                    if completion := self._go_on(self._paused[sample], reply):
                        yield self._held.pop(self._paused[sample]), completion
                    del self._paused[sample]

    @property
    def _free_rows(self) -> list[int]:
        return [row for row in range(len(self._rows.alive)) if row not in self._held]

    @property
    def _rows_worth_a_prefill(self) -> int:
        """A prefill costs the same for one prompt as for several, so a few rows may wait."""
        samples = self._sampler.size.samples
        prompts = max(len(self._rows.alive) // 4 // samples, 1)
        most = prompts * samples
        return min(most, sum(len(seat.samples) for seat in self._waiting[:most]))

    def _next_prefill(self) -> list[_Seat]:
        """Returns the waiting prompts that are to be read now, with their places and rows."""
        free = self._free_rows
        if not self._waiting or len(free) < self._rows_worth_a_prefill:
            return []
        if self._replier:
            ready = [seat for seat in self._waiting if self._held.keys().isdisjoint(seat.rows)]
            return self._without_clashes(ready)
        seats: list[_Seat] = []
        for seat in self._waiting[: self._places(self._waiting[0])]:
            if len(seat.samples) > len(free):
                break
            seats.append(_Seat(seat.samples, len(seats), free[: len(seat.samples)]))
            free = free[len(seat.samples) :]
        return seats

    def _fixed_seats(self, groups: Sequence[range]) -> Iterator[_Seat]:
        """Deals out places and rows in turn, as a run with a `Replier` keeps them.

        Rounding depends on both, and must not depend on which tool ends first.
        """
        rows = itertools.cycle(range(self._sampler.programs.rows))
        for number, group in enumerate(groups):
            seat = _Seat(group, number, list(itertools.islice(rows, len(group))))
            yield seat._replace(place=number % self._places(seat))

    def _without_clashes(self, seats: list[_Seat]) -> list[_Seat]:
        """Returns the first seat, and those that can share its prefill."""
        chosen = seats[:1]
        for seat in seats[1:]:
            is_apart = (x.place != seat.place and not {*x.rows} & {*seat.rows} for x in chosen)
            if self._width(seat) == self._width(chosen[0]) and all(is_apart):
                chosen.append(seat)
        return chosen

    def _width(self, seat: _Seat) -> int:
        return self._sampler.bucket(len(self._prompts[seat.samples[0]]))

    def _places(self, seat: _Seat) -> int:
        return self._sampler.prompts_in_a_prefill(self._width(seat))

    def _admit(self, seats: Sequence[_Seat]) -> None:
        """Prefills prompts once each, and gives each of their samples its row."""
        sampler = self._sampler
        rows = self._rows
        batch = sampler.empty_prompts(len(self._prompts[seats[0].samples[0]]))
        width = batch.ids.shape[1]
        admitted: dict[int, Ids] = {}
        for samples, place, own_rows in seats:
            prompt = admitted[place] = self._prompts[samples[0]]
            start = width - (len(prompt) - 1)
            batch.ids[place, start:] = prompt[:-1]
            batch.mask[place, start:] = 1
            batch.limit[place] = len(prompt) + sampler.sampling.max_new_tokens
            for sample, row in zip(samples, own_rows, strict=True):
                self._held[row] = sample
                batch.sources[row] = place
                rows.ids[row, : len(prompt)] = prompt
                rows.length[row] = len(prompt)
                rows.limit[row] = batch.limit[place]
                rows.alive[row] = True
                rows.keys[row] = self._keys[sample]
                rows.lag[row] = lag_after(images_of(prompt))
                if rows.given is not None:
                    rows.given[row] = len(prompt)
        taken = {seat.samples for seat in seats}
        self._waiting = [seat for seat in self._waiting if seat.samples not in taken]
        batch = sampler.with_images(batch, admitted)
        with jax.set_mesh(sampler.programs.mesh):
            self._cache = sampler.programs.prefill(self._params, self._cache, batch)

    def _until(self) -> Until:
        steps = STEPS_BETWEEN_STOP_CHECKS if self._sampler.sampling.stop else STEPS_IN_A_CALL
        alive = self._rows.alive
        free_rows = self._rows_worth_a_prefill if self._waiting else len(alive)
        if self._replier:  # tools start as soon as a few turns have ended
            free_rows = int((~alive).sum() + max(alive.sum() // 8, 1))
            steps = STEPS_BETWEEN_REPLIES if self._paused else STEPS_BETWEEN_STOP_CHECKS
        return Until(np.int32(steps), np.int32(free_rows))

    def _decode(self) -> None:
        programs = self._sampler.programs
        with jax.set_mesh(programs.mesh):
            self._cache, rows = programs.decode(
                self._params, self._cache, self._rows, self._until()
            )
        self._rows = jax.tree.map(np.array, jax.device_get(rows))

    def _finished(self, row: int) -> Completion | None:
        sampler = self._sampler
        rows = self._rows
        turn_start = len(self._prompts[self._held[row]]) if rows.given is None else rows.given[row]
        turn = rows.ids[row, turn_start : rows.length[row]].tolist()
        end = _end_of_stop_text(turn, sampler.sampling.stop, sampler.decode_text)
        if end is None and rows.alive[row]:
            return None
        has_stopped = end is not None or turn[-1] in sampler.programs.stop_ids
        return self._completion(row, turn_start + len(turn[:end]), has_stopped)

    def _go_on(self, row: int, reply: list[int]) -> Completion | None:
        """Gives a row its reply to read. Returns its completion, if nothing can follow that."""
        rows = self._rows
        assert rows.given is not None
        span = slice(rows.length[row], rows.length[row] + len(reply))
        rows.ids[row, span] = reply
        rows.log_probs[row, span] = 0
        rows.given[row] = span.stop
        rows.alive[row] = bool(reply) and span.stop < rows.limit[row]
        return None if rows.alive[row] else self._completion(row, span.stop, has_stopped=False)

    def _completion(self, row: int, end: int, has_stopped: bool) -> Completion:
        span = np.s_[row, len(self._prompts[self._held[row]]) : end]
        rows = self._rows
        return Completion(rows.ids[span].tolist(), rows.log_probs[span].tolist(), has_stopped)


def _end_of_stop_text(ids: list[int], stops: Sequence[str], decode: Decode | None) -> int | None:
    """Returns how many tokens it takes to spell out a stop text, if the newest ones finish one."""
    if not stops or not ids:
        return None
    assert decode is not None
    newest = max(len(ids) - STEPS_BETWEEN_STOP_CHECKS, 0)
    # A token holds at least a byte. One more comes first, as a decoder may strip its space.
    first = max(newest - max(len(stop.encode()) for stop in stops) - 1, 0)

    def has_stop(end: int) -> bool:
        text = decode(ids[first:end])
        return any(stop in text for stop in stops)

    if not has_stop(len(ids)):
        return None
    return next(filter(has_stop, range(newest + 1, len(ids) + 1)))


def _sample_keys(prompts: Sequence[Ids], seed: Sequence[int]) -> np.ndarray:
    """Returns the data of each sample's random key, as [samples, 2]."""
    earlier: Counter[bytes] = Counter()
    digests = []
    for prompt in prompts:
        content = repr([*map(int, seed)]).encode() + np.asarray(prompt, "<i4").tobytes()
        digests.append(xxhash.xxh3_64_digest(content, seed=earlier[content]))
        earlier[content] += 1
    return np.frombuffer(b"".join(digests), "<u4").reshape(-1, 2)
