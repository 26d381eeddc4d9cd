"""The examples of one call to a `Learner`, in micro-batches of a few shapes."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import jax
import numpy as np

from easydel_core.errors import UserError
from easydel_like.batching.batch import BatchShape
from easydel_like.batching.packing import LENGTH_MULTIPLE, power_of_two_above, row_length_for
from easydel_like.batching.rows import Update, has_same_prompt, packed, positions_of
from easydel_like.config import DatasetSpec, RunConfig
from easydel_like.console import log
from easydel_like.data import ExampleGroup, Tokenizer
from easydel_like.data.entry import Entry
from easydel_like.data.example import WEIGHT
from easydel_like.data.images.marks import refuse_marks
from easydel_like.data.printed import from_printed, is_printed
from easydel_like.data.reading.sources import as_row
from easydel_like.data.terminal import printable
from easydel_like.data.tokenizing import LayoutCheck, Tokenizing, check_ids
from easydel_like.runtime import hosts
from easydel_like.step.job import Job

LogProbs = np.ndarray | list[np.ndarray]


class ExampleReader:
    """Tokenises the examples that a loop gives for one objective. It drops none in silence."""

    def __init__(self, job: Job, tokenizer: Tokenizer | None) -> None:
        config: RunConfig = job.config
        if "excess_length_strategy" not in config.model_fields_set:
            config = config.replace(excess_length_strategy="raise")
        self._job = job
        self._entry = Entry(DatasetSpec(data=[], formatting_func=None), config, tokenizer)
        self._check_layout = LayoutCheck()
        self._tokenizing = Tokenizing(self._entry, job.reader, job.arch.vocab_size)
        self._warned: set[str] = set()

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> "Call":
        """Reads a call's examples. Every host must give the same ones."""
        if isinstance(examples, Mapping | str) or not len(examples):
            raise UserError(f"examples is {examples!r:.60}. Give a list of at least one dict.")
        self._check_layout = LayoutCheck()
        each = hosts.together(lambda: [self._groups(*given) for given in enumerate(examples, 1)])
        for kind, warning in self._entry.findings.warnings("The examples").items():
            if kind not in self._warned:
                self._warned.add(kind)
                log.warning("%s", printable(warning))
        call = Call(self._job, each)
        if jax.process_count() > 1:
            hosts.require_agreement({"the digest of the examples": call.digest})
        return call

    def _groups(self, number: int, example: Mapping[str, Any]) -> list[ExampleGroup]:
        row = as_row(example, f"example {number}")
        if not is_printed(row):
            groups = self._tokenizing.groups_of(row)
            if not groups:
                raise row.error(f"it would be dropped ({self._tokenizing.counts.reasons()}).")
        else:
            groups = [from_printed(row)]
            is_built_in = self._job.objective is self._job.method
            if is_built_in and (
                unread := groups[0].extras.keys() - set(self._job.layout.extra_names)
            ):
                raise row.error(
                    f"the loss does not read {min(unread)!r}. To weigh tokens, give `weights`."
                )
            limit = self._job.config.sequence_len
            for each in groups[0].examples:
                ids = each.input_ids
                if not each.images:  # a model may have sampled a mark
                    refuse_marks(ids[~each.supervised], self._entry.imager, row.where)
                check_ids(ids, self._job.arch.vocab_size, row.where)
                if len(ids) > limit:
                    raise row.error(f"it has {len(ids):,} tokens. Raise sequence_len ({limit:,}).")
        for group in groups:
            self._check_layout(group, row.where)
        return groups


class Call:
    """The groups of each example that was given. Lengths are powers of two, up to the longest."""

    def __init__(self, job: Job, each: Sequence[Sequence[ExampleGroup]]) -> None:
        self._each = each
        groups = [group for own in each for group in own]
        layout = groups[0].layout
        # Samples of one prompt come side by side, and can follow one copy of it.
        firsts = (group.examples[0] for group in groups)
        has_repeats = any(len(a.prompt) > 1 and has_same_prompt(a, b) for a, b in pairwise(firsts))
        shares = job.obstacle_to_sharing is None and (layout.has_several_answers or has_repeats)
        longest = max(positions_of(group, None, shares) for group in groups)
        most = row_length_for(job.config.sequence_len * layout.size)
        room = 2 * longest if shares and has_repeats else longest
        length = min(max(power_of_two_above(room), LENGTH_MULTIPLE), most)
        rows = job.rows_per_micro_batch
        self.shape = dataclasses.replace(
            BatchShape.holding(rows, length, job.mesh, rows),
            group_size=layout.size,
            extra_names=(*layout.extra_names, WEIGHT),
            shares_prompts=shares,
        )
        if any(example.images for group in groups for example in group.examples):
            self.shape = self.shape.with_room_for_images(job.arch.tower, job.mesh)
        self._update = packed(groups, length, shares)
        self._groups = groups

    @property
    def digest(self) -> str:
        state = hashlib.sha256()
        for group in self._groups:
            state.update(repr(group.extras).encode())
            for example in group.examples:
                for array in (example.input_ids, example.supervised, example.weights):
                    state.update(array.tobytes())
                state.update("".join(example.image_digests).encode())
        return state.hexdigest()[:12]

    def micro_batches(self) -> Iterator[Update]:
        rows = self._update.rows
        for first in range(0, len(rows), self.shape.rows):
            yield self._update._replace(rows=rows[first : first + self.shape.rows])

    def of_supervised(self, by_group: Mapping[int, list[np.ndarray]]) -> list[LogProbs]:
        """Returns each given example's values at its supervised tokens. A pair gives a list."""
        results: list[LogProbs] = []
        indices = iter(range(len(self._groups)))
        for own in self._each:
            picked = [
                [
                    values[x.supervised]
                    for x, values in zip(group.examples, by_group[index], strict=True)
                ]
                for group, index in zip(own, indices, strict=False)
            ]
            joined = [np.concatenate(parts) for parts in zip(*picked, strict=True)]
            results.append(joined[0] if len(joined) == 1 else joined)
        return results
