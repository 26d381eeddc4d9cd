"""A model whose end-of-turn token was never learnt is made to stop, or the user is told."""

import json

import numpy as np
import pytest

import easydel_like
from easydel_like.assembly.assets import ModelAssets
from easydel_like.sampling.text import PromptFormat, prompt_ids
from opened import load_model
from support import LORA, job_keys, tensors_in, write_model, write_rows

DONE = 259  # the template's end of turn
CHAT = {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]}
ROWS = "base_model.model.{}.token_adapter.trainable_tokens_delta"


def with_copies(tensors):
    """Makes the end of turn one of several near copies, of which a spare row is the longest."""
    table = tensors["model.embed_tokens.weight"]
    table[DONE:] = table[DONE] * np.linspace(1, 1.02, len(table) - DONE)[:, None]


def chat_job(folder, base, **keys):
    data = [{"path": write_rows(folder / "chat.jsonl", [CHAT])}]
    return job_keys(folder, base, **LORA, datasets=data, **keys)


def adapter_config(folder):
    return json.loads((folder / "adapter_config.json").read_text())


@pytest.mark.slow
def test_a_near_copy_is_trained_by_default_and_the_model_stops(tmp_path, messages):
    base = write_model(tmp_path / "base", "qwen2", edit=with_copies, num_hidden_layers=1)
    keys = chat_job(tmp_path, base, max_steps=40, learning_rate=0.02, save_strategy="end")
    result = easydel_like.train(keys, sample_prompts=["hi"], eval_max_new_tokens=8)
    assert "never learnt <done>" in messages.text
    assert "did not stop" not in messages.text
    assert adapter_config(tmp_path / "out")["trainable_token_indices"] == [DONE]
    assert tensors_in(tmp_path / "out")[ROWS.format("model.embed_tokens")].shape == (1, 32)
    assert result.generate("hi", max_new_tokens=8) == "yo"
    assert f"Serve {tmp_path}/out/merged" in messages.text
    assert easydel_like.generate(tmp_path / "out/merged", "hi", max_new_tokens=8) == "yo"

    easydel_like.train(keys, max_steps=41, auto_resume_from_checkpoints=True)
    assert adapter_config(tmp_path / "out")["trainable_token_indices"] == [DONE]


@pytest.mark.slow
def test_a_blank_row_of_a_separate_head_is_trained_too(tmp_path):
    def blank(tensors):
        tensors["lm_head.weight"][DONE] = 0

    base = write_model(tmp_path / "base", edit=blank, num_hidden_layers=1)
    easydel_like.train(chat_job(tmp_path, base, max_steps=1, merge_lora=True))
    assert adapter_config(tmp_path / "out")["trainable_token_indices"] == {"lm_head": [DONE]}
    rows = tensors_in(tmp_path / "out")[ROWS.format("lm_head")]
    assert rows.any()
    np.testing.assert_array_equal(
        tensors_in(tmp_path / "out/merged")["lm_head.weight"][DONE], rows[0]
    )
    generation = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert generation["eos_token_id"] == [257, DONE]


@pytest.mark.slow
def test_a_run_without_them_is_warned_and_resumes_as_it_began(tmp_path, messages):
    base = write_model(tmp_path / "base", "qwen2", edit=with_copies, num_hidden_layers=1)
    keys = chat_job(tmp_path, base, max_steps=1, save_strategy="end")
    samples = {"sample_prompts": ["hi"], "eval_max_new_tokens": 2}
    easydel_like.train(keys, peft_trainable_token_indices=[], **samples)
    assert "uses <done>, whose embeddings are untrained and frozen" in messages.text
    assert "1 of 1 sample answers did not stop" in messages.text
    trainer = easydel_like.Trainer(keys | {"max_steps": 2})
    with pytest.raises(easydel_like.UserError, match="holds an earlier result"):
        trainer.train()  # a refused start must not settle the tokens
    trainer.train(resume_from_checkpoint=True)
    assert "trainable_token_indices" not in adapter_config(tmp_path / "out")


def test_a_run_that_cannot_train_them_is_refused(tmp_path):
    base = write_model(tmp_path / "base", "qwen2", edit=with_copies, num_hidden_layers=1)
    keys = chat_job(tmp_path, base)
    easydel_like.Trainer(keys).save(tmp_path / "start")
    keys["lora_model_dir"] = str(tmp_path / "start")
    with pytest.raises(easydel_like.UserError, match=r"peft_trainable_token_indices: \[\]"):
        easydel_like.train(keys)
    meant = easydel_like.Trainer(keys, peft_trainable_token_indices=[])
    assert meant.config.peft_trainable_token_indices == []


@pytest.mark.parametrize(
    ("form", "opening"),
    [
        (PromptFormat(), "calm"),
        (PromptFormat(chat_template_kwargs={"mood": "glad"}), "glad"),
        (PromptFormat(tools=[{"type": "function", "function": {"name": "add"}}]), "calm add"),
    ],
)
def test_prompts_get_the_variables_of_training_and_the_callers(tmp_path, form, opening):
    tokenizer = load_model(write_model(tmp_path / "base", num_hidden_layers=1)).tokenizer
    listing = "{{ mood }}{% for tool in tools or [] %} {{ tool.function.name }}{% endfor %}"
    tokenizer.chat_template = listing + tokenizer.chat_template
    assets = ModelAssets(tokenizer, chat_template_kwargs={"mood": "calm"})
    text = tokenizer.decode(prompt_ids(assets, "hi", form))
    assert text == f"{opening}<turn>user: hi<done><turn>assistant: "


def test_an_export_remembers_the_templates_variables(tmp_path):
    template = "{{ mood }}" + load_model(write_model(tmp_path / "base")).tokenizer.chat_template
    keys = chat_job(tmp_path, tmp_path / "base", chat_template_jinja=template)
    keys["datasets"][0]["chat_template_kwargs"] = {"mood": "calm"}
    easydel_like.Trainer(keys).save()
    assets = load_model(tmp_path / "out").assets
    assert assets.tokenizer.decode(prompt_ids(assets, "hi")).startswith("calm<turn>user")
