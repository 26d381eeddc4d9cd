"""The sampler. It keeps the rows of a cache busy: one that finishes takes a waiting prompt."""

import dataclasses
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Self

import jax
import numpy as np
import xxhash
from jax.sharding import Mesh

from easydel_core.errors import UserError
from easydel_core.lora import Tree
from easydel_core.mesh import round_up
from easydel_like.batching.images import ImageRoom, Placed, image_arrays, lag_after
from easydel_like.console import progress
from easydel_like.data.example import Example, PromptIds, images_of
from easydel_like.models.cache import Cache
from easydel_like.models.model import LanguageModel, without_root
from easydel_like.runtime.interruption import heed_signals
from easydel_like.sampling.choosing import Sampling
from easydel_like.sampling.programs import Programs, Prompts, Rows, Until, empty_rows, reused

LENGTH_MULTIPLE = 32  # prompts of similar length share a compilation
SHORTEST_BUCKET = 128  # prompts are prefilled at their longest length, a quarter of it, and so on
PREFILL_TOKENS = 2048  # in one call, unless a prompt for each device has more
CACHE_BYTES = 2 * 2**30  # on a device, unless decode_batch_size is set
MOST_ROWS = 32  # on a device, likewise
STEPS_IN_A_CALL = 64  # few enough that a signal is answered within seconds
STEPS_BETWEEN_STOP_CHECKS = 16

Ids = Sequence[int]
Decode = Callable[[list[int]], str]


class Completion(NamedTuple):
    """What follows a prompt."""

    ids: list[int]  # with the token that ended it
    log_probs: list[float]
    has_stopped: bool  # at a stop token or text, and not at the length limit


@dataclasses.dataclass(frozen=True)
class SamplerSize:
    """The most that a sampler is asked for in one call. It fixes the programs' shapes."""

    prompts: int
    longest_prompt: int
    samples: int = 1  # of each prompt
    rows: int | None = None  # to decode at once; by default it follows the cache's size
    image_tokens: int = 0  # the most placeholders in a prompt


class CompiledSampler(NamedTuple):
    prefill: jax.stages.Compiled  # for the longest prompts
    decode: jax.stages.Compiled


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Continues prompts with one model. Every host calls it together, and gets every answer."""

    model: LanguageModel
    programs: Programs
    sampling: Sampling
    size: SamplerSize
    decode_text: Decode | None = None  # needed for stop texts

    @classmethod
    def of(
        cls,
        model: LanguageModel,
        mesh: Mesh,
        sampling: Sampling,
        size: SamplerSize,
        stop_ids: Collection[int] = (),
        decode_text: Decode | None = None,
    ) -> Self:
        refuse_reward_model(model)
        capacity = round_up(size.longest_prompt + sampling.max_new_tokens, LENGTH_MULTIPLE)
        rows = size.rows or _affordable_rows(model, mesh, capacity, size.samples)
        rows = min(max(rows, size.samples), size.prompts * size.samples)
        rows = round_up(rows, _data_shards(mesh))
        on_devices = dataclasses.replace(sampling, max_new_tokens=1, stop=())
        stops = tuple(sorted(stop_ids))
        programs = reused(Programs(model.module, mesh, rows, capacity, on_devices, stops))
        return cls(model, programs, sampling, size, decode_text)

    def __call__(
        self,
        params: Tree,
        prompts: Sequence[Ids],
        seed: Sequence[int] = (0,),
    ) -> list[Completion]:
        """Returns the samples of the first prompt, then those of the second, and so on.

        A sample depends on `seed`, its prompt's ids, and how many samples of an equal prompt come
        before it. The other prompts and the mesh change it only by rounding.
        """
        for prompt in prompts:
            if not len(prompt):
                raise UserError("A prompt is empty. Give at least one token.")
            ids = np.array([prompt])
            self.model.check_input(ids, np.ones_like(ids), self.sampling.max_new_tokens)
        finished: dict[int, Completion] = {}
        bar = progress("Sampling", len(prompts) * self.size.samples, " answers")
        bar.leave = False
        with bar:
            for number, completion in _Batch(self, params, prompts, seed).completions():
                finished[number] = completion
                bar.update()
        return [finished[number] for number in range(len(finished))]

    def compile(self, params: Tree) -> CompiledSampler:
        """Compiles from the weights' shapes alone. Calls then reuse the result."""
        programs = self.programs
        rows = empty_rows(programs.rows, programs.capacity)
        prompts = self.with_images(self.empty_prompts(self.size.longest_prompt), [])
        with jax.set_mesh(programs.mesh):
            cache = programs.abstract_cache
            prefill = programs.prefill.lower(params, cache, prompts)
            decode = programs.decode.lower(params, cache, rows, Until(np.int32(1), np.int32(1)))
            return CompiledSampler(prefill.compile(), decode.compile())

    def empty_prompts(self, longest: int) -> Prompts:
        """Returns the arrays for one prefill, of the shortest bucket that holds `longest`."""
        length = round_up(self.size.longest_prompt, LENGTH_MULTIPLE)
        while length // 4 >= max(longest, SHORTEST_BUCKET):
            length = round_up(length // 4, LENGTH_MULTIPLE)
        rows = self.programs.rows
        count = min(rows // self.size.samples, max(PREFILL_TOKENS // length, 1))
        return Prompts.empty(round_up(count, _data_shards(self.programs.mesh)), length, rows)

    def with_images(self, batch: Prompts, prompts: Sequence[Ids]) -> Prompts:
        """Adds the images of the prompts that a prefill's first rows hold."""
        if not self.size.image_tokens:
            return batch
        shards = _data_shards(self.programs.mesh)
        count, width = batch.ids.shape
        rows = count // shards
        tokens = rows * min(self.size.image_tokens, width)
        room = ImageRoom.of(self.programs.module.arch.tower, shards, tokens)
        # A prefill lacks each prompt's last token.
        examples = [Example.of_answer(PromptIds(x[:-1], images_of(x)), []) for x in prompts]
        placed = [Placed(x, n % rows, width - len(x.input_ids)) for n, x in enumerate(examples)]
        each = [
            image_arrays(placed[n : n + rows], rows, width, room) for n in range(0, count, rows)
        ]
        image, patches = jax.tree.map(lambda *parts: np.concatenate(parts), *each)
        return batch._replace(image=image, patches=patches)


class _Batch:
    """The rows of one call, and the prompts that wait for one."""

    def __init__(
        self, sampler: Sampler, params: Tree, prompts: Sequence[Ids], seed: Sequence[int]
    ) -> None:
        programs = sampler.programs
        self._sampler = sampler
        self._params = without_root(params)
        self._prompts = prompts
        self._samples = sampler.size.samples
        self._keys = _sample_keys(prompts, self._samples, seed)
        # Longest first, so that those prefilled together are of similar length.
        self._waiting = deque(sorted(range(len(prompts)), key=lambda number: -len(prompts[number])))
        self._held: dict[int, int] = {}  # the sample's number, by its row
        self._rows = empty_rows(programs.rows, programs.capacity)
        with jax.set_mesh(programs.mesh):
            self._cache: Cache = programs.empty_cache()

    def completions(self) -> Iterator[tuple[int, Completion]]:
        """Yields each sample as it finishes, with its number."""
        while self._waiting or self._held:
            while self._waiting and len(self._free_rows) >= self._rows_worth_a_prefill:
                self._admit()
            heed_signals()
            self._decode()
            for row in list(self._held):
                if completion := self._finished(row):
                    self._rows.alive[row] = False
                    yield self._held.pop(row), completion

    @property
    def _free_rows(self) -> list[int]:
        return np.flatnonzero(~self._rows.alive).tolist()

    @property
    def _rows_worth_a_prefill(self) -> int:
        """A prefill costs the same for one prompt as for several, so a few rows may wait."""
        prompts = max(len(self._rows.alive) // 4 // self._samples, 1)
        return min(prompts, len(self._waiting)) * self._samples

    def _admit(self) -> None:
        """Prefills waiting prompts once each, and gives each of their samples a free row."""
        sampler = self._sampler
        rows = self._rows
        free = self._free_rows
        batch = sampler.empty_prompts(len(self._prompts[self._waiting[0]]))
        count, width = batch.ids.shape
        admitted = []
        for place in range(min(count, len(free) // self._samples, len(self._waiting))):
            number = self._waiting.popleft()
            prompt = self._prompts[number]
            admitted.append(prompt)
            start = width - (len(prompt) - 1)
            batch.ids[place, start:] = prompt[:-1]
            batch.mask[place, start:] = 1
            batch.limit[place] = len(prompt) + sampler.sampling.max_new_tokens
            for sample in range(number * self._samples, (number + 1) * self._samples):
                row = free.pop(0)
                self._held[row] = sample
                batch.sources[row] = place
                rows.ids[row, : len(prompt)] = prompt
                rows.length[row] = len(prompt)
                rows.limit[row] = batch.limit[place]
                rows.alive[row] = True
                rows.keys[row] = self._keys[sample]
                rows.lag[row] = lag_after(images_of(prompt))
        batch = sampler.with_images(batch, admitted)
        with jax.set_mesh(sampler.programs.mesh):
            self._cache = sampler.programs.prefill(self._params, self._cache, batch)

    def _decode(self) -> None:
        sampler = self._sampler
        steps = STEPS_BETWEEN_STOP_CHECKS if sampler.sampling.stop else STEPS_IN_A_CALL
        free_rows = self._rows_worth_a_prefill if self._waiting else len(self._rows.alive)
        until = Until(np.int32(steps), np.int32(free_rows))
        programs = sampler.programs
        with jax.set_mesh(programs.mesh):
            self._cache, rows = programs.decode(self._params, self._cache, self._rows, until)
        self._rows = Rows(*map(np.array, jax.device_get(rows)))

    def _finished(self, row: int) -> Completion | None:
        sampler = self._sampler
        rows = self._rows
        start = len(self._prompts[self._held[row] // self._samples])
        ids = rows.ids[row, start : rows.length[row]].tolist()
        end = _end_of_stop_text(ids, sampler.sampling.stop, sampler.decode_text)
        if end is None and rows.alive[row]:
            return None
        has_stopped = end is not None or ids[-1] in sampler.programs.stop_ids
        ids = ids[:end]
        return Completion(ids, rows.log_probs[row, start : start + len(ids)].tolist(), has_stopped)


def _end_of_stop_text(ids: list[int], stops: Sequence[str], decode: Decode | None) -> int | None:
    """Returns how many tokens it takes to spell out a stop text, if the newest ones finish one."""
    if not stops:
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


def _sample_keys(prompts: Sequence[Ids], samples: int, seed: Sequence[int]) -> np.ndarray:
    """Returns the data of each sample's random key, as [samples of all prompts, 2]."""
    earlier: Counter[bytes] = Counter()
    digests = []
    for prompt in prompts:
        content = repr([*map(int, seed)]).encode() + np.asarray(prompt, "<i4").tobytes()
        for _ in range(samples):
            digests.append(xxhash.xxh3_64_digest(content, seed=earlier[content]))
            earlier[content] += 1
    return np.frombuffer(b"".join(digests), "<u4").reshape(-1, 2)


def _data_shards(mesh: Mesh) -> int:
    return mesh.shape["dp"] * mesh.shape["fsdp"]


def _affordable_rows(model: LanguageModel, mesh: Mesh, capacity: int, samples: int) -> int:
    """Returns the rows to decode at once, which hold all samples of a whole number of prompts."""
    one_row = jax.eval_shape(partial(model.module.init_cache, 1, capacity))
    row_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(one_row))
    per_device = CACHE_BYTES * mesh.shape["tp"] // max(row_bytes, 1)
    rows = min(max(per_device, 1), MOST_ROWS) * _data_shards(mesh)
    return max(rows // samples, 1) * samples


def refuse_reward_model(model: LanguageModel) -> None:
    if model.config.is_reward_model:
        raise UserError(
            "This is a reward model, which scores texts and cannot write any. Its README.md shows "
            "how to get a score."
        )
