"""LoRA on a small chat model, in TRL's vocabulary: python trl_sft.py --data chats.jsonl"""

import argparse

from datasets import load_dataset

from easydel_like.trl import LoraConfig, SFTConfig, SFTTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--data", required=True, help="JSON lines, each with a `messages` list")
parser.add_argument("--output-dir", default="chat-lora")
options = parser.parse_args()

data = load_dataset("json", data_files=options.data, split="train").train_test_split(0.1, seed=0)
trainer = SFTTrainer(
    options.model,
    args=SFTConfig(
        options.output_dir,
        num_train_epochs=2,
        per_device_train_batch_size=2,
        learning_rate=2e-4,
        assistant_only_loss=True,
        eval_strategy="epoch",
    ),
    train_dataset=data["train"],
    eval_dataset=data["test"],
    peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
)
trainer.train()
trainer.save_model()
print(trainer.evaluate())
