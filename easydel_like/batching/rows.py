"""The one packer: an update's groups, written into rows and sent to their devices."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from easydel_core.errors import UserError
from easydel_like.batching.batch import Batch, BatchShape
from easydel_like.batching.images import NO_TOWER, Placed, image_arrays
from easydel_like.batching.packing import pack
from easydel_like.data.example import IGNORED, WEIGHT, Example, ExampleGroup
from easydel_like.models.tokens import ImageTokens, Patches


class Update(NamedTuple):
    """The groups of one update, in rows. A host reads only the groups of its own rows."""

    group_at: Callable[[int], ExampleGroup]
    rows: Sequence[Sequence[int] | np.ndarray]  # the indices of each one's groups
    common_prefix: int = 0  # the tokens that all prompts start with, if a row holds them once
    mismatched: "Update | None" = None
    metrics: Mapping[str, Any] = {}  # of how the groups were made


class _Slot(NamedTuple):
    """An example's place in its row."""

    index: int  # type: ignore[assignment]  # of its group
    example: Example
    extras: Mapping[str, float]
    start: int
    shared: int  # the first tokens, which it leaves out
    prefix: int  # those of them that all the row's groups have in common

    @property
    def end(self) -> int:
        return self.start + len(self.example.input_ids) - self.shared


def packed(groups: Sequence[ExampleGroup], length: int, shares_prompts: bool) -> Update:
    """Packs groups into the fewest rows. Neighbours with one prompt stay behind one copy of it."""
    chains: list[list[int]] = []
    lengths: list[int] = []
    for index, group in enumerate(groups):
        first = groups[chains[-1][0]].examples[0] if chains else None
        if first is not None and has_same_prompt(group.examples[0], first):
            added = positions_of(group, first, shares_prompts)
            if lengths[-1] + added <= length:
                chains[-1].append(index)
                lengths[-1] += added
                continue
        chains.append([index])
        lengths.append(positions_of(group, None, shares_prompts))
    rows = pack(np.array(lengths), length)
    members = [
        [x for chain in rows.row(row) for x in chains[chain]] for row in range(rows.row_count)
    ]
    return Update(groups.__getitem__, members)


def host_rows(update: Update, row_numbers: Sequence[int], shape: BatchShape) -> Batch:
    """Returns some rows, as arrays of [rows, length]. Rows beyond the update's are padding."""
    size = (len(row_numbers), shape.length)
    batch = Batch(
        input_ids=np.zeros(size, np.int32),
        labels=np.full(size, IGNORED, np.int32),
        segment_ids=np.zeros(size, np.int32),
        extras={name: np.zeros(size, np.float32) for name in shape.extra_names},
        shared_lengths=np.zeros(size, np.int32) if shape.shares_prompts else None,
        prefix_lengths=np.zeros(size, np.int32) if shape.shares_prefix else None,
    )
    for row, number in enumerate(row_numbers):
        for segment_id, slot in enumerate(_slots(update, number, shape), start=1):
            example = slot.example
            if example.images and shape.images is None:
                raise UserError(NO_TOWER)
            span = np.s_[row, slot.start : slot.end]
            batch.input_ids[span] = example.input_ids[slot.shared :]
            labels = np.where(example.supervised, example.input_ids, IGNORED)
            batch.labels[span] = labels[slot.shared :]
            batch.segment_ids[span] = segment_id
            if batch.shared_lengths is not None:
                batch.shared_lengths[span] = slot.shared
            if batch.prefix_lengths is not None:
                batch.prefix_lengths[span] = slot.prefix
            for name, array in batch.extras.items():
                if name in slot.extras:
                    array[span] = slot.extras[name]
                else:
                    values = example.weights if name == WEIGHT else example.per_token[name]
                    array[row, slot.start : slot.end - 1] = values[slot.shared + 1 :]
    return batch


def device_batch(update: Update, shape: BatchShape, mesh: Mesh) -> Batch:
    """Returns an update's batch, in its shards. Each host builds only its own."""
    assert len(update.rows) <= shape.micro_batches * shape.rows
    row_numbers = np.arange(shape.micro_batches * shape.rows).reshape(-1, shape.rows)

    @cache
    def arrays_of(start: int | None, stop: int | None) -> list[np.ndarray]:
        chosen = row_numbers[:, start:stop]
        rows = host_rows(update, chosen.ravel().tolist(), shape)
        return [array.reshape(*chosen.shape, -1) for array in jax.tree.leaves(rows)]

    def on_devices(leaf: int) -> jax.Array:
        def shard(index: tuple[slice, ...] | None) -> np.ndarray:
            assert index is not None
            _, rows, positions = index
            return arrays_of(rows.start, rows.stop)[leaf][..., positions]

        return jax.make_array_from_callback(shape.dimensions, shape.sharding(mesh), shard)

    leaves, structure = jax.tree.flatten(host_rows(update, [], shape))
    batch = jax.tree.unflatten(structure, map(on_devices, range(len(leaves))))
    if shape.images:
        batch = _with_images(batch, update, shape, mesh)
    if update.mismatched and shape.mismatched:
        return batch._replace(mismatched=device_batch(update.mismatched, shape.mismatched, mesh))
    return batch


def _with_images(batch: Batch, update: Update, shape: BatchShape, mesh: Mesh) -> Batch:
    """Adds the images to a batch. Each host decodes only those of its own rows."""
    room = shape.images
    assert room is not None
    rows = shape.rows // room.shards

    def in_micro_batch(micro_batch: int, shard: int) -> tuple[ImageTokens, Patches]:
        first = micro_batch * shape.rows + shard * rows
        placed = [
            Placed(slot.example, row, slot.start, slot.shared)
            for row in range(rows)
            for slot in _slots(update, first + row, shape)
        ]
        return image_arrays(placed, rows, shape.length, room)

    @cache
    def arrays_of(shard: int) -> list[np.ndarray]:
        each = [jax.tree.leaves(in_micro_batch(n, shard)) for n in range(shape.micro_batches)]
        return [np.stack(arrays) for arrays in zip(*each, strict=True)]

    def on_devices(leaf: int, like: jax.Array) -> jax.Array:
        def part(index: tuple[slice, ...] | None) -> np.ndarray:
            assert index is not None
            shard = (index[1].start or 0) * room.shards // like.shape[1]
            return arrays_of(shard)[leaf][:, :, index[2]]

        return jax.make_array_from_callback(like.shape, like.sharding, part)

    abstract = shape.abstract(mesh)
    leaves, structure = jax.tree.flatten((abstract.image, abstract.patches))
    image, patches = jax.tree.unflatten(structure, map(on_devices, range(len(leaves)), leaves))
    return batch._replace(image=image, patches=patches)


def by_example(
    update: Update, shape: BatchShape, values: np.ndarray
) -> dict[int, list[np.ndarray]]:
    """Picks each example's values from a batch's, and returns them by its group's index.

    A position's value goes to the token that it predicts. Tokens that none predicts get 0.
    """
    rows = values.reshape(-1, shape.length)
    picked: dict[int, list[np.ndarray]] = {}
    for number in range(len(update.rows)):
        for slot in _slots(update, number, shape):
            own = np.pad(rows[number, slot.start : slot.end - 1], (slot.shared + 1, 0))
            picked.setdefault(slot.index, []).append(own)
    return picked


def _slots(update: Update, number: int, shape: BatchShape) -> Iterator[_Slot]:
    """Yields the examples of a row in order."""
    position = 0
    holder = None  # of the last prompt that the row holds
    for place, index in enumerate(update.rows[number] if number < len(update.rows) else ()):
        group = update.group_at(index)
        prefix = update.common_prefix if place else 0
        if prefix:  # such a group holds the rest of its own prompt, even if it is a repeat
            holder = None
        for example in group.examples:
            shared = max(_shared_length(example, holder, shape.shares_prompts), prefix)
            slot = _Slot(int(index), example, group.extras, position, shared, prefix)
            yield slot
            position = slot.end
            holder = holder if shared > prefix else example


def positions_of(group: ExampleGroup, whole: Example | None, shares_prompts: bool) -> int:
    """Returns the positions that a group takes, after an example that is whole."""
    total = 0
    for example in group.examples:
        shared = _shared_length(example, whole, shares_prompts)
        total += len(example.input_ids) - shared
        whole = whole if shared else example
    return total


def _shared_length(example: Example, whole: Example | None, shares_prompts: bool) -> int:
    """An example keeps its prompt's last token, which predicts the answer's first."""
    if whole is None or not shares_prompts or not has_same_prompt(example, whole):
        return 0
    return len(example.prompt) - 1


def has_same_prompt(example: Example, other: Example) -> bool:
    """Whether an example's prompt is another's, and has no loss of its own."""
    length = len(example.prompt)
    is_unscored = length > 0 and not example.supervised[:length].any()
    is_same = np.array_equal(example.prompt, other.prompt)
    return is_unscored and is_same and example.image_digests == other.image_digests
