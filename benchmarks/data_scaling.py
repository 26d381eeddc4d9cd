"""Time and peak memory of preparing and packing chats, at several sizes, each in a fresh process.

Usage: python benchmarks/data_scaling.py [ROWS ...] [--tokenizer NAME]
"""

import argparse
import json
import logging
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from easydel_like.batching.batches import Batches
from easydel_like.config import load_config
from easydel_like.data import load_tokenizer, prepare

TEXT = (
    "the a river stone carries under seven small boats "
    "why does light bend when water cools before morning"
)
WORDS = TEXT.split()
SEQUENCE_LEN = 2048
ROWS_PER_UPDATE = 32
COLUMNS = (
    "Rows",
    "Tokens",
    "Prepare",
    "CPU time",
    "Peak memory",
    "Pack",
    "Lay out unpacked",
    "Peak with both",
)


def write_chats(path: Path, rows: int) -> None:
    """Writes chats of one or two exchanges, of random words."""
    chance = random.Random(0)
    with path.open("w") as file:
        for _ in range(rows):
            turns = [("user", 12), ("assistant", 40)] * chance.randint(1, 2)
            messages = [
                {
                    "role": role,
                    "content": " ".join(chance.choices(WORDS, k=chance.randint(1, most))),
                }
                for role, most in turns
            ]
            file.write(json.dumps({"messages": messages}) + "\n")


def peak_mib() -> float:
    units_per_mib = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / units_per_mib


def measure(path: Path, tokenizer_name: str) -> str:
    """Prepares and packs a file of chats, and returns the figures as a row of the table."""
    logging.getLogger("easydel_like").setLevel(logging.WARNING)
    config = load_config(base_model=tokenizer_name, datasets=[path], sequence_len=SEQUENCE_LEN)
    tokenizer = load_tokenizer(config)
    started = time.perf_counter()
    cpu_started = time.process_time()
    data = prepare(config, tokenizer, len(tokenizer))
    figures = [
        f"{len(data.train):,}",
        f"{data.counts.tokens:,}",
        f"{time.perf_counter() - started:.0f} s",
        f"{time.process_time() - cpu_started:.0f} s",
        f"{peak_mib():.0f} MiB",
    ]
    for packing in (True, False):
        started = time.perf_counter()
        batches = Batches(
            data.train,
            sequence_len=SEQUENCE_LEN,
            rows_per_update=ROWS_PER_UPDATE,
            packing=packing,
            pad_to_sequence_len=False,
            shuffle=True,
            seed=0,
        )
        batches.shape(batches.steps_per_epoch)
        figures.append(f"{time.perf_counter() - started:.1f} s")
    return f"| {' | '.join(figures)} | {peak_mib():.0f} MiB |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[100_000, 300_000, 1_000_000])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    print(f"| {' | '.join(COLUMNS)} |")
    print("|---" * len(COLUMNS) + "|", flush=True)
    for rows in arguments.rows:
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, get_context("spawn")) as pool,
        ):
            path = Path(folder, "chats.jsonl")
            write_chats(path, rows)
            print(pool.submit(measure, path, arguments.tokenizer).result(), flush=True)


if __name__ == "__main__":
    main()
