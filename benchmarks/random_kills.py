"""Kills `easydel-like train` at random moments, runs it again, and compares with an unbroken run.

    python benchmarks/random_kills.py --kills 20

The signal is SIGKILL, and the moments lie between the first write to the output folder and the
last. Most of that time goes to checkpoints and exports, since the model is tiny and every second
step is saved, with one checkpoint kept.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "python_test"))

import jax

from easydel_like import cli, load_config
from easydel_like.data import load_tokenizer
from easydel_like.reporting.metrics_file import read_metrics
from support import LORA, environment, job_keys, tensors_in

FORK = multiprocessing.get_context("fork")


class Trial(NamedTuple):
    seconds: float
    left: list[str]  # by the kill, in the output folder
    is_identical: bool


class Outcome(NamedTuple):
    weights: dict[str, dict[str, bytes]]  # the tensors of each export that looks whole
    losses: list[tuple[int, float]]


def outcome(out: Path) -> Outcome:
    return Outcome(whole_exports(out), [(line["step"], line["loss"]) for line in read_metrics(out)])


def whole_exports(out: Path) -> dict[str, dict[str, bytes]]:
    exports = {}
    for config in ("adapter_config.json", "merged/config.json"):
        if (out / config).exists():
            tensors = tensors_in((out / config).parent)
            exports[config] = {name: tensor.tobytes() for name, tensor in tensors.items()}
    return exports


def train(folder: Path, out: Path) -> None:
    os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    os.environ.update(environment(2, XDG_CACHE_HOME=str(folder)))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    sys.argv[1:] = ["train", str(folder / "job.yaml"), "--output-dir", str(out)]
    cli.main()


def start(folder: Path, out: Path) -> BaseProcess:
    """Starts a run, and returns when it has begun to write."""
    # Forking saves the imports. It is safe because this process never starts JAX.
    process = FORK.Process(target=train, args=(folder, out))
    process.start()
    while not (out / "run.json").exists() and process.is_alive():
        time.sleep(0.002)
    return process


def finish(folder: Path, out: Path) -> float:
    """Runs to the end, and returns the seconds from the first write to the last."""
    process = start(folder, out)
    process.join()
    if process.exitcode:
        raise RuntimeError((folder / "log").read_text())
    return (out / "merged").stat().st_mtime - (out / "run.json").stat().st_mtime


def write_job(folder: Path) -> None:
    keys = job_keys(
        folder,
        **LORA,
        lora_dropout=0.1,
        shuffle=True,
        sample_packing=True,
        global_batch_size=2,
        max_steps=12,
        lr_scheduler="cosine",
        save_strategy="steps",
        save_steps=2,
        save_total_limit=1,
        merge_lora=True,
        auto_resume_from_checkpoints=True,
    )
    (folder / "job.yaml").write_text(json.dumps(keys))


def trials(folder: Path, count: int, seed: int) -> Iterator[Trial]:
    writer = FORK.Process(target=write_job, args=(folder,))  # it starts JAX
    writer.start()
    writer.join()
    os.environ["USE_TORCH"] = "0"
    load_tokenizer(load_config(folder / "job.yaml"))
    for module in ("easydel_like.training.verbs", "easydel_like.outputs.array_store"):
        importlib.import_module(module)
    finish(folder, folder / "cold")  # fills the compilation cache
    duration = finish(folder, folder / "unbroken")
    rng = random.Random(seed)
    expected = outcome(folder / "unbroken")
    for number in range(count):
        out = folder / f"killed-{number}"
        seconds = duration * (number + rng.random()) / count
        process = start(folder, out)
        time.sleep(seconds)
        process.kill()
        process.join()
        left = sorted(
            path.name for pattern in ("checkpoint-*", ".*", "merged") for path in out.glob(pattern)
        )
        looked_whole = whole_exports(out)
        finish(folder, out)
        was_whole = all(weights == expected.weights[name] for name, weights in looked_whole.items())
        yield Trial(seconds, left, was_whole and outcome(out) == expected)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    identical = 0
    with tempfile.TemporaryDirectory() as scratch:
        for trial in trials(Path(scratch), options.kills, options.seed):
            identical += trial.is_identical
            verdict = "identical" if trial.is_identical else "DIFFERENT"
            print(f"{trial.seconds:5.2f} s  {verdict}  {trial.left}", flush=True)
    print(f"{identical} of {options.kills} ended in the unbroken run's weights and losses.")
    sys.exit(identical != options.kills)
