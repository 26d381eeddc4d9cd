"""Eight updates, each on 8 completions of up to 64 tokens for each of 2 prompts."""

import json
from functools import partial
from pathlib import Path
from statistics import fmean

from races.gsm8k import problems, run_script


def share_of_digits(completions: list[str], **_: object) -> list[float]:
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


def train(library: str, output_dir: str) -> None:
    settings = {
        "output_dir": output_dir,
        "learning_rate": 1e-3,
        "per_device_train_batch_size": 8,
        "gradient_accumulation_steps": 2,
        "num_generations": 8,
        "max_completion_length": 64,
        "max_steps": 8,
    }
    prompts = [{"prompt": row["prompt"]} for row in problems("train", 16)]
    run_script(library, "GRPO", prompts, settings, reward_funcs=[share_of_digits])


def judge(folders: dict[str, str]) -> None:
    for side, folder in folders.items():
        lines = json.loads(Path(folder, "log.json").read_text())
        rewards = [line["reward"] for line in lines if "reward" in line]
        print(f"{side}: the reward rose by {fmean(rewards[-2:]) - fmean(rewards[:2]):.2f}")


SIDES = {"trl": partial(train, "trl"), "ours": partial(train, "easydel_like.trl")}
