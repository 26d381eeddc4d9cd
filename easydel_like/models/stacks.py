"""Groups layers into stacks, and finds the loops that run them in order.

The layers of a stack have weights of one shape, held as arrays with a leading axis. Which layers
form a stack is part of the checkpoint format. The loops are not: they only decide what is compiled.
"""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from easydel_like.models.block import Block


@dataclasses.dataclass(frozen=True)
class Stack:
    """Layers that the same compiled code can run.

    Attributes:
        name: Its key in the parameter tree: `layers` if it starts at layer 0, and `layers_N` if it
            starts at layer N.
        block: The block that runs all of them.
        layer_numbers: Which layers they are, in order.
        own_blocks: Each one's own description, which may differ from `block` in values.
    """

    name: str
    block: Block
    layer_numbers: tuple[int, ...]
    own_blocks: tuple[Block, ...]


class Repeat(NamedTuple):
    """A loop. A name in its body stands for the next layer of that stack."""

    times: int
    body: tuple["str | Repeat", ...]


Schedule = tuple[str | Repeat, ...]


def group_into_stacks(blocks: Sequence[Block], groups: Sequence[int] = ()) -> tuple[Stack, ...]:
    """Puts each layer into the first stack that can take it, and that is of its group, if any."""
    stacks: list[Stack] = []
    for number, block in enumerate(blocks):
        for index, stack in enumerate(stacks):
            if groups and groups[number] != groups[stack.layer_numbers[0]]:
                continue
            if (merged := stack.block.stacked_with(block)) is not None:
                numbers = (*stack.layer_numbers, number)
                stacks[index] = Stack(stack.name, merged, numbers, (*stack.own_blocks, block))
                break
        else:
            name = f"layers_{number}" if number else "layers"
            stacks.append(Stack(name, block, (number,), (block,)))
    return tuple(stacks)


def schedule_of(stacks: Sequence[Stack]) -> Schedule:
    """Returns nested loops that run every layer in order, and spell out as few as they can.

    Three layers of `a` and one of `b`, eight times over, give
    `Repeat(8, (Repeat(3, ("a",)), "b"))`, so two layers are compiled.
    """
    names = {number: stack.name for stack in stacks for number in stack.layer_numbers}
    return _shortest(tuple(names[number] for number in sorted(names))).schedule


def layers_in(schedule: Schedule) -> Counter[str]:
    """Returns how many layers of each stack a schedule runs."""
    counts: Counter[str] = Counter()
    for step in schedule:
        if isinstance(step, str):
            counts[step] += 1
        else:
            counts.update({name: step.times * n for name, n in layers_in(step.body).items()})
    return counts


class _Candidate(NamedTuple):
    compiled_layers: int
    schedule: Schedule


@cache
def _shortest(names: tuple[str, ...]) -> _Candidate:
    if len(names) == 1:
        return _Candidate(1, names)
    for period in range(1, len(names) // 2 + 1):
        times = len(names) // period
        if names == names[:period] * times:
            body = _shortest(names[:period])
            return _Candidate(body.compiled_layers, (Repeat(times, body.schedule),))
    candidates = []
    for cut in range(1, len(names)):
        left = _shortest(names[:cut])
        right = _shortest(names[cut:])
        compiled_layers = left.compiled_layers + right.compiled_layers
        candidates.append(_Candidate(compiled_layers, left.schedule + right.schedule))
    return min(candidates, key=lambda candidate: candidate.compiled_layers)
