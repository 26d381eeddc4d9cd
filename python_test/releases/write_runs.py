"""Writes the stored runs of a release. Run it with that release, in an empty `/srv/example`.

The rows are of the kinds that releases have read differently: copies, a prompt in `question`, a
user's turn inside an answer, and a template that writes the date.
"""

import json
import shutil
from pathlib import Path

import easydel_like
from support import LORA, TEMPLATE, write_model, write_rows, write_tokenizer

COMMON = LORA | {
    "base_model": "base",
    "sequence_len": 64,
    "global_batch_size": 8,
    "max_steps": 4,
    "learning_rate": 1e-2,
    "warmup_steps": 1,
    "logging_steps": 1,
    "save_steps": 2,
    "val_set_size": 4,
    "eval_steps": 2,
}
JOBS = {
    "sft": {key: value for key, value in COMMON.items() if key != "learning_rate"}
    | {"datasets": [{"path": "chats.jsonl"}]},
    "dpo": COMMON
    | {
        "rl": "dpo",
        "datasets": [{"path": "pairs.jsonl"}, {"path": "turns.jsonl"}],
        "excess_length_strategy": "truncate",
    },
    "grpo": COMMON
    | {
        "rl": "grpo",
        "datasets": [{"path": "prompts.jsonl"}],
        "reward_funcs": ["online.judges.low_ids"],
        "num_generations": 4,
        "max_completion_length": 6,
        "updates_per_generation": 3,  # so step 2 is amid a round
    },
}


def turn(role, content):
    return {"role": role, "content": content}


def chat(number):
    return {"messages": [turn("user", f"Twice {number}?"), turn("assistant", str(2 * number))]}


def pair(number):
    return {
        "question": f"Twice {number}?",
        "chosen": f"It is {2 * number}",
        "rejected": "Who knows",
    }


def pair_of_turns(number):
    chosen = [turn("assistant", "Eh?"), turn("user", "Twice"), turn("assistant", str(2 * number))]
    rejected = [turn("assistant", "No")]
    if number == 5:  # they differ only beyond sequence_len
        chosen, rejected = ([turn("assistant", "so " * 30 + word)] for word in ("yes", "no"))
    return {"prompt": [turn("user", str(number))], "chosen": chosen, "rejected": rejected}


if __name__ == "__main__":
    base = write_model(
        "base", hidden_size=16, intermediate_size=24, num_attention_heads=2, num_key_value_heads=1
    )
    write_tokenizer(base, "{{ strftime_now('%d%m') }}" + TEMPLATE)
    write_rows("chats.jsonl", [chat(number % 16) for number in range(24)])
    write_rows("pairs.jsonl", map(pair, range(12)))
    write_rows("turns.jsonl", map(pair_of_turns, range(12)))
    write_rows("prompts.jsonl", [{"prompt": chat(n % 12)["messages"][:1]} for n in range(18)])
    Path("jobs.json").write_text(json.dumps(JOBS, indent=2) + "\n")
    for name, keys in JOBS.items():
        easydel_like.train(keys, output_dir=name)
        shutil.rmtree(Path(name, "checkpoint-4"))  # the export holds the same weights
