"""The TPU compiler's figures for full-size jobs. It needs no TPU, weights or data, and times nothing.

Usage: JAX_PLATFORMS=cpu python benchmarks/compile_workloads.py [--auto] [NAME ...]
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import easydel_like

SIZES = ("model_type", "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
LLAMA_8B = dict(zip(SIZES, ("llama", 32, 4096, 14336, 32, 128256), strict=True), num_key_value_heads=8)
LLAMA_70B = dict(zip(SIZES, ("llama", 80, 8192, 28672, 64, 128256), strict=True), num_key_value_heads=8)
QWEN_32B = dict(zip(SIZES, ("qwen2", 64, 5120, 27392, 40, 152064), strict=True), num_key_value_heads=8)
QWEN_MOE = dict(zip(SIZES, ("qwen3_moe", 48, 2048, 6144, 32, 151936), strict=True), head_dim=128, norm_topk_prob=True)

ADAPTER = {"adapter": "lora", "lora_r": 16, "lora_alpha": 32}
ALL_LINEAR = ADAPTER | {"lora_target_linear": True}
Q_AND_O = ADAPTER | {"lora_target_modules": ["q_proj", "o_proj"]}
ATTENTION = ADAPTER | {"lora_target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
# The slice, the model, rows in an update, tokens in a row, and further keys.
WORKLOADS: dict[str, tuple[str, dict[str, Any], int, int, dict[str, Any]]] = {
    "qwen32b-lora": ("v4-32", QWEN_32B, 16, 1024, Q_AND_O),
    "llama8b-full": ("v4-32", LLAMA_8B, 32, 4096, {}),
    "llama8b-lora": ("v5e-8", LLAMA_8B, 8, 4096, ALL_LINEAR),
    "qwen32b-ring": ("v4-32", QWEN_32B, 1, 1024, Q_AND_O | {"sharding_array": [1, 1, 4, 4]}),
    "llama8b-128k": ("v4-32", LLAMA_8B, 1, 131072, ALL_LINEAR | {"sharding_array": [1, 1, 1, 16]}),
    "llama70b-qlora": ("v5e-8", LLAMA_70B, 8, 2048, ALL_LINEAR | {"load_in_4bit": True}),
    "qwen3-moe-lora": ("v5e-8", QWEN_MOE, 8, 2048, ATTENTION),
}


def main(names: list[str], auto: bool) -> None:
    for name in names or WORKLOADS:
        tpu, model, rows, length, keys = WORKLOADS[name]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(model))
            job = {"base_model": folder, "global_batch_size": rows, "sequence_len": length, "sample_packing": True}
            plan = easydel_like.plan(job | keys, gradient_checkpointing=True, tpu=tpu, auto=auto)
        cycles, traffic = (plan.estimates.get(figure, 0) for figure in ("megacycles", "collective_bytes"))
        figures = f"{plan.peak_hbm_bytes / 2**30:.2f} GiB, {cycles:.0f} megacycles, {traffic / 2**30:.0f} GiB moved"
        print(f"{name} on {tpu}: {figures}", plan.settings if auto else "", flush=True)


if __name__ == "__main__":
    main([name for name in sys.argv[1:] if name != "--auto"], "--auto" in sys.argv)
