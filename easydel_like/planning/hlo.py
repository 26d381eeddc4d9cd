"""Reads the TPU compiler's own estimates out of an optimised module. They are estimates, never timings."""

import dataclasses
import math
import re
from collections import defaultdict

NAME = r"%([\w.\-]+)"
COLLECTIVE = re.compile(r" = (.+?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(-done)?\(")
ARRAY = re.compile(r"\b[a-z]+(\d+)\[([\d,]*)\]")
UNKNOWN_CYCLES = 2**62


@dataclasses.dataclass
class Work:
    """For one chip in one step. A loop counts once for each turn, and a branch counts as its dearest arm."""

    cycles: float = 0  # of XLA's own operations
    kernel_flops: float = 0  # that Pallas kernels declare; attention declares none
    collective_bytes: float = 0  # of the collectives' results

    def add(self, other: "Work", times: int = 1) -> None:
        for field, value in vars(other).items():
            setattr(self, field, getattr(self, field) + times * value)


class _Module:
    def __init__(self, text: str) -> None:
        self.instructions: dict[str, list[str]] = defaultdict(list)
        self.entry, self._channels = "", set[int]()
        for match in re.finditer(rf"^(ENTRY )?{NAME} \(.*?\{{\n(.*?)^\}}$", text, re.M | re.S):
            self.instructions[match[2]] = re.split(r"\n(?=  (?:ROOT )?%)", match[3])
            self.entry = match[2] if match[1] else self.entry

    def work(self, computation: str) -> Work:
        total = Work()
        for line in self.instructions[computation]:
            if loop := re.search(f"condition={NAME}, body={NAME}", line):
                total.add(self.work(loop[2]), self._turns(loop[1], loop[2]))
            elif arms := re.search(r"branch_computations=\{([^}]*)\}", line):
                total.add(max(map(self.work, re.findall(NAME, arms[1])), key=lambda work: work.cycles))
            elif "tpu_custom_call" in line:
                total.kernel_flops += _number(r'"flops":"?(\d+)', line)
            elif collective := COLLECTIVE.search(line):
                total.collective_bytes += _bytes(collective[1]) * self._is_first_mention(line)
            else:
                cycles = _number(r'"estimated_cycles":"(\d+)', line)
                inner = re.search(f"(?:calls|call\\(.*to_apply)={NAME}", line)
                work = self.work(inner[1]) if inner else Work()
                work.cycles = cycles if 0 < cycles < UNKNOWN_CYCLES else work.cycles
                total.add(work)
        return total

    def _is_first_mention(self, line: str) -> bool:
        """A collective that runs beside several fusions is written out in each of them."""
        if "async_collective_fusion_config" not in line:
            return True
        channel = _number(r"channel_id=(\d+)", line)
        is_new = channel not in self._channels
        self._channels.add(channel)
        return is_new

    def _turns(self, condition: str, body: str) -> int:
        """Of a loop that counts up to a constant; one that overlaps its collectives counts in twos. Otherwise 1."""
        test = "\n".join(self.instructions[condition])
        limits, slot = re.findall(r"32\[\]\S* constant\((\d+)\)", test), re.search(r"index=(\d+)", test)
        if len(limits) != 1 or slot is None:
            return 1
        defined = {match[1]: line for line in self.instructions[body] if (match := re.search(NAME + " = ", line))}

        def operands(line: str) -> list[str]:
            return [defined.get(name, "") for name in re.findall(NAME, line)[1:]]

        root = next(line for line in self.instructions[body] if line.lstrip().startswith("ROOT"))
        counter = operands(root)[int(slot[1]) :][:1]
        strides = [_number(r"constant\((\d+)\)", line) for line in operands("".join(counter))]
        return math.ceil(int(limits[0]) / max([*strides, 1]))


def _number(pattern: str, line: str) -> int:
    match = re.search(pattern, line)
    return int(match[1]) if match else 0


def _bytes(shape: str) -> float:
    return sum(
        int(bits) / 8 * math.prod(map(int, filter(None, sizes.split(",")))) for bits, sizes in ARRAY.findall(shape)
    )


def work_of(text: str) -> Work:
    module = _Module(text)
    return module.work(module.entry)
