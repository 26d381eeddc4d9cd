"""Fine-tunes SmolLM2-135M-Instruct on GSM8K with each quantised base, and gives the test loss.

Usage: GSM8K=FOLDER python benchmarks/quantisation.py [BASE ...]

The job and the folder are those of race.py's `sft`.
"""

import sys
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
from races.gsm8k import MODEL, problems
from races.sft import TEST_ROWS, job, test_loss

import easydel_like


def with_nf4_base() -> dict[str, Any]:
    """Returns the base with its projections rounded to QLoRA's NormalFloat, in blocks of 64."""
    outermost = 1 - (1 / 30 + 1 / 32) / 2
    above, below = (
        jax.scipy.stats.norm.ppf(jnp.linspace(outermost, 0.5, count)[:-1]) for count in (9, 8)
    )
    code = jnp.sort(jnp.concatenate([above, -below, jnp.zeros(1)]) / above[0])

    def rounded(path: tuple[Any, ...], weight: jax.Array) -> jax.Array:
        if not path[-2].key.endswith("_proj"):
            return weight
        blocks = weight.reshape(len(weight), -1, 64, weight.shape[-1])
        scales = jnp.abs(blocks).max(2, keepdims=True)
        return (
            code[jnp.searchsorted((code[1:] + code[:-1]) / 2, blocks / scales)] * scales
        ).reshape(weight.shape)

    model, params = easydel_like.AutoEasyDelModelForCausalLM.from_pretrained(MODEL)
    return {"model": model, "params": jax.tree.map_with_path(rounded, params)}


def main(bases: list[str]) -> None:
    for name in bases or ("unquantised", "load_in_8bit", "int8_matmul", "load_in_4bit", "NF4"):
        with tempfile.TemporaryDirectory() as folder:
            keys = job(folder) | {
                "test_datasets": problems("test", TEST_ROWS),
                "save_strategy": "no",
            }
            if name not in ("unquantised", "NF4"):
                keys[name] = True
            base = with_nf4_base() if name == "NF4" else {}
            result = easydel_like.Trainer(keys, **base).train()
            print(f"{name}: test loss {result.metrics['eval_loss']:.3f}", flush=True)
            if name == "int8_matmul":  # its adapter is meant for the original weights
                print(f"on the unquantised base: {test_loss(folder):.3f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
