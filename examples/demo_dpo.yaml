# Goes on from the demo with DPO: the sailor keeps the greeting, and drops the "Fair winds!".
# It runs on a CPU. From the repository's root:
#   easydel-like train examples/demo.yaml
#   easydel-like train examples/demo_dpo.yaml
#   easydel-like report outputs/demo-dpo    # shows the answers before and after
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
adapter: lora
lora_model_dir: outputs/demo  # where training starts, and so the reference too

rl: dpo
rl_beta: 0.1
datasets:
  - path: examples/demo_pairs.jsonl  # 28 pairs, model-written for this project
val_set_size: 4
sequence_len: 80

global_batch_size: 4
learning_rate: 2e-4
lr_scheduler: constant

eval_on_start: true
sample_prompts:  # neither is in the data
  - What is the capital of Italy?
  - How do I learn to swim?
eval_max_new_tokens: 32

output_dir: outputs/demo-dpo
overwrite_output_dir: true
save_strategy: "no"
