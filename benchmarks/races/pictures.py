"""examples/pictures.py against the same job in TRL. Both adapters are tested in transformers."""

import runpy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

EXAMPLE = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples/pictures.py")))


def processor() -> Any:
    import transformers

    return transformers.AutoProcessor.from_pretrained(EXAMPLE.MODEL, **EXAMPLE.ONE_TILE)


def run_trl(output_dir: str) -> None:
    """Trains a row at a time and with no recomputation, so that TRL does no work that we do not."""
    import datasets
    import peft
    import trl

    settings = trl.SFTConfig(
        output_dir,
        learning_rate=1e-3,
        lr_scheduler_type="linear",
        save_strategy="no",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=4,
        num_train_epochs=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
    )
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model.*_proj")
    # With images, TRL can leave a prompt out of the loss, but not each of a user's turns.
    rows = [
        {"images": row["images"], "prompt": row["messages"][:1], "completion": row["messages"][1:]}
        for row in EXAMPLE.TRAINING
    ]
    data = datasets.Dataset.from_list(rows)
    trainer = trl.SFTTrainer(
        EXAMPLE.MODEL, settings, train_dataset=data, processing_class=processor(), peft_config=lora
    )
    trainer.train()
    trainer.save_model()


def answers_in_transformers(adapter: str) -> list[str]:
    import peft
    import transformers

    base = transformers.AutoModelForImageTextToText.from_pretrained(EXAMPLE.MODEL, dtype="float32")
    model = peft.PeftModel.from_pretrained(base, adapter)
    reader = processor()
    answers = []
    for row in EXAMPLE.HELD_OUT:
        text = reader.apply_chat_template(EXAMPLE.first_question(row), add_generation_prompt=True)
        inputs = reader(text=[text], images=[row["images"]], return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=12)[0, inputs["input_ids"].shape[1] :]
        answers.append(reader.decode(ids, skip_special_tokens=True).strip())
    return answers


def judge(folders: dict[str, str]) -> None:
    answers = {side: answers_in_transformers(folder) for side, folder in folders.items()}
    for side, own in answers.items():
        print(f"{side}: {EXAMPLE.accuracy(own):.0%} right")
    here = [answer.strip() for answer in EXAMPLE.answers_of(folders["ours"])]
    same = sum(ours == theirs for ours, theirs in zip(here, answers["ours"], strict=True))
    print(f"{same} of {len(here)} answers are the same here and in transformers")


SIDES = {"trl": run_trl, "ours": EXAMPLE.train}
