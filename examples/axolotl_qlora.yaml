# An adapter on a base held in 4 bits: easydel-like train examples/axolotl_qlora.yaml
base_model: Qwen/Qwen2.5-7B
output_dir: outputs/qlora

datasets:
  - path: tatsu-lab/alpaca
    type: alpaca
sequence_len: 2048
sample_packing: true

adapter: qlora
load_in_4bit: true
lora_r: 32
lora_alpha: 32
lora_target_linear: true

micro_batch_size: 1
gradient_accumulation_steps: 2
gradient_checkpointing: true
learning_rate: 1e-4
warmup_steps: 20
