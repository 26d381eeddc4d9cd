"""The TPU compiler's figures for full-size jobs. It needs no TPU or weights, and times nothing.

Usage: JAX_PLATFORMS=cpu python benchmarks/compile_workloads.py [--auto] [NAME ...]
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import easydel_like

GIB = 2**30


def model_config(
    family: str, *, layers: int, width: int, mlp: int, heads: int, vocabulary: int, **more: object
) -> dict[str, object]:
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "vocab_size": vocabulary,
        **more,
    }


LLAMA_8B = model_config(
    "llama", layers=32, width=4096, mlp=14336, heads=32, vocabulary=128256, num_key_value_heads=8
)
LLAMA_70B = model_config(
    "llama", layers=80, width=8192, mlp=28672, heads=64, vocabulary=128256, num_key_value_heads=8
)
QWEN_32B = model_config(
    "qwen2", layers=64, width=5120, mlp=27392, heads=40, vocabulary=152064, num_key_value_heads=8
)
QWEN_MOE = model_config(
    "qwen3_moe",
    layers=48,
    width=2048,
    mlp=6144,
    heads=32,
    vocabulary=151936,
    head_dim=128,
    norm_topk_prob=True,
)
QWEN_35 = model_config(
    "qwen3_5_text",
    layers=64,
    width=5120,
    mlp=17408,
    heads=24,
    vocabulary=248320,
    linear_num_value_heads=48,
)
GEMMA_4 = model_config(
    "gemma4_text",
    layers=60,
    width=5376,
    mlp=21504,
    heads=32,
    vocabulary=262144,
    num_key_value_heads=16,
    num_global_key_value_heads=4,
    attention_k_eq_v=True,
    hidden_size_per_layer_input=0,
    sliding_window=1024,
    final_logit_softcapping=30.0,
)
# The defaults of these two families are gpt-oss-120b and DeepSeek-V3.
GPT_OSS: dict[str, object] = {"model_type": "gpt_oss"}
DEEPSEEK: dict[str, object] = {"model_type": "deepseek_v3"}

Keys = dict[str, object]
ADAPTER: Keys = {"adapter": "lora", "lora_r": 16, "lora_alpha": 32}
ALL_LINEAR = ADAPTER | {"lora_target_linear": True}
Q_AND_O = ADAPTER | {"lora_target_modules": ["q_proj", "o_proj"]}
ATTENTION = ADAPTER | {"lora_target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
EXPERTS: Keys = {"lora_target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
LATENT = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
GRPO: Keys = {"rl": "grpo", "reward_funcs": ["never.imported"], "max_completion_length": 768}


class Workload(NamedTuple):
    tpu: str
    model: dict[str, object]
    rows: int  # in an update
    length: int  # of a row, in tokens
    keys: Keys


WORKLOADS = {
    "qwen32b-lora": Workload("v4-32", QWEN_32B, 16, 1024, Q_AND_O),
    "llama8b-full": Workload("v4-32", LLAMA_8B, 32, 4096, {}),
    "llama8b-lora": Workload("v5e-8", LLAMA_8B, 8, 4096, ALL_LINEAR),
    "qwen32b-ring": Workload(
        "v4-32", QWEN_32B, 1, 1024, Q_AND_O | {"sharding_array": [1, 1, 4, 4]}
    ),
    "llama8b-128k": Workload(
        "v4-32", LLAMA_8B, 1, 131072, ALL_LINEAR | {"sharding_array": [1, 1, 1, 16]}
    ),
    "llama70b-qlora": Workload("v5e-8", LLAMA_70B, 8, 2048, ALL_LINEAR | {"load_in_4bit": True}),
    "qwen3-moe-lora": Workload("v5e-8", QWEN_MOE, 8, 2048, ATTENTION),
    "llama8b-full-offload": Workload(
        "v4-32", LLAMA_8B, 32, 4096, {"fsdp_offload_params": True, "activation_offloading": True}
    ),
    "llama8b-lora-int8": Workload("v5e-8", LLAMA_8B, 8, 4096, ALL_LINEAR | {"int8_matmul": True}),
    "llama8b-dpo": Workload("v5e-8", LLAMA_8B, 8, 4096, ALL_LINEAR | {"rl": "dpo"}),
    "llama8b-grpo": Workload("v5e-8", LLAMA_8B, 64, 1024, ALL_LINEAR | GRPO),
    "qwen35-27b-lora": Workload("v4-32", QWEN_35, 16, 4096, ALL_LINEAR),
    "gemma4-31b-lora": Workload("v4-32", GEMMA_4, 16, 4096, ALL_LINEAR),
    "gpt-oss-120b-lora": Workload("v4-32", GPT_OSS, 16, 2048, ATTENTION | EXPERTS),
    "deepseek-v3-qlora": Workload(
        "v4-64", DEEPSEEK, 32, 2048, ADAPTER | {"adapter": "qlora", "lora_target_modules": LATENT}
    ),
}


def plan_of(workload: Workload, *, auto: bool) -> easydel_like.Plan:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(workload.model))
        return easydel_like.plan(
            workload.keys,
            base_model=folder,
            global_batch_size=workload.rows,
            sequence_len=workload.length,
            sample_packing=True,
            gradient_checkpointing=True,
            tpu=workload.tpu,
            auto=auto,
        )


def main(names: list[str], *, auto: bool) -> None:
    for name in names or WORKLOADS:
        workload = WORKLOADS[name]
        plan = plan_of(workload, auto=auto)
        figures = plan.estimates
        token = figures.get("token_seconds")
        print(
            f"{name} on {workload.tpu}: {plan.peak_hbm_bytes / GIB:.2f} GiB,",
            f"{figures.get('megacycles', 0):.0f} megacycles of compute,",
            f"{figures.get('network_megacycles', 0):.0f} of network",
            f"and {1000 * token:.1f} ms a token" if token else "",
            plan.settings if auto else "",
            flush=True,
        )


if __name__ == "__main__":
    main([name for name in sys.argv[1:] if name != "--auto"], auto="--auto" in sys.argv)
