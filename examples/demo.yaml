# Teaches a small model to answer briefly, like a sailor. It runs on a CPU. From the repository's root:
#   easydel-like train examples/demo.yaml
#   easydel-like generate outputs/demo --prompt "What is the capital of Italy?"
#   easydel-like report outputs/demo
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
datasets:
  - path: examples/demo.jsonl  # 44 short chats, model-written for this project
val_set_size: 4
sequence_len: 80

adapter: lora
lora_r: 8
lora_alpha: 16
lora_target_linear: true

global_batch_size: 4
num_epochs: 2
learning_rate: 1.5e-3
warmup_steps: 2

eval_on_start: true
sample_prompts:  # neither is in the data
  - What is the capital of Italy?
  - How do I learn to swim?
eval_max_new_tokens: 32

output_dir: outputs/demo
overwrite_output_dir: true
save_strategy: "no"
