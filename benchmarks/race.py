"""Races jobs against TRL, or a sweep against its runs. It needs the `reference` extra.

Usage: GSM8K=FOLDER python benchmarks/race.py [--rounds N] [RACE ...]

Each time is that of a whole process with a cold compilation cache, and the two sides alternate. A
race is a file in races/, with its `SIDES` and a `judge` of their last results. The folder has
train.jsonl and test.jsonl of openai/grade-school-math (Cobbe et al.).
"""

import argparse
import importlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

RACES = ("sft", "dpo", "grpo", "pictures", "tools", "sweep")
STOLEN = 7  # its place among the times of /proc/stat


class Lap(NamedTuple):
    seconds: float
    stolen_share: float  # of the cores' time, which other virtual machines took


def processor() -> str:
    described = Path("/proc/cpuinfo").read_text()
    name = re.findall(r"model name\s*: (.*)", described) or ["an unnamed processor"]
    vectors = "with" if "avx512f" in described else "without"
    return f"{len(os.sched_getaffinity(0))} cores of {name[0]}, {vectors} AVX-512"


def ticks() -> list[int]:
    return [int(word) for word in Path("/proc/stat").read_text().split()[1 : STOLEN + 2]]


def lap(race: str, side: str, folder: str) -> Lap:
    program = f"from races.{race} import SIDES; SIDES[{side!r}]({folder!r})"
    paths = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    cold = {"JAX_COMPILATION_CACHE_DIR": f"{folder}-cache", "PYTHONPATH": os.pathsep.join(paths)}
    before, started = ticks(), time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | cold, stdout=sys.stderr, check=True
    )
    passed = [now - then for now, then in zip(ticks(), before, strict=True)]
    return Lap(time.perf_counter() - started, passed[STOLEN] / sum(passed))


def run(race: str, rounds: int) -> None:
    module = importlib.import_module(f"races.{race}")
    laps: dict[str, list[Lap]] = {side: [] for side in module.SIDES}
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(rounds):
            folders = {side: f"{scratch}/{side}-{number}" for side in laps}
            for side, folder in folders.items():
                laps[side].append(lap(race, side, folder))
                print(f"{race}, {side}: {laps[side][-1]}", file=sys.stderr)
        medians = []
        for side, own in laps.items():
            seconds, stolen = zip(*own, strict=True)
            medians.append(statistics.median(seconds))
            print(
                f"{race}, {side}: median {medians[-1]:.0f} s, from {min(seconds):.0f} to "
                f"{max(seconds):.0f}; at most {max(stolen):.1%} of the time stolen"
            )
        print(f"{race}: {medians[0] / medians[1]:.2f} times as fast", flush=True)
        module.judge(folders)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="*", default=RACES, help=", ".join(RACES))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.races) - set(RACES):
        parser.error(f"There is no race {unknown.pop()}.")
    print(f"{arguments.rounds} round(s) on {processor()}", flush=True)
    for name in arguments.races:
        run(name, arguments.rounds)
