# LoRA on chats: easydel-like train examples/axolotl_lora.yaml
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: outputs/lora

datasets:
  - path: chats.jsonl
    type: chat_template
val_set_size: 0.05
sequence_len: 2048
sample_packing: true

adapter: lora
lora_r: 16
lora_alpha: 32
lora_dropout: 0.05
lora_target_linear: true
merge_lora: true

micro_batch_size: 1
num_epochs: 2
learning_rate: 2e-4
warmup_ratio: 0.05
evals_per_epoch: 2
