"""Peak host memory of loading, exporting and merging a random bfloat16 Llama.

    python benchmarks/host_memory.py --gigabytes 0.5 5

It needs Linux, and twice the checkpoint's size on the disk. On a CPU the device arrays are in the
host's memory too, so their size is subtracted from the peak resident set, as is the resident set
before the work starts.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
from etils import epath

import easydel_like
from easydel_like import load_config
from easydel_like.assembly.assembly import assemble
from easydel_like.hub.shards import Tensors
from easydel_like.hub.weights import stored_shape
from easydel_like.hub.writing import write_folder
from easydel_like.models.config import config_from_dict
from easydel_like.models.parameters import parameters_of
from easydel_like.outputs.exporting import export
from easydel_like.outputs.opening import open_model

WIDTH = 2048
VOCABULARY = 32000
TABLE_BYTES = 2 * VOCABULARY * WIDTH
LAYER_BYTES = 2 * 16 * WIDTH**2


def write_base(folder: Path, gigabytes: float) -> None:
    fields = {
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": 4 * WIDTH,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "tie_word_embeddings": False,
        "num_hidden_layers": max(round((gigabytes * 1e9 - 2 * TABLE_BYTES) / LAYER_BYTES), 1),
    }
    row = jax.random.normal(jax.random.key(0), (4 * WIDTH,), jnp.bfloat16) / 50
    shapes = [
        (parameter.name(layer), jax.ShapeDtypeStruct(stored_shape(parameter), row.dtype))
        for parameter in parameters_of(config_from_dict(fields)).values()
        for layer in parameter.layers
    ]
    values = (jnp.broadcast_to(row[: each.shape[-1]], each.shape) for _, each in shapes)
    files = {"config.json": json.dumps(fields).encode()}
    write_folder(epath.Path(folder / "base"), Tensors(shapes, values), files)


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(name: str, work: Callable[[], object], held: Callable[[], object]) -> None:
    """Prints the work's peak memory and time. `held` gives the device arrays that it leaves."""
    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
    before = resident("VmRSS")
    started = time.monotonic()
    work()
    beyond = resident("VmHWM") - before - sum(array.nbytes for array in jax.tree.leaves(held()))
    print(f"  {name:<34}{beyond / 1e6:6.0f} MB {time.monotonic() - started:6.1f} s", flush=True)


def run_stage(stage: str, folder: Path) -> None:
    out = epath.Path(folder / "out")
    if stage == "load":
        lora = {"adapter": "lora", "lora_r": 8, "lora_alpha": 16, "lora_target_linear": True}
        assembly = assemble(load_config(base_model=str(folder / "base"), bf16=True, **lora))
        loaded = []
        measure("load", lambda: loaded.append(assembly.load()), lambda: loaded[0].params)
        export(assembly, loaded[0], epath.Path(folder / "adapter"))
    elif stage == "export":
        opened = open_model(folder / "base", param_dtype="bfloat16")
        weights = opened.load()
        measure("export a full model", lambda: export(opened.assembly, weights, out), tuple)
    else:
        merge = partial(easydel_like.export, folder / "adapter", out, merge=True)
        measure("merge an adapter and export", merge, tuple)
    shutil.rmtree(out, ignore_errors=True)


def run_stages(gigabytes: float) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        write_base(Path(scratch), gigabytes)
        size = sum(path.stat().st_size for path in Path(scratch, "base").iterdir())
        print(f"{size / 1e9:.2f} GB; largest tensor {TABLE_BYTES / 1e6:.0f} MB", flush=True)
        # Each has a new process, with nothing freed earlier to reuse.
        for stage in ("load", "export", "merge"):
            subprocess.run([sys.executable, __file__, "--stage", stage, scratch], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[0.5, 5])
    parser.add_argument("--stage", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.stage:
        stage, folder = options.stage
        run_stage(stage, Path(folder))
    else:
        for gigabytes in options.gigabytes:
            run_stages(gigabytes)
