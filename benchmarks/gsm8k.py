"""Fine-tunes SmolLM2-135M-Instruct on GSM8K, against TRL on the clock or with a quantised base.

Usage: python benchmarks/gsm8k.py {race,quantised} TRAIN.jsonl TEST.jsonl [BASE ...]

The files are those of openai/grade-school-math (Cobbe et al.). `race` needs the `reference` extra.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAIN_ROWS = 128
TEST_ROWS = 30
RANK = 16
RATE = 5e-4


def rows_of(path: str, count: int) -> list[dict[str, str]]:
    problems = [json.loads(line) for line in Path(path).read_text().splitlines()[:count]]
    return [
        {"prompt": f"Question: {p['question']}\nAnswer:", "completion": f" {p['answer']}"}
        for p in problems
    ]


def job(train: str, output_dir: str) -> dict[str, Any]:
    return {
        "base_model": MODEL,
        "datasets": rows_of(train, TRAIN_ROWS),
        "output_dir": output_dir,
        "bf16": False,
        "adapter": "lora",
        "lora_r": RANK,
        "lora_alpha": 2 * RANK,
        "lora_target_linear": True,
        "learning_rate": RATE,
        "lr_scheduler": "constant",
        "sequence_len": 512,
        "sample_packing": True,
        "global_batch_size": 3,
    }


def run_ours(train: str, output_dir: str) -> None:
    import easydel_like

    easydel_like.train(job(train, output_dir))


def run_trl(train: str, output_dir: str) -> None:
    """Trains with TRL, a row at a time, so that TRL computes no padding either."""
    import datasets
    import peft
    import trl

    settings = trl.SFTConfig(
        output_dir,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        save_strategy="no",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=8,
        num_train_epochs=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
    )
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"
    )
    data = datasets.Dataset.from_list(rows_of(train, TRAIN_ROWS))
    trainer = trl.SFTTrainer(MODEL, settings, train_dataset=data, peft_config=lora)
    trainer.train()
    trainer.save_model()


def adapters_loss(folder: str, test: str) -> float:
    """Returns the test loss of an exported adapter on the unquantised base."""
    import easydel_like

    record = easydel_like.evaluate(
        base_model=MODEL,
        test_datasets=rows_of(test, TEST_ROWS),
        adapter="lora",
        lora_model_dir=folder,
        int8_matmul=False,
    )
    return record["eval_loss"]


def race(train: str, test: str) -> None:
    """Times each library as a whole process, with a cold compilation cache."""
    for runner in ("run_trl", "run_ours"):
        with tempfile.TemporaryDirectory() as folder:
            cold = {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"}
            started = time.perf_counter()
            subprocess.run(
                [sys.executable, __file__, runner, train, f"{folder}/out"],
                env=os.environ | cold,
                check=True,
            )
            seconds = time.perf_counter() - started
            loss = adapters_loss(f"{folder}/out", test)
        print(f"{runner}: {seconds:.0f} s, test loss {loss:.3f}", flush=True)


def with_nf4_base() -> dict[str, Any]:
    """Returns the base with its projections rounded to QLoRA's NormalFloat, in blocks of 64."""
    import jax
    import jax.numpy as jnp

    import easydel_like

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


def quantised(train: str, test: str, *bases: str) -> None:
    import easydel_like

    for name in bases or ("unquantised", "load_in_8bit", "int8_matmul", "load_in_4bit", "NF4"):
        with tempfile.TemporaryDirectory() as folder:
            keys = job(train, folder) | {
                "test_datasets": rows_of(test, TEST_ROWS),
                "save_strategy": "no",
            }
            if name not in ("unquantised", "NF4"):
                keys[name] = True
            base = with_nf4_base() if name == "NF4" else {}
            result = easydel_like.Trainer(keys, **base).train()
            print(f"{name}: test loss {result.metrics['eval_loss']:.3f}", flush=True)
            if name == "int8_matmul":  # its adapter is meant for the original weights
                print(f"on the unquantised base: {adapters_loss(folder, test):.3f}", flush=True)


if __name__ == "__main__":
    commands = {"race": race, "quantised": quantised, "run_ours": run_ours, "run_trl": run_trl}
    _, command, *arguments = sys.argv
    commands[command](*arguments)
