"""Trains beside PyTorch and PEFT from the same start, then loads what we exported into them."""

import numpy as np
import pytest

import easydel_like
from support import figures, job_keys, token_rows, write_model

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.reference, pytest.mark.filterwarnings("ignore::UserWarning")]

NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
PROBE = np.random.default_rng(1).integers(256, size=(2, 16))
TOKENS = [257, *token_rows()[1]["input_ids"][:2], int(PROBE[0, 0])]
CASES = {
    "full, with a padding row": (
        "gemma2",
        {"pad_token_id": int(token_rows()[0]["input_ids"][0])},
        None,
        {},
    ),
    "balance loss": (
        "mixtral",
        {"output_router_logits": True, "router_aux_loss_coef": 0.3},
        None,
        {},
    ),
    "dora on gpt2": (
        "gpt2",
        NO_DROPOUT,
        {"target_modules": "all-linear", "use_dora": True, "modules_to_save": ["ln_1"]},
        {},
    ),
    "lora+": (
        "phi3",
        {},
        {"target_modules": ["qkv_proj", "embed_tokens"], "use_rslora": True},
        {"loraplus_lr_ratio": 4, "loraplus_lr_embedding": 1e-3},
    ),
    "tied tables": (
        "qwen2",
        {},
        {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True},
        {},
    ),
    "tied, saved apart": (
        "qwen2",
        {},
        {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "lm_head", "norm"]},
        {},
    ),
    "tied, saved as one": (
        "qwen2",
        {},
        {
            "target_modules": ["v_proj"],
            "modules_to_save": ["embed_tokens"],
            "ensure_weight_tying": True,
        },
        {},
    ),
    "tied token rows": (
        "qwen2",
        {},
        {"target_modules": ["v_proj"], "trainable_token_indices": TOKENS},
        {},
    ),
    "token rows of both tables": (
        "gemma2",
        {"tie_word_embeddings": False, "pad_token_id": TOKENS[1]},
        {
            "target_modules": ["v_proj"],
            "trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": TOKENS[:2]},
        },
        {},
    ),
    "one layer": (
        "llama",
        {},
        {"target_modules": ["k_proj", "v_proj"], "layers_to_transform": 0, "use_dora": True},
        {},
    ),
    "patterns": (
        "olmo2",
        {},
        {
            "target_modules": r".*(1\.mlp|attn)\.[a-z]+_proj",
            "rank_pattern": {"0.self_attn.k_proj": 2},
            "alpha_pattern": {"v_proj": 3},
        },
        {},
    ),
}


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def their_history(model, keys):
    named = [(name, tensor) for name, tensor in model.named_parameters() if tensor.requires_grad]

    def rate(name):
        if "lora_embedding" in name:
            return keys.get("loraplus_lr_embedding", 3e-3)
        return 3e-3 * (keys.get("loraplus_lr_ratio", 1) if "lora_B" in name else 1)

    groups = [
        {"params": [tensor], "lr": rate(name), "weight_decay": 0.1 * (tensor.ndim > 1)}
        for name, tensor in named
    ]
    optimizer, history = torch.optim.AdamW(groups, eps=1e-5), []
    for start in (0, 8, 0):
        rows = token_rows()[start : start + 8]
        ids, labels = (
            torch.tensor([row[key] + [-100] * (24 - len(row[key])) for row in rows])
            for key in ("input_ids", "labels")
        )
        optimizer.zero_grad()
        loss = model(ids.clamp(min=0), attention_mask=(ids >= 0).long(), labels=labels).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_([tensor for _, tensor in named], 1.0)
        history.append({"loss": loss.item(), "grad_norm": norm.item()})
        optimizer.step()
    return history


@pytest.mark.parametrize(("family", "changes", "adapter", "keys"), CASES.values(), ids=CASES)
def test_steps_and_exports_match(tmp_path, family, changes, adapter, keys):
    torch.manual_seed(0)
    base = write_model(tmp_path / "base", family, **changes)
    model, exports = load(base), [lambda: load(tmp_path / "out")]
    if adapter:
        model = peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=6, **adapter)
        )
        for name, tensor in model.named_parameters():
            if "lora_B" in name or "lora_embedding_A" in name:
                tensor.data.normal_(std=0.03)
            if "trainable_tokens_delta" in name:
                tensor.data.normal_(std=0.15)
        model.save_pretrained(tmp_path / "start")
        keys = keys | {
            "adapter": "lora",
            "lora_model_dir": str(tmp_path / "start"),
            "merge_lora": True,
        }
        exports = [
            lambda: peft.PeftModel.from_pretrained(load(base), tmp_path / "out"),
            lambda: load(tmp_path / "out/merged"),
        ]
    ours = easydel_like.train(
        job_keys(
            tmp_path, base, weight_decay=0.1, adam_epsilon=1e-5, sharding_array=[1, 4, 2, 1], **keys
        )
    )
    theirs = their_history(model, keys)
    for name in ("loss", "grad_norm"):
        np.testing.assert_allclose(figures(ours.history, name), figures(theirs, name), rtol=2e-4)
    with torch.no_grad():
        for export in exports:
            np.testing.assert_allclose(
                export()(torch.tensor(PROBE)).logits, model(torch.tensor(PROBE)).logits, atol=2e-3
            )
