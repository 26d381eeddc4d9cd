"""LoRA on Qwen2.5-32B for a TPU v4-32, in EasyDeL's vocabulary.

Run the same command on every worker:

    gcloud compute tpus tpu-vm ssh NAME --worker=all --command "python train.py --data chats.jsonl"

Each line of the data has a `messages` list. With a gs:// folder as --save-dir, the run also writes
checkpoints, and the same command goes on from the newest.
"""

import argparse

import jax.numpy as jnp
from transformers import AutoTokenizer

from easydel_like import (
    AutoEasyDelModelForCausalLM,
    EasyDelSchedulers,
    EasyDeLXRapTureConfig,
    SFTTrainer,
    TrainArguments,
)

parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
)
parser.add_argument("--model", default="Qwen/Qwen2.5-32B-Instruct")
parser.add_argument("--data", required=True)
parser.add_argument("--save-dir", default="runs")
parser.add_argument("--length", type=int, default=4096)
options = parser.parse_args()

# In bfloat16, the trainer uses these arrays as its frozen base and makes no copy.
model, params = AutoEasyDelModelForCausalLM.from_pretrained(
    options.model, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16
)

arguments = TrainArguments(
    model_name="chat-lora",
    save_dir=options.save_dir,
    auto_resume_from_checkpoints=options.save_dir.startswith("gs://"),
    configs_to_initialize_model_class={"config": model.config, "dtype": jnp.bfloat16},
    rapture_config=EasyDeLXRapTureConfig(
        params, lora_dim=16, lora_fine_tune_parameters=["self_attn", "mlp"]
    ),
    merge_lora_rapture_parameters=False,
    num_train_epochs=2,
    total_batch_size=16,  # a row for each chip
    max_sequence_length=options.length,
    train_on_inputs=False,  # only the assistant's turns
    learning_rate=5e-4,  # the adapter's scale is 1 / lora_dim
    learning_rate_end=5e-5,
    scheduler=EasyDelSchedulers.LINEAR,
    max_grad_norm=1.0,
    use_wandb=False,
)
tokenizer = AutoTokenizer.from_pretrained(options.model)
output = SFTTrainer(arguments, tokenizer, train_dataset=options.data, packing=True).train()
print("The adapter is in", output.checkpoint_path)
