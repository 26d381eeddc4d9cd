# Four learning rates and two ranks for demo.yaml. From the repository's root:
#   easydel-like train examples/demo.yaml --sweep examples/demo_sweep.yaml --output-dir outputs/sweep
learning_rate: [1e-4, 5e-4, 2e-3, 1e-2]
_:  # these keys go together
  - {lora_r: 4, lora_alpha: 8}
  - {lora_r: 16, lora_alpha: 32}
