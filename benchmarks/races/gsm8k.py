"""What the races on GSM8K share: the model, the problems, and one script for either library."""

import importlib
import json
import os
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK = 16


def problems(split: str, count: int) -> list[dict[str, str]]:
    if "GSM8K" not in os.environ:
        raise SystemExit("Set GSM8K to a folder with grade-school-math's train and test JSONL.")
    lines = Path(os.environ["GSM8K"], f"{split}.jsonl").read_text().splitlines()[:count]
    return [
        {"prompt": f"Question: {row['question']}\nAnswer:", "completion": f" {row['answer']}"}
        for row in map(json.loads, lines)
    ]


def run_script(
    library: str, method: str, rows: list[Any], settings: dict[str, Any], **options: Any
) -> None:
    """Trains LoRA in float32 with no recomputation, through `trl` or `easydel_like.trl`."""
    import datasets

    trl = importlib.import_module(library)
    lora = importlib.import_module("peft" if library == "trl" else library).LoraConfig(
        task_type="CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"
    )
    arguments = getattr(trl, f"{method}Config")(
        lr_scheduler_type="constant",
        save_strategy="no",
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        **settings,
    )
    data = datasets.Dataset.from_list(rows)
    trainer = getattr(trl, f"{method}Trainer")(
        model=MODEL, args=arguments, train_dataset=data, peft_config=lora, **options
    )
    trainer.train()
    trainer.save_model()
    Path(settings["output_dir"], "log.json").write_text(json.dumps(trainer.state.log_history))
