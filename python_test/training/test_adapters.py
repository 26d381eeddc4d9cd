import json

import numpy as np
import pytest

import easydel_like
from easydel_like import Trainer, UserError
from easydel_like.reporting.metrics_file import read_metrics
from opened import load_model
from support import LORA, job_keys, tensors_in, write_model, write_rows

IDS = np.random.default_rng(0).integers(256, size=(1, 12))
RECIPE = """
any_stage:
  pruning_modifiers:
    ConstantPruningModifier:
      start: 0
      targets: ["re:.*_proj.weight"]
"""


def logits_of(folder):
    tuned = load_model(folder)
    return np.asarray(tuned.model(IDS, params=tuned.params).logits)


def prune(tensors):
    for name in filter(lambda name: "_proj" in name, tensors):
        tensors[name][:, ::2] = 0


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lora_target_modules": ["q_prj"]}, "Did you mean 'q_proj'"),
        ({"lora_target_modules": "q_proj"}, "use a list"),
        ({"lora_target_modules": "(q"}, "no regular expression"),
        ({"lora_modules_to_save": ["lm_hed"]}, "lm_head"),
        ({"lora_modules_to_save": ["layers.0.mlp"]}, "some layers only"),
        ({"lora_rank_pattern": {"v_prj": 2}}, "lora_rank_pattern"),
        ({"peft_layers_to_transform": [2]}, "0 to 1"),
        ({"peft_trainable_token_indices": [3, 264]}, "below 264"),
        ({"peft_trainable_token_indices": {"q_proj": [3]}}, "model.embed_tokens or lm_head"),
        (
            {"peft_trainable_token_indices": [3], "lora_modules_to_save": ["embed_tokens"]},
            "trains already",
        ),
        ({"recipe": RECIPE.replace("ConstantPruning", "SparseGPT")}, "SparseGPTModifier"),
        ({"recipe": RECIPE.replace("_proj", "_dense")}, "matches no weight"),
    ],
)
def test_settings_that_cannot_be_met_are_refused(tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        Trainer(job_keys(tmp_path, **LORA | keys))


@pytest.mark.parametrize(
    "option",
    [
        {"bias": "all"},
        {"layer_replication": [[0, 1]]},
        {"init_lora_weights": "pissa"},
        {"peft_type": "IA3"},
    ],
)
def test_a_peft_option_that_we_lack_is_refused_by_name(tmp_path, option):
    (tmp_path / "start").mkdir()
    (tmp_path / "start/adapter_config.json").write_text(
        json.dumps({"target_modules": ["q_proj"]} | option)
    )
    with pytest.raises(UserError, match=next(iter(option))):
        Trainer(job_keys(tmp_path, adapter="lora", lora_model_dir=str(tmp_path / "start")))


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_run_merges_and_reloads_as_the_model_that_was_trained(tmp_path, bits):
    trainer = Trainer(job_keys(tmp_path, **LORA, merge_lora=True, **{f"load_in_{bits}bit": True}))
    trainer.train()
    base = trainer.params["model"]["layers"]["mlp"]["up_proj"]["kernel"].w
    assert base.codes.dtype == f"int{bits}"
    trained = trainer.job.model(IDS, params=trainer.params).logits
    np.testing.assert_allclose(logits_of(tmp_path / "out"), trained, atol=1e-4)
    np.testing.assert_allclose(logits_of(tmp_path / "out/merged"), trained, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"weight_decay": 0.1}, LORA | {"merge_lora": True}])
def test_a_pruned_model_keeps_its_zeros_through_resume_and_export(tmp_path, keys):
    base = write_model(tmp_path / "base", edit=prune)
    keys = job_keys(
        tmp_path,
        base,
        recipe=RECIPE,
        save_strategy="end",
        auto_resume_from_checkpoints=True,
        **keys,
    )
    easydel_like.train(keys, max_steps=2)
    trainer = Trainer(keys)
    result = trainer.train()
    exported = tmp_path / ("out/merged" if "adapter" in keys else "out")
    before, after = tensors_in(base), tensors_in(exported)
    for name in filter(lambda name: "_proj" in name, before):
        np.testing.assert_array_equal(after[name] == 0, before[name] == 0)
        assert not np.array_equal(after[name], before[name])
    np.testing.assert_allclose(
        logits_of(exported), trainer.job.model(IDS, params=trainer.params).logits, atol=1e-4
    )
    zeros = sum((x == 0).sum() for x in after.values()) / sum(x.size for x in after.values())
    assert (result.metrics["sparsity"], result.metrics["sparsity_structure"]) == (
        pytest.approx(zeros),
        "2:4",
    )
    assert read_metrics(tmp_path / "out")[-1]["sparsity/model.layers.0.mlp.up_proj.weight"] == 0.5
    assert (
        (tmp_path / "out/checkpoint-3/recipe.yaml").read_text()
        == (exported / "recipe.yaml").read_text()
        == RECIPE
    )


@pytest.mark.slow
@pytest.mark.parametrize(("added", "rows"), [(2, 264), (9, 269)])
def test_new_tokens_are_trained_and_exported_and_a_padded_table_never_shrinks(
    tmp_path, added, rows
):
    base, tokens = (
        write_model(tmp_path / "base", "qwen2"),
        [f"<new{number}>" for number in range(added)],
    )
    data = [{"path": write_rows(tmp_path / "text.jsonl", [{"text": "a" + tokens[-1]}] * 8)}]
    keys = job_keys(
        tmp_path,
        base,
        **LORA,
        datasets=data,
        tokens=tokens,
        merge_lora=True,
        learning_rate=0.05,
        max_steps=12,
    )
    easydel_like.train(keys)
    table = tensors_in(tmp_path / "out/merged")["model.embed_tokens.weight"]
    assert table.shape == (rows, 32)
    tuned = load_model(tmp_path / "out")
    logits = tuned.model([tuned.tokenizer.encode("a")], params=tuned.params).logits
    assert tuned.tokenizer.decode([int(logits[0, -1].argmax())]) == tokens[-1]
    np.testing.assert_allclose(
        logits_of(tmp_path / "out/merged"), logits_of(tmp_path / "out"), atol=2e-4
    )
