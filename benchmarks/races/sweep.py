"""examples/demo_sweep.yaml against its eight runs in turn, from the repository's root.

The eight runs share a compilation cache, which starts cold as the sweep's does.
"""

import subprocess
import sys

import numpy as np
from safetensors.numpy import load_file

from easydel_like.config.yaml_file import read_yaml
from easydel_like.sweeps.grid import combinations

GRID = "examples/demo_sweep.yaml"
TRAIN = [sys.executable, "-m", "easydel_like", "train", "examples/demo.yaml", "--sample-prompts=[]"]
TRIALS = combinations(read_yaml(GRID))


def run_sweep(folder: str) -> None:
    subprocess.run([*TRAIN, "--sweep", GRID, "--output-dir", folder], check=True)


def run_each(folder: str) -> None:
    for number, settings in enumerate(TRIALS, start=1):
        flags = [f"--{key}={value}" for key, value in settings.items()]
        subprocess.run([*TRAIN, *flags, "--output-dir", f"{folder}/trial-{number}"], check=True)


def judge(folders: dict[str, str]) -> None:
    for number, settings in enumerate(TRIALS, start=1):
        alone, swept = (
            load_file(f"{folder}/trial-{number}/adapter_model.safetensors")
            for folder in folders.values()
        )
        largest = max(np.abs(swept[name] - alone[name]).max() for name in alone)
        print(f"{settings}: the adapters differ by at most {largest:.1e}")


SIDES = {"runs": run_each, "sweep": run_sweep}
