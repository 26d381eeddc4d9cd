# Every weight of an 8B model. Check that it fits first: easydel-like plan examples/axolotl_full.yaml --tpu v4-32
base_model: Qwen/Qwen3-8B-Base
output_dir: outputs/full

datasets:
  - path: tatsu-lab/alpaca
    type: alpaca
dataset_prepared_path: prepared
val_set_size: 500
sequence_len: 4096
sample_packing: true

global_batch_size: 32
gradient_accumulation_steps: 2
gradient_checkpointing: true
learning_rate: 1e-5
cosine_min_lr_ratio: 0.1
warmup_ratio: 0.03
weight_decay: 0.1
evals_per_epoch: 4
