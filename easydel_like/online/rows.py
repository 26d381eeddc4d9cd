"""Lays an update's completions out in rows. Those of a prompt follow it, and share it."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from easydel_like.data import IGNORED, Batch
from easydel_like.data.packing import pack, row_length_for
from easydel_like.objectives.ratios import ADVANTAGE, MEAN_LENGTH, OLD_LOG_PROB
from easydel_like.step.feed import BatchShape
from easydel_like.step.job import Job
from easydel_like.step.rounds import RoundSize

# A device's tokens in a micro-batch, unless one completion has more. It is enough to hide the
# gathering of weights, and no more: micro-batches that short completions leave empty are skipped.
TOKENS_ON_A_DEVICE = 4096


class Episode(NamedTuple):
    """A prompt and a completion, as the loss sees them."""

    prompt: Sequence[int]
    completion: Sequence[int]
    supervised: Sequence[bool]  # for each of the completion's tokens
    numbers: Mapping[str, float]
    old_log_probs: Sequence[float] | None = None  # for each of the completion's tokens


def shape_for(job: Job, size: RoundSize, longest_prompt: int, longest: int) -> BatchShape:
    """Returns the shape that holds any update, for sequences of at most `longest` tokens."""
    per_device = math.ceil(job.rows_per_micro_batch / job.data_shards)
    shared = longest_prompt - 1 if job.shares_prompts else 0
    fitting = max((TOKENS_ON_A_DEVICE - shared) // (longest - shared), 1)
    rows_of_a_prompt = math.ceil(size.samples / min(fitting, per_device))
    in_a_row = math.ceil(size.samples / rows_of_a_prompt)
    length = row_length_for(shared + in_a_row * (longest - shared))

    def rows_needed(first: int) -> int:
        prompts = np.arange(first, first + size.per_update) // size.samples
        return int(np.ceil(np.bincount(prompts) / in_a_row).sum())

    rows = max(rows_needed(update * size.per_update) for update in range(size.samples))
    rows_on_a_device = max(min(per_device // in_a_row, TOKENS_ON_A_DEVICE // length), 1)
    names = [ADVANTAGE, MEAN_LENGTH] if job.config.rl else []
    if size.steps > 1:
        names.append(OLD_LOG_PROB)
    return dataclasses.replace(
        BatchShape.holding(rows, length, job.mesh, rows_on_a_device * job.data_shards),
        number_names=tuple(sorted(names)),
        shares_prompts=job.shares_prompts,
        has_spare_rows=True,
    )


class _Place(NamedTuple):
    row: int
    start: int
    shared: int  # the tokens of the prompt that it leaves out
    segment_id: int


class EpisodeRows:
    """An update's episodes, packed into the first rows of a shape."""

    def __init__(self, episodes: Sequence[Episode], shape: BatchShape) -> None:
        self._episodes = episodes
        self._shape = shape
        chains = self._chains()
        lengths = [sum(self._length(*member) for member in chain) for chain in chains]
        packed = pack(np.array(lengths), shape.length)
        assert packed.row_count <= shape.micro_batches * shape.rows
        self._places: dict[int, _Place] = {}
        for row in range(packed.row_count):
            start = 0
            members = itertools.chain.from_iterable(chains[chain] for chain in packed.row(row))
            for segment_id, (number, shared) in enumerate(members, start=1):
                self._places[number] = _Place(row, start, shared, segment_id)
                start += self._length(number, shared)

    def rows(self, step: int, row_numbers: Sequence[int], length: int) -> Batch:
        """Returns some of the rows. They are the same at any `step`."""
        shape = self._shape
        batch = Batch.empty((len(row_numbers), length), shape.number_names, shape.shares_prompts)
        rows = {number: row for row, number in enumerate(row_numbers)}
        for number, place in self._places.items():
            if place.row not in rows:
                continue
            episode = self._episodes[number]
            row = rows[place.row]
            ids = [*episode.prompt[place.shared :], *episode.completion]
            end = place.start + len(ids)
            span = np.s_[row, place.start : end]
            batch.input_ids[span] = ids
            batch.segment_ids[span] = place.segment_id
            labels = np.where(episode.supervised, episode.completion, IGNORED)
            batch.labels[row, end - len(labels) : end] = labels
            if batch.shared_lengths is not None:
                batch.shared_lengths[span] = place.shared
            for name, value in episode.numbers.items():
                batch.numbers[name][span] = value
            if episode.old_log_probs is not None:
                batch.numbers[OLD_LOG_PROB][row, self._predictors(number)] = episode.old_log_probs
        return batch

    def by_episode(self, values: np.ndarray) -> list[np.ndarray]:
        """Picks the positions that predict each completion, from [micro_batches, rows, length]."""
        by_row = values.reshape(-1, values.shape[-1])
        numbers = range(len(self._episodes))
        return [by_row[self._places[number].row, self._predictors(number)] for number in numbers]

    def _predictors(self, number: int) -> slice:
        episode = self._episodes[number]
        place = self._places[number]
        first = place.start + len(episode.prompt) - place.shared - 1
        return slice(first, first + len(episode.completion))

    def _length(self, number: int, shared: int) -> int:
        episode = self._episodes[number]
        return len(episode.prompt) - shared + len(episode.completion)

    def _chains(self) -> list[list[tuple[int, int]]]:
        """Returns runs of episodes that fit a row behind one prompt, each with its `shared`."""
        chains: list[list[tuple[int, int]]] = []
        room = 0
        for number, episode in enumerate(self._episodes):
            # Each keeps the prompt's last token, which predicts the completion's first.
            shared = len(episode.prompt) - 1 if self._shape.shares_prompts else 0
            has_same_prompt = number and episode.prompt == self._episodes[number - 1].prompt
            if not has_same_prompt or self._length(number, shared) > room:
                chains.append([])
                room = self._shape.length
                shared = 0
            chains[-1].append((number, shared))
            room -= self._length(number, shared)
        return chains
