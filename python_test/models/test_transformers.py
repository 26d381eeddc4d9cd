"""Every field that changes the maths, against transformers itself."""

import json

import numpy as np
import pytest

import easydel_like
from easydel_like.training.opening import open_model
from support import FAMILIES, SMALL, write_model, write_tokenizer

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.reference

IDS = np.random.default_rng(0).integers(256, size=(2, 40))
ORIGINAL = {"original_max_position_embeddings": 16}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.3], "long_factor": [2.0, 5.0]}
VARIANTS = [
    (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "hidden_act": "gelu", "tie_word_embeddings": True},
    ),
    (
        "llama",
        {
            "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
            | ORIGINAL
        },
    ),
    (
        "llama",
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "beta_fast": 2} | ORIGINAL},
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
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 40, "tie_word_embeddings": False}),
    ("gpt2", {"scale_attn_weights": False, "activation_function": "relu"}),
    ("qwen3_moe", {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 6}),
]


def their_logits(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        return model(torch.tensor(IDS)).logits.numpy()


def our_logits(folder):
    tuned = open_model(folder, sharding_array=[1, 2, 2, 2])
    return tuned.job.model(IDS, params=tuned.params).logits


@pytest.mark.parametrize(("family", "changes"), [*((family, {}) for family in FAMILIES), *VARIANTS])
def test_logits_match_before_and_after_export(tmp_path, family, changes):
    base = write_model(tmp_path / "base", family, **changes)
    expected = their_logits(base)
    np.testing.assert_allclose(our_logits(base), expected, atol=2e-4)
    easydel_like.export(base, tmp_path / "out")
    np.testing.assert_array_equal(their_logits(tmp_path / "out"), expected)
    # transformers 4 knows nothing of rope_parameters.
    fields = json.loads((tmp_path / "out/config.json").read_text())
    fields.pop("rope_parameters", None)
    (tmp_path / "out/config.json").write_text(json.dumps(fields))
    np.testing.assert_array_equal(their_logits(tmp_path / "out"), expected)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_fused_experts_as_transformers_5_can_save_them(tmp_path, family):
    model = transformers.AutoModelForCausalLM.from_pretrained(write_model(tmp_path / "base", family))
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    np.testing.assert_allclose(our_logits(tmp_path / "fused"), their_logits(tmp_path / "base"), atol=2e-4)


def test_the_text_tower_of_a_multimodal_gemma_takes_an_adapter_that_peft_loads(tmp_path):
    from peft import PeftModel

    from support import LORA, job_keys

    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 28,
        "patch_size": 14,
    }
    config = transformers.Gemma3Config(
        text_config=SMALL | {"head_dim": 8, "sliding_window": 5}, vision_config=vision, mm_tokens_per_image=4
    )
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.save_pretrained(tmp_path / "base")
    write_tokenizer(tmp_path / "base")
    np.testing.assert_allclose(our_logits(tmp_path / "base"), their_logits(tmp_path / "base"), atol=2e-4)
    easydel_like.train(job_keys(tmp_path, **LORA, merge_lora=True, learning_rate=0.02))
    with torch.no_grad():
        adapted = PeftModel.from_pretrained(whole, tmp_path / "out").eval()(torch.tensor(IDS)).logits.numpy()
    np.testing.assert_allclose(their_logits(tmp_path / "out/merged"), adapted, atol=2e-4)
    np.testing.assert_allclose(our_logits(tmp_path / "out"), adapted, atol=2e-4)
    assert np.abs(adapted - their_logits(tmp_path / "base")).max() > 0.01
