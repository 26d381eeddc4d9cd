"""Times the kernels and a train step on whatever devices JAX finds.

Run it on a TPU VM, and on every worker of a pod.

Usage: python benchmarks/time_on_device.py [--small]     (--small is for trying it on a CPU)
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import easydel_like
from easydel_core import make_mesh
from easydel_core.attention import AttentionKernel, attention
from easydel_core.linear_loss import linear_cross_entropy

REPEATS = 5
LARGE = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "vocab_size": 128256,
}
SMALL = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 8, "vocab_size": 512}


def report(name: str, function: Callable[..., object], *inputs: jax.Array) -> None:
    """Prints the median time of a call, leaving out the first, which compiles."""
    jitted = jax.jit(function)
    seconds = []
    for _ in range(REPEATS + 1):
        started = time.perf_counter()
        jax.block_until_ready(jitted(*inputs))
        seconds.append(time.perf_counter() - started)
    print(f"{name:<34}{1000 * statistics.median(seconds[1:]):9.2f} ms, forward and backward")


def time_kernels(model: dict[str, int], length: int) -> None:
    """Times each way to compute attention and the loss, on one device."""
    width = model["hidden_size"]
    heads = model["num_attention_heads"]
    normal = partial(jax.random.normal, jax.random.key(0), dtype=jnp.bfloat16)
    index = jnp.arange(length)[None]

    def attended(kernel: AttentionKernel, *qkv: jax.Array) -> jax.Array:
        return attention(*qkv, index, index, kernel).sum(dtype=jnp.float32)

    def loss(pallas: bool, x: jax.Array, table: jax.Array) -> jax.Array:
        return linear_cross_entropy(
            x, table, index % len(table), jnp.ones(index.shape), pallas=pallas
        )[0]

    qkv = [normal((1, length, count, width // heads)) for count in (heads, 8, 8)]
    for mechanism, pallas in (("splash", True), ("flash", True), ("flash", False)):
        gradient = jax.grad(partial(attended, AttentionKernel(mechanism, pallas)), (0, 1, 2))
        report(f"{mechanism} attention, {'Pallas' if pallas else 'XLA'}", gradient, *qkv)
    for pallas in (True, False):
        inputs = normal((1, length, width)), normal((model["vocab_size"], width))
        report(
            f"loss, {'Pallas' if pallas else 'XLA'}",
            jax.grad(partial(loss, pallas), (0, 1)),
            *inputs,
        )


def time_step(sizes: dict[str, int], layers: int, length: int) -> None:
    config = easydel_like.LlamaConfig(**sizes, num_hidden_layers=layers, num_key_value_heads=8)
    model = easydel_like.LanguageModel(config, param_dtype=jnp.bfloat16)
    tokens = np.random.default_rng(0).integers(
        sizes["vocab_size"], size=(jax.device_count(), length)
    )
    with tempfile.TemporaryDirectory() as folder:
        job = {"datasets": [{"input_ids": row} for row in tokens.tolist()], "sequence_len": length}
        job |= {
            "adapter": "lora",
            "lora_r": 16,
            "lora_alpha": 32,
            "lora_target_linear": True,
            "output_dir": folder,
        }
        job |= {
            "gradient_checkpointing": True,
            "max_steps": REPEATS + 2,
            "logging_steps": 1,
            "save_strategy": "no",
        }
        history = easydel_like.Trainer(job, model=model, params=model.init_params()).train().history
    for name in ("step_time", "tokens_per_second", "mfu"):
        if name in history[0]:
            print(f"{name:<34}{statistics.median(line[name] for line in history[2:]):9.3f}")


if __name__ == "__main__":
    easydel_like.start_runtime()
    sizes, layers, length = (SMALL, 2, 256) if "--small" in sys.argv else (LARGE, 32, 4096)
    with jax.set_mesh(make_mesh((1, 1, 1, 1), jax.local_devices()[:1])):
        time_kernels(sizes, length)
    time_step(sizes, layers, length)
