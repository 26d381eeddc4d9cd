"""One epoch of 128 problems. TRL takes a row at a time, so it computes no padding either."""

import os
from typing import Any

from races.gsm8k import MODEL, RANK, problems, run_script

TRAIN_ROWS = 128
TEST_ROWS = 30
RATE = 5e-4


def job(output_dir: str) -> dict[str, Any]:
    """Three rows of 512 tokens hold about as many problems as TRL's update."""
    return {
        "base_model": MODEL,
        "datasets": problems("train", TRAIN_ROWS),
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
        "gradient_checkpointing": False,
    }


def run_ours(output_dir: str) -> None:
    os.environ["USE_TORCH"] = "0"  # as the command does; torch is here only for TRL
    import easydel_like

    easydel_like.train(job(output_dir))


def run_trl(output_dir: str) -> None:
    settings = {
        "output_dir": output_dir,
        "learning_rate": RATE,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 8,
        "num_train_epochs": 1,
    }
    run_script("trl", "SFT", problems("train", TRAIN_ROWS), settings)


def test_loss(folder: str) -> float:
    """Returns the test loss of an exported adapter on the unquantised base."""
    import easydel_like

    record = easydel_like.evaluate(
        base_model=MODEL,
        test_datasets=problems("test", TEST_ROWS),
        adapter="lora",
        lora_model_dir=folder,
        int8_matmul=False,
    )
    return record["eval_loss"]


def judge(folders: dict[str, str]) -> None:
    for side, folder in folders.items():
        print(f"{side}: test loss {test_loss(folder):.3f}", flush=True)


SIDES = {"trl": run_trl, "ours": run_ours}
