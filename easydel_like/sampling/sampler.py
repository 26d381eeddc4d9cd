"""The sampler: the programs and shapes for one model and one size of request."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Mesh

from easydel_core.errors import UserError
from easydel_core.lora import Tree
from easydel_core.mesh import round_up
from easydel_like.batching.images import ImageRoom, Placed, image_arrays
from easydel_like.console import progress
from easydel_like.data.example import Example, PromptIds, images_of
from easydel_like.models.model import LanguageModel
from easydel_like.sampling.choosing import Sampling
from easydel_like.sampling.cpu_weights import gains_from_a_copy
from easydel_like.sampling.programs import Programs, Prompts, Until, empty_rows, reused
from easydel_like.sampling.scheduler import Completion, Decode, Ids, Replier, Scheduler

LENGTH_MULTIPLE = 32  # prompts of similar length share a compilation
SHORTEST_BUCKET = 128  # prompts are prefilled at their longest length, a quarter of it, and so on
PREFILL_TOKENS = 2048  # in one call, unless a prompt for each device has more
CACHE_BYTES = 2 * 2**30  # on a device, unless decode_batch_size is set
MOST_ROWS = 32  # on a device, likewise


@dataclasses.dataclass(frozen=True)
class SamplerSize:
    """The most that a sampler is asked for in one call. It fixes the programs' shapes."""

    prompts: int
    longest_prompt: int
    samples: int = 1  # of each prompt
    rows: int | None = None  # to decode at once; by default it follows the cache's size
    image_tokens: int = 0  # the most placeholders in a prompt
    has_turns: bool = False  # whether calls have a `Replier`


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
        # Calls are short with tools or stop strings, and each would make the copy again.
        steps = 0 if size.has_turns or sampling.stop else sampling.max_new_tokens
        copies = gains_from_a_copy(model.module, mesh, rows, steps)
        programs = reused(Programs(model.module, mesh, rows, capacity, on_devices, stops, copies))
        return cls(model, programs, sampling, size, decode_text)

    def __call__(
        self, params: Tree, prompts: Sequence[Ids], seed: Sequence[int] = (0,)
    ) -> list[Completion]:
        """Returns the samples of the first prompt, then those of the second, and so on."""
        return self.complete(params, [x for x in prompts for _ in range(self.size.samples)], seed)

    def complete(
        self,
        params: Tree,
        prompts: Sequence[Ids],
        seed: Sequence[int],
        replier: Replier | None = None,
    ) -> list[Completion]:
        """Returns one sample for each prompt. Equal neighbours in a group are read once.

        A sample depends on `seed`, its prompt's ids, and how many equal prompts come before it.
        The other prompts and the mesh change it only by rounding.
        """
        groups = list(_groups(prompts, self.size.samples))
        for prompt in (prompts[group[0]] for group in groups):
            if not len(prompt):
                raise UserError("A prompt is empty. Give at least one token.")
            ids = np.array([prompt])
            self.model.check_input(ids, np.ones_like(ids), self.sampling.max_new_tokens)
        finished: dict[int, Completion] = {}
        bar = progress("Sampling", len(prompts), " answers")
        bar.leave = False
        with bar:
            scheduler = Scheduler(self, params, prompts, groups, seed, replier)
            for number, completion in scheduler.completions():
                finished[number] = completion
                bar.update()
        return [finished[number] for number in range(len(finished))]

    def compile(self, params: Tree) -> CompiledSampler:
        """Compiles from the weights' shapes alone. Calls then reuse the result."""
        programs = self.programs
        rows = empty_rows(programs.rows, programs.capacity, self.size.has_turns)
        prompts = self.with_images(self.empty_prompts(self.size.longest_prompt), {})
        with jax.set_mesh(programs.mesh):
            cache = programs.abstract_cache
            prefill = programs.prefill.lower(params, cache, prompts)
            decode = programs.decode.lower(params, cache, rows, Until(np.int32(1), np.int32(1)))
            return CompiledSampler(prefill.compile(), decode.compile())

    def bucket(self, tokens: int) -> int:
        """Returns the shortest length of a prefill that holds so many."""
        length = round_up(self.size.longest_prompt, LENGTH_MULTIPLE)
        while length // 4 >= max(tokens, SHORTEST_BUCKET):
            length = round_up(length // 4, LENGTH_MULTIPLE)
        return length

    def empty_prompts(self, longest: int) -> Prompts:
        """Returns the arrays for one prefill, of the shortest bucket that holds `longest`."""
        length = self.bucket(longest)
        return Prompts.empty(self.prompts_in_a_prefill(length), length, self.programs.rows)

    def prompts_in_a_prefill(self, length: int) -> int:
        count = min(self.programs.rows // self.size.samples, max(PREFILL_TOKENS // length, 1))
        return round_up(count, _data_shards(self.programs.mesh))

    def with_images(self, batch: Prompts, prompts: Mapping[int, Ids]) -> Prompts:
        """Adds the images of the prompts that a prefill holds, which are given by their places."""
        if not self.size.image_tokens:
            return batch
        shards = _data_shards(self.programs.mesh)
        count, width = batch.ids.shape
        rows = count // shards
        tokens = rows * min(self.size.image_tokens, width)
        room = ImageRoom.of(self.programs.module.arch.tower, shards, tokens)
        placed: list[list[Placed]] = [[] for _ in range(shards)]
        for place, prompt in prompts.items():
            # A prefill lacks each prompt's last token.
            example = Example.of_answer(PromptIds(prompt[:-1], images_of(prompt)), [])
            placed[place // rows].append(Placed(example, place % rows, width - len(prompt) + 1))
        each = [image_arrays(own, rows, width, room) for own in placed]
        image, patches = jax.tree.map(lambda *parts: np.concatenate(parts), *each)
        return batch._replace(image=image, patches=patches)


def _groups(prompts: Sequence[Ids], samples: int) -> Iterator[range]:
    """Yields the runs of equal prompts within each group of so many samples."""

    def content(number: int) -> tuple[object, ...]:
        prompt = prompts[number]
        return number // samples, list(prompt), [picture.digest for picture in images_of(prompt)]

    for _, run in itertools.groupby(range(len(prompts)), content):
        numbers = list(run)
        yield range(numbers[0], numbers[-1] + 1)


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
