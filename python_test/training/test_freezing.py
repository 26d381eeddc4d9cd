"""`unfrozen_parameters`: what its patterns choose, and that nothing else moves or has state."""

import json

import numpy as np
import pytest

import easydel_like
from easydel_like import UserError, load_config
from easydel_like.assembly.resolving import resolve
from easydel_like.outputs.checkpoints import named_arrays
from easydel_like.training.trained_tensors import trained_tensors
from support import LORA, figures, job_keys, model_config, tensors_in, write_model

UP = "mlp.up_proj.weight"


def spec_of(patterns, family="llama", layers=12, **keys):
    config = load_config(base_model="unread", unfrozen_parameters=patterns, **keys)
    return resolve(config, model_config(family, num_hidden_layers=layers)).spec


@pytest.mark.parametrize(
    ("family", "patterns", "trained"),
    [
        ("llama", ["model.layers.1.mlp.up"], [f"model.layers.1.{UP}"]),
        ("llama", [r"model\.layers\.1\.mlp\.up"], [f"model.layers.1.{UP}"]),
        ("llama", ["model.layers.1[0-9]*.mlp.up"], [f"model.layers.{{1,10-11}}.{UP}"]),
        ("llama", [".+up_proj"], [f"model.layers.{{0-11}}.{UP}"]),
        ("llama", ["lm_head[3]", "^lm_head.weight$[260:]", "lm"], ["lm_head.weight[3:4,260:264]"]),
        ("llama", ["^model.language_model.norm.*"], ["model.norm.weight"]),
        (
            "mixtral",
            ["model.layers.2.block_sparse_moe.experts.[13].w2"],
            ["model.layers.2.block_sparse_moe.experts.*.w2.weight[experts 1:2,3:4]"],
        ),
        (
            "mixtral",
            ["model.layers.2.mlp.experts.gate_up_proj[:2]"],
            [f"model.layers.2.block_sparse_moe.experts.*.w{n}.weight[experts 0:2]" for n in (1, 3)],
        ),
    ],
)
def test_patterns_are_read_as_axolotl_reads_them(family, patterns, trained):
    assert trained_tensors(spec_of(patterns, family)) == trained


@pytest.mark.parametrize(
    ("patterns", "keys", "message"),
    [
        (["layers.1."], {}, "'layers.1.' matches no tensor"),
        (["model.layers.1.mlp.up.proj"], {}, "matches no tensor"),
        (["lm_head"], {"family": "qwen2"}, "A tied head is model.embed_tokens.weight"),
        (["model.(norm"], {}, "no regular expression"),
        (["model.norm[32:]"], {}, "which has 32, and takes none"),
        (["model.embed[:8]"], LORA, "set peft_trainable_token_indices"),
        (["model.norm"], LORA, "none of the adapter's targets"),
    ],
)
def test_a_pattern_that_cannot_be_meant_is_refused(patterns, keys, message):
    with pytest.raises(UserError, match=message):
        spec_of(patterns, **keys)


def test_a_pattern_that_matches_nothing_beside_others_is_warned_of(messages):
    spec = spec_of(["lm_head", "layers.1.", "model.norm"], "qwen2")
    assert trained_tensors(spec) == ["model.norm.weight"]
    assert messages.text.count("matches no tensor") == 2


def test_a_grouped_model_and_its_params_can_start_another_run(tmp_path):
    write_model(tmp_path / "base", num_hidden_layers=3)
    first = easydel_like.Trainer(job_keys(tmp_path), unfrozen_parameters="model.layers.1.mlp.up")
    given = {"model": first.model, "params": first.params}
    second = easydel_like.Trainer(
        job_keys(tmp_path), unfrozen_parameters="model.layers.2.", **given
    )
    held = second.params["model"]["layers"]["input_layernorm"]["scale"]
    stored = tensors_in(tmp_path / "base")
    expected = [stored[f"model.layers.{n}.input_layernorm.weight"] for n in (0, 1)]
    np.testing.assert_array_equal(held, expected)


def test_frozen_values_have_no_state_and_stay_through_a_resume_and_an_export(tmp_path, messages):
    base = write_model(tmp_path / "base", num_hidden_layers=3)
    patterns = ["model.layers.1.mlp.up", "lm_head[100:200]"]
    keys = job_keys(tmp_path, unfrozen_parameters=patterns, weight_decay=0.5, max_steps=2)
    trainer = easydel_like.Trainer(keys, save_strategy="steps", save_steps=1)
    whole = trainer.train()
    assert f"model.layers.1.{UP}" in messages.text
    assert trainer.job.spec.parameter_counts.trained == 32 * 48 + 100 * 32
    assert sorted(trainer.state.trained) == ["lm_head/kernel", "model/layers_1/mlp/up_proj/kernel"]
    moments = named_arrays(trainer.state)
    assert sum(x.size for name, x in moments.items() if name.startswith("mu.")) == 32 * (48 + 264)

    before, after = tensors_in(base), tensors_in(whole.output_dir)
    moved = {name for name in before if not np.array_equal(before[name], after[name])}
    assert moved == {f"model.layers.1.{UP}", "lm_head.weight"}
    rows = (before["lm_head.weight"] != after["lm_head.weight"]).any(1)
    assert np.flatnonzero(rows).tolist() == list(range(100, 200))

    easydel_like.export(tmp_path / "out" / "checkpoint-2", tmp_path / "exported")
    first = str(tmp_path / "out" / "checkpoint-1")
    again = easydel_like.train(keys, resume_from_checkpoint=first, output_dir=tmp_path / "again")
    assert figures(again.history) == figures(whole.history)
    for folder in (tmp_path / "exported", again.output_dir):
        np.testing.assert_equal(tensors_in(folder), after)


def test_an_adapter_is_limited_and_its_config_says_so(tmp_path):
    base = write_model(tmp_path / "base", "mixtral")
    keys = LORA | {"lora_target_parameters": ["experts.down_proj"]}
    patterns = ["model.layers.0.self_attn.[qv]_proj", "model.layers.1.mlp.experts"]
    easydel_like.Trainer(job_keys(tmp_path, base, unfrozen_parameters=patterns, **keys)).save()
    config = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    modules = [f"model.layers.0.self_attn.{name}_proj" for name in "qv"]
    assert config["target_modules"] == modules
    assert config["target_parameters"] == ["model.layers.1.mlp.experts.down_proj"]
    owners = {name.partition(".lora_")[0] for name in tensors_in(tmp_path / "out")}
    assert owners == {f"base_model.model.{x}" for x in [*modules, "model.layers.1.mlp.experts"]}
    easydel_like.export(tmp_path / "out", tmp_path / "copy")  # it is read back with no patterns
    np.testing.assert_equal(tensors_in(tmp_path / "copy"), tensors_in(tmp_path / "out"))
