"""Writes the stored runs of a release. Run it with that release, in an empty folder."""

import shutil
from pathlib import Path

import easydel_like
from support import LORA, write_model, write_rows

COMMON = {
    "base_model": "base",
    "datasets": [{"path": "chats.jsonl"}],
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
RUNS = {
    "lora": COMMON | LORA | {"lora_dropout": 0.1, "sample_packing": True},
    "full": COMMON | {"optimizer": "adafactor"},
}


def chat(number):
    question = {"role": "user", "content": f"Twice {number}?"}
    return {"messages": [question, {"role": "assistant", "content": f"It is {2 * number}."}]}


if __name__ == "__main__":
    write_model(
        "base", hidden_size=16, intermediate_size=24, num_attention_heads=2, num_key_value_heads=1
    )
    write_rows("chats.jsonl", map(chat, range(24)))
    for name, keys in RUNS.items():
        easydel_like.train(keys, output_dir=name)
        shutil.rmtree(Path(name, "checkpoint-4"))  # the export holds the same weights
