"""Frozen rows and layers, weights, DFT and the embeddings' rate, in one run beside PyTorch."""

import numpy as np
import pytest

import easydel_like
from support import figures, job_keys, tensors_in, token_rows, write_model, write_rows

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.reference

TABLE = "model.embed_tokens.weight"
DOWN = "model.layers.0.mlp.down_proj.weight"
ROWS = {TABLE: slice(64, None), DOWN: slice(0, 8)}


@pytest.mark.parametrize("loss_type", ["nll", "dft"])
def test_each_step_and_the_result_are_pytorchs(loss_type, tmp_path):
    base = write_model(tmp_path / "base", "qwen2", num_hidden_layers=4)  # its head is tied
    rows = [row | {"w": 0.25 + n % 3} for n, row in enumerate(token_rows(8))]
    result = easydel_like.train(
        job_keys(tmp_path, base),
        datasets=[{"path": write_rows(tmp_path / "w.jsonl", rows), "field_weight": "w"}],
        unfrozen_parameters=["model.layers.(1|3).", f"^{TABLE}$[64:]", f"{DOWN}[:8]"],
        loss_type=loss_type,
        embedding_lr=1e-3,
        weight_decay=0.3,
        adam_epsilon=1e-5,
        max_grad_norm=0,
        gradient_accumulation_steps=2,
        sharding_array=[1, 2, 2, 2],
    )

    model = transformers.AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager")
    named = dict(model.named_parameters())
    first = {name: x.detach().clone() for name, x in named.items()}
    is_frozen = {name: torch.ones(len(x), dtype=torch.bool) for name, x in named.items()}
    groups = []
    for name, x in named.items():
        if name in ROWS or name.startswith(("model.layers.1.", "model.layers.3.")):
            is_frozen[name][ROWS.get(name, slice(None))] = False
        own = {"lr": 1e-3, "weight_decay": 0} if name == TABLE else {}
        groups.append({"params": [x], "weight_decay": 0.3 * (x.ndim > 1)} | own)
    optimizer = torch.optim.AdamW(groups, lr=3e-3, eps=1e-5)
    losses, norms = [], []
    for _ in range(3):
        total = weight = 0
        for row in rows:
            targets = torch.tensor(row["labels"][1:])
            logits = model(torch.tensor([row["input_ids"]])).logits[0, :-1][targets >= 0]
            each = torch.nn.functional.cross_entropy(
                logits, targets[targets >= 0], reduction="none"
            )
            if loss_type == "dft":
                each = each * (-each).exp().detach()
            total, weight = total + row["w"] * each.sum(), weight + row["w"] * len(each)
        optimizer.zero_grad()
        (total / weight).backward()
        for name, x in named.items():
            x.grad[is_frozen[name]] = 0
        losses.append(total.item() / weight)
        norms.append(torch.nn.utils.clip_grad_norm_(named.values(), np.inf).item())
        optimizer.step()
        for name, x in named.items():
            x.data[is_frozen[name]] = first[name][is_frozen[name]]

    np.testing.assert_allclose(figures(result.history), losses, rtol=2e-4)
    np.testing.assert_allclose(figures(result.history, "grad_norm"), norms, rtol=2e-4)
    for name, tensor in tensors_in(result.output_dir).items():
        np.testing.assert_allclose(tensor, named[name].detach(), atol=1e-4, err_msg=name)
