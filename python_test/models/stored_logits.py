"""Logits that transformers computed for tiny models, kept so that tests without torch can use them.

After adding a case, run `python -m models.stored_logits` in python_test, with torch installed.
"""

import tempfile
import zlib
from pathlib import Path

import numpy as np

from support import FAMILIES, write_model

FILE = Path(__file__).with_name("stored_logits.npz")
IDS = np.random.default_rng(0).integers(256, size=(1, 24))
KEPT_COLUMNS = np.s_[..., ::16]  # of the vocabulary, to keep the file small
ORIGINAL = {"original_max_position_embeddings": 16}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.3], "long_factor": [2.0, 5.0]}
VARIANTS = [
    (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "head_dim": 16,
            "hidden_act": "gelu",
            "tie_word_embeddings": True,
        },
    ),
    (
        "llama",
        {
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
            }
            | ORIGINAL
        },
    ),
    (
        "llama",
        {
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 100.0,
                "factor": 4.0,
                "beta_fast": 2,
            }
            | ORIGINAL
        },
    ),
    (
        "qwen2",
        {
            "use_sliding_window": True,
            "sliding_window": 4,
            "max_window_layers": 1,
            "rope_scaling": {"type": "yarn", "factor": 2.0},
        },
    ),
    (
        "qwen3",
        {
            "attention_bias": True,
            "use_sliding_window": True,
            "sliding_window": 4,
            "layer_types": ["sliding_attention", "full_attention"],
        },
    ),
    (
        "gemma3_text",
        {
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "rope_local_base_freq": 50.0,
            "final_logit_softcapping": 2.0,
        },
    ),
    ("phi3", {"rope_scaling": LONGROPE, "sliding_window": 7} | ORIGINAL),
    ("phi3", {"rope_scaling": LONGROPE, "original_max_position_embeddings": 64}),
    (
        "gpt2",
        {"scale_attn_by_inverse_layer_idx": True, "n_inner": 40, "tie_word_embeddings": False},
    ),
    ("gpt2", {"scale_attn_weights": False, "activation_function": "relu"}),
    ("qwen3_moe", {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 6}),
]
CASES = {family: (family, {}) for family in FAMILIES}
CASES |= {
    f"{family}-variant-{n}": (family, changes) for n, (family, changes) in enumerate(VARIANTS)
}


def write_case(folder, name):
    """Writes a checkpoint whose values follow from its tensors' names, not from their order."""

    def draw_by_name(tensors):
        for key, tensor in tensors.items():
            values = np.random.default_rng(zlib.crc32(key.encode())).normal(0, 0.15, tensor.shape)
            is_norm = tensor.ndim == 1 and key.endswith(".weight")
            tensors[key] = (values + is_norm).astype(np.float32)

    family, changes = CASES[name]
    return write_model(folder, family, edit=draw_by_name, **changes)


def logits_from_transformers(name):
    import torch
    import transformers

    with tempfile.TemporaryDirectory() as scratch:
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(
            write_case(Path(scratch, "model"), name),
            dtype=torch.float32,
            attn_implementation="eager",
            output_loading_info=True,
        )
    assert not loading["missing_keys"] and not loading["unexpected_keys"], loading
    with torch.no_grad():
        return model(torch.tensor(IDS)).logits.numpy()[KEPT_COLUMNS]


if __name__ == "__main__":
    np.savez_compressed(FILE, **{name: logits_from_transformers(name) for name in CASES})
