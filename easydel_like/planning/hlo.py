"""Reads the TPU compiler's estimates out of an optimised HLO module. They are never timings."""

import dataclasses
import math
import re
from collections import defaultdict

NAME = r"%([\w.\-]+)"
COMPUTATION = re.compile(rf"^(ENTRY )?{NAME} \(.*?\{{\n(.*?)^\}}$", re.MULTILINE | re.DOTALL)
COLLECTIVE = re.compile(
    r" = (?P<shape>.+?) "
    r"(?P<kind>all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)"
    r"(?P<is_start>-start)?\("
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
    received_bytes: float = 0  # from other chips
    unknown_loops: int = 0  # whose length is not in the module, so that they count once

    def add(self, other: "Work", times: int = 1) -> None:
        self.cycles += times * other.cycles
        self.kernel_flops += times * other.kernel_flops
        self.received_bytes += times * other.received_bytes
        self.unknown_loops += other.unknown_loops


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
                trips = self._trip_count(condition, body)
                if trips is None:  # a CPU's module fuses the test, and states the count
                    trips = _number(r'"known_trip_count":\{"n":"(\d+)', line) or None
                total.add(self.work(body), times=1 if trips is None else trips)
                total.unknown_loops += trips is None
            elif conditional := re.search(r"branch_computations=\{(?P<names>[^}]*)\}", line):
                branches = [self.work(name) for name in re.findall(NAME, conditional["names"])]
                total.add(max(branches, key=lambda branch: branch.cycles))
            elif "tpu_custom_call" in line:
                total.kernel_flops += _number(r'"flops":"?(\d+)', line)
            elif collective := COLLECTIVE.search(line):
                if self._is_first_mention(line):
                    total.received_bytes += _received_bytes(collective, computation)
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

    def _trip_count(self, condition: str, body: str) -> int | None:
        """Returns the iterations of a loop that counts up to a constant, and None for any other."""
        test = "\n".join(self._instructions[condition])
        limits = re.findall(r"32\[\]\S* constant\((\d+)\)", test)
        counter_index = re.search(r"index=(\d+)", test)
        if len(limits) != 1 or counter_index is None:
            return None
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


def _received_bytes(collective: re.Match[str], computation: str) -> float:
    """Returns what a chip must get from the others, at the least."""
    kind = collective["kind"]
    shape = collective["shape"]
    if collective["is_start"] and kind in ("all-gather", "collective-permute"):
        # Its shape lists the operands, the results and then scalars.
        arrays = [array[0] for array in ARRAY.finditer(shape) if array[2]]
        shape = " ".join(arrays[len(arrays) // 2 :])
    if kind == "collective-permute":
        return _bytes(shape)
    chips = _group_size(collective.string)
    from_others = _bytes(shape) * (chips - 1) / chips
    if kind == "reduce-scatter":  # its result is one chip's part
        return from_others * chips
    # An all-reduce scatters and then gathers, unless it is fused with taking one's own part.
    is_two_passes = kind == "all-reduce" and "all-reduce-scatter" not in computation
    return 2 * from_others if is_two_passes else from_others


def _group_size(line: str) -> int:
    """Counts the chips in a collective's group, in any of the three ways that XLA writes it."""
    groups = line.partition("replica_groups=")[2]
    if groups.startswith("{"):  # {{0,1},{2,3}}
        return groups.partition("}")[0].count(",") + 1
    if groups.startswith("["):  # [groups,size]<=[devices]
        return _number(r"^\[\d+,(\d+)", groups)
    # mesh['x'=2,'y'=4] {'x','y':(1)2}, where a number after an axis is a part of it
    mesh, _, rest = groups.partition("{")
    size = 1
    for axis in rest.partition("}")[0].split(","):
        name, _, part = axis.strip().partition(":")
        size *= int(part.partition(")")[2]) if part else _number(rf"{name}=(\d+)", mesh)
    return size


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
