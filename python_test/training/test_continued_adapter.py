"""Going on from an adapter keeps all that was saved with it."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import easydel_like
from support import LORA, job_keys, tensors_in, write_rows

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<done>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
TABLES = [f"base_model.model.{name}.weight" for name in ("model.embed_tokens", "lm_head")]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """An adapter with its own template and resized tables, and a run that goes on from it."""
    folder = tmp_path_factory.mktemp("continued")
    chat = {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]}
    keys = job_keys(
        folder, datasets=[{"path": write_rows(folder / "chat.jsonl", [chat])}], max_steps=1
    )
    first = easydel_like.Trainer(keys | LORA | {"chat_template_jinja": TEMPLATE})
    first.save(folder / "first")
    tables = {
        name: np.random.default_rng(n).normal(size=(272, 32)).astype("float32")
        for n, name in enumerate(TABLES)
    }
    save_file(tensors_in(folder / "first") | tables, folder / "first/adapter_model.safetensors")
    second = easydel_like.Trainer(
        keys | {"adapter": "lora", "lora_model_dir": str(folder / "first"), "save_strategy": "end"}
    )
    second.train()
    return folder, tables, first, second


@pytest.mark.slow
def test_the_template_and_stop_tokens_are_kept(runs):
    folder, _, first, second = runs
    assert second.data.train[0].input_ids.tolist() == first.data.train[0].input_ids.tolist()
    assert (folder / "out/chat_template.jinja").read_text() == TEMPLATE
    assert json.loads((folder / "out/generation_config.json").read_text())["eos_token_id"] == [
        257,
        259,
    ]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["out", "out/checkpoint-1"])
def test_resized_tables_are_kept(runs, tmp_path, source):
    folder, tables, *_ = runs
    easydel_like.export(folder / source, tmp_path / "adapter")
    easydel_like.export(folder / source, tmp_path / "merged", merge=True)
    for name, table in tables.items():
        np.testing.assert_array_equal(tensors_in(tmp_path / "adapter")[name], table)
        np.testing.assert_array_equal(
            tensors_in(tmp_path / "merged")[name.removeprefix("base_model.model.")], table
        )
