"""SmolLM2-135M learns by GRPO to say which of two numbers is larger. It runs on a CPU."""

import json
import random
import re
from pathlib import Path

import easydel_like

FOLDER = Path("outputs/grpo")
FIRST_NUMBER = r"^\D*(\d+)"


def question(first, second):
    content = f"Which is larger, {first} or {second}? Reply with the number only."
    return {"prompt": [{"role": "user", "content": content}], "answer": str(max(first, second))}


def right_number(completions, answer, **kwargs):
    """1 if the first number in the reply is the larger one."""
    found = [re.search(FIRST_NUMBER, reply[0]["content"]) for reply in completions]
    return [bool(match) and match[1] == right for match, right in zip(found, answer, strict=True)]


def number_only(completions, **kwargs):
    """1 if the reply is a number and nothing else."""
    return [reply[0]["content"].strip().isdecimal() for reply in completions]


pairs = [(small, large) for small in range(10, 100) for large in range(small + 1, 100)]
rng = random.Random(0)
rows = [question(*rng.sample(pair, 2)) for pair in rng.sample(pairs, 500)]
FOLDER.mkdir(parents=True, exist_ok=True)
held_out = FOLDER / "held_out.jsonl"
if not held_out.exists():
    held_out.write_text("".join(json.dumps(row) + "\n" for row in rows[:100]))

result = easydel_like.train(
    base_model="HuggingFaceTB/SmolLM2-135M-Instruct",
    output_dir=FOLDER / "run",
    datasets=[{"data": rows[100:]}],
    adapter="lora",
    lora_r=16,
    lora_alpha=32,
    lora_target_linear=True,
    rl="grpo",
    reward_funcs=[right_number, number_only],
    reward_weights=[1, 0.3],
    num_generations=8,
    max_completion_length=8,
    global_batch_size=64,
    max_steps=36,
    learning_rate=5e-4,
    lr_scheduler="linear",
    eval_on_start=True,
    eval_strategy="end",
    eval_tasks=[
        {"path": str(held_out), "label": "exact", "metric": "exact_match", "max_new_tokens": 24},
        {"path": str(held_out), "label": "first", "pattern": FIRST_NUMBER, "max_new_tokens": 24},
    ],
)
easydel_like.report(result.output_dir)
