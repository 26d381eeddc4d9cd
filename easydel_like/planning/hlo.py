"""Reads the TPU compiler's estimates out of an optimised HLO module. They are never timings."""

import dataclasses
import math
import re
from collections import defaultdict

NAME = r"%([\w.\-]+)"
COMPUTATION = re.compile(rf"^(ENTRY )?{NAME} \(.*?\{{\n(.*?)^\}}$", re.MULTILINE | re.DOTALL)
COLLECTIVE = re.compile(
    r" = (?P<shape>.+?) "
    r"(all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(-done)?\("
)
ARRAY = re.compile(r"\b[a-z]+(\d+)\[([\d,]*)\]")  # the bits of its dtype, and its sizes
UNKNOWN_CYCLES = 2**62


@dataclasses.dataclass
class Work:
    """What one chip does in one step.

    A loop counts once for each iteration, and a conditional counts as its costliest branch.
    """

    cycles: float = 0  # of XLA's own operations
    kernel_flops: float = 0  # that Pallas kernels declare; attention declares none
    collective_bytes: float = 0  # of the collectives' results

    def add(self, other: "Work", times: int = 1) -> None:
        self.cycles += times * other.cycles
        self.kernel_flops += times * other.kernel_flops
        self.collective_bytes += times * other.collective_bytes


def work_of(text: str) -> Work:
    """Adds up the work in a compiled module's text."""
    module = _Module(text)
    return module.work(module.entry)


class _Module:
    """An HLO module, as the lines of each of its computations."""

    def __init__(self, text: str) -> None:
        self.entry = ""
        self._instructions: dict[str, list[str]] = defaultdict(list)
        self._seen_channels: set[int] = set()
        for is_entry, name, body in COMPUTATION.findall(text):
            self._instructions[name] = re.split(r"\n(?=  (?:ROOT )?%)", body)
            if is_entry:
                self.entry = name

    def work(self, computation: str) -> Work:
        total = Work()
        for line in self._instructions[computation]:
            if loop := re.search(f"condition={NAME}, body={NAME}", line):
                condition, body = loop.groups()
                total.add(self.work(body), times=self._trip_count(condition, body))
            elif conditional := re.search(r"branch_computations=\{(?P<names>[^}]*)\}", line):
                branches = [self.work(name) for name in re.findall(NAME, conditional["names"])]
                total.add(max(branches, key=lambda branch: branch.cycles))
            elif "tpu_custom_call" in line:
                total.kernel_flops += _number(r'"flops":"?(\d+)', line)
            elif collective := COLLECTIVE.search(line):
                if self._is_first_mention(line):
                    total.collective_bytes += _bytes(collective["shape"])
            else:
                total.add(self._work_of_operation(line))
        return total

    def _work_of_operation(self, line: str) -> Work:
        """Returns the work of what a line calls. The line's own estimate of cycles comes first."""
        callee = re.search(rf"(?:calls|call\(.*to_apply)={NAME}", line)
        work = self.work(callee[1]) if callee else Work()
        cycles = _number(r'"estimated_cycles":"(\d+)', line)
        if 0 < cycles < UNKNOWN_CYCLES:
            work.cycles = cycles
        return work

    def _is_first_mention(self, line: str) -> bool:
        """Whether a collective is new. One that overlaps several fusions is written in each."""
        if "async_collective_fusion_config" not in line:
            return True
        channel = _number(r"channel_id=(\d+)", line)
        is_new = channel not in self._seen_channels
        self._seen_channels.add(channel)
        return is_new

    def _trip_count(self, condition: str, body: str) -> int:
        """Returns the iterations of a loop that counts up to a constant, and 1 for any other."""
        test = "\n".join(self._instructions[condition])
        limits = re.findall(r"32\[\]\S* constant\((\d+)\)", test)
        counter_index = re.search(r"index=(\d+)", test)
        if len(limits) != 1 or counter_index is None:
            return 1
        return math.ceil(int(limits[0]) / self._stride(body, int(counter_index[1])))

    def _stride(self, body: str, counter_index: int) -> int:
        """Returns what a loop adds to its counter: 2 if it overlaps its collectives, else 1."""
        lines = self._instructions[body]
        definitions = {match[1]: line for line in lines if (match := re.search(NAME + " = ", line))}

        def operands(line: str) -> list[str]:
            return [definitions.get(name, "") for name in re.findall(NAME, line)[1:]]

        results = operands(next(line for line in lines if line.lstrip().startswith("ROOT")))
        if counter_index >= len(results):
            return 1
        addends = [_number(r"constant\((\d+)\)", line) for line in operands(results[counter_index])]
        return max([1, *addends])


def _number(pattern: str, line: str) -> int:
    """Returns the integer that the pattern captures, or 0 if it does not match."""
    match = re.search(pattern, line)
    return int(match[1]) if match else 0


def _bytes(shape: str) -> float:
    """Returns the size of a shape such as `bf16[4,8]`, or of a tuple of those."""
    total = 0.0
    for bits, sizes in ARRAY.findall(shape):
        elements = math.prod(int(size) for size in sizes.split(",") if size)
        total += elements * int(bits) / 8
    return total
