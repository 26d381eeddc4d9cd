"""What is stored is the model that was trained, wherever it is opened."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from etils import epath

import easydel_like
from easydel_like import Trainer, UserError, load_config
from easydel_like.assembly.assembly import assemble
from easydel_like.models.config import config_from_dict
from easydel_like.outputs import exporting
from easydel_like.outputs.checkpoints import read_manifest
from easydel_like.outputs.opening import open_model
from easydel_like.outputs.resume import resume
from families.store import keywords_of, transformers_logits, transformers_model, write_case
from support import LORA, job_keys, tensors_in, write_model, write_rows

ONE_DEVICE = {"sharding_array": [-1, 1, 1, 1]}
LINEAR_ROPE = {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}
ALPHAS = {"self_attn.v_proj": 1, ".*_proj": 16}  # sorted, the second would win
RECIPE = "a:\n b:\n  ConstantPruningModifier:\n   targets: ['re:.*_proj.weight']"
PAIRS = [{"prompt": f"{n}?", "chosen": "yes", "rejected": "no"} for n in range(8)]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("trained") / "base", num_hidden_layers=1)


def assembled(base, **keys):
    return assemble(load_config(base_model=str(base), **keys))


def export_changed(assembly, folder, **options):
    """Exports the model with every trained value moved, as training would."""
    weights = assembly.load(with_frozen=False)
    moved = jax.tree.map(lambda x: x + 0.05, weights.trained)
    folder.mkdir()
    weights = dataclasses.replace(weights, trained=moved)
    exporting.export(assembly, weights, epath.Path(folder), step=1, **options)
    return folder


@pytest.fixture(scope="module")
def dpo(base, tmp_path_factory):
    """DPO that goes on from an adapter on a quantised base with another RoPE."""
    folder = tmp_path_factory.mktemp("dpo")
    own = {"load_in_8bit": True, "overrides_of_model_config": LINEAR_ROPE}
    start = export_changed(assembled(base, **LORA, **own, lora_alpha_pattern=ALPHAS), folder / "a")
    pairs = write_rows(folder / "pairs.jsonl", PAIRS)
    keys = job_keys(folder, base, datasets=pairs, val_set_size=2, max_steps=1, rl="dpo")
    keys |= {"adapter": "lora", "lora_model_dir": str(start), "save_strategy": "end"}
    trainer = Trainer(keys | ONE_DEVICE)
    trainer.train()
    return trainer, folder


def test_going_on_from_an_adapter_keeps_its_base(dpo, base):
    trainer, folder = dpo
    assert trainer.job.spec.quantization_bits == 8
    assert trainer.model.config.rope_fields()["factor"] == 4
    planned = {"adapter": "lora", "lora_model_dir": str(folder / "a")}
    other = assembled(
        base, **planned, load_in_4bit=True, overrides_of_model_config={"rope_theta": 9}
    )
    assert other.spec.quantization_bits == 4
    assert other.spec.model.config.rope_fields() == LINEAR_ROPE["rope_scaling"] | {"rope_theta": 9}
    assert assembled(base, **planned, load_in_8bit=False).spec.quantization_bits is None


@pytest.mark.parametrize("source", ["out", "out/checkpoint-1"])
def test_evaluate_has_the_reference_and_the_scales_of_the_run(dpo, source):
    trainer, folder = dpo
    measured = easydel_like.evaluate(folder / source, **ONE_DEVICE)
    assert abs(measured["eval_rewards/margins"]) > 1e-3
    for name in ("eval_loss", "eval_rewards/chosen", "eval_rewards/margins"):
        assert measured[name] == pytest.approx(trainer.history[-1][name], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, LORA | {"adapter": "qlora"}], ids=["full", "qlora"])
def test_evaluate_starts_from_the_base_as_the_run_held_it(base, tmp_path, keys):
    pairs = write_rows(tmp_path / "pairs.jsonl", PAIRS)
    keys = job_keys(tmp_path, base, datasets=pairs, val_set_size=2, rl="dpo", **keys)
    tokens = [f"<new{number}>" for number in range(6)]
    run = easydel_like.train(keys, overrides_of_model_config=LINEAR_ROPE, tokens=tokens)
    measured = easydel_like.evaluate(run.output_dir)
    assert measured["eval_rewards/chosen"] == pytest.approx(
        run.metrics["eval_rewards/chosen"], 1e-4
    )


def test_patterns_keep_their_order(dpo):
    _, folder = dpo
    assert list(json.loads((folder / "out/adapter_config.json").read_text())["alpha_pattern"]) == [
        *ALPHAS
    ]
    for source in ("out", "out/checkpoint-1"):
        scales = open_model(folder / source, **ONE_DEVICE).assembly.spec.adaptation.scales
        assert scales["model/layers/self_attn/v_proj/kernel"] == [1 / LORA["lora_r"]]


def test_a_resume_refuses_the_patterns_in_another_order(dpo):
    trainer, folder = dpo
    then = read_manifest(epath.Path(folder / "out/checkpoint-1"))
    now = then | {"config": then["config"] | {"lora_alpha_pattern": dict(reversed(ALPHAS.items()))}}
    with pytest.raises(UserError, match="lora_alpha_pattern was in the order"):
        resume([epath.Path(folder / "out/checkpoint-1")], trainer.state, now)


def test_an_adapter_that_a_server_would_get_wrong_comes_with_its_merged_model(dpo):
    _, folder = dpo
    config = json.loads((folder / "out/merged/config.json").read_text())
    assert config["rope_scaling"] == LINEAR_ROPE["rope_scaling"]
    card = (folder / "out/README.md").read_text()
    assert "Serve the merged model" in card and '"path/to/this/folder/merged"' in card


@pytest.mark.parametrize(
    ("keys", "merges"),
    [
        ({}, False),
        ({"overrides_of_model_config": {"attention_dropout": 0.1}}, False),
        ({"peft_trainable_token_indices": [3]}, True),
        ({"tokens": [f"<new{number}>" for number in range(6)]}, True),
        ({"peft_trainable_token_indices": [3], "merge_lora": False}, False),
    ],
)
def test_a_run_merges_where_a_server_needs_it(base, keys, merges):
    assert assembled(base, **LORA, **keys).servable().config.merge_lora == merges


@pytest.mark.parametrize(
    ("case", "keys"),
    [
        ("qwen3", {"recipe": RECIPE}),
        ("glm4_moe", {"lora_modules_to_save": ["experts"]}),
        ("nemotron_h", {"lora_target_modules": ["out_proj"]}),
        ("qwen3_5", {"lora_target_modules": ["lm_head"]}),
    ],
)
def test_what_peft_cannot_express_is_no_adapter(tmp_path, case, keys):
    (tmp_path / "config.json").write_text(
        json.dumps(config_from_dict(keywords_of(case)).as_given())
    )
    assert assembled(tmp_path, **LORA, **ONE_DEVICE).exports_adapter()
    assert not assembled(tmp_path, **LORA, **ONE_DEVICE, **keys).exports_adapter()


def test_an_adapter_on_weights_in_memory_is_written_whole(base, tmp_path):
    params = easydel_like.load_model(base).params
    keys = job_keys(tmp_path, base, **LORA)
    Trainer(keys, params=jax.tree.map(lambda x: x.astype("bfloat16"), params)).save(tmp_path / "a")
    assert (tmp_path / "a/adapter_config.json").exists()

    Trainer(keys, params=jax.tree.map(lambda x: 2 * x, params)).save(tmp_path / "b")
    assert not (tmp_path / "b/adapter_config.json").exists()
    for name, tensor in tensors_in(base).items():
        np.testing.assert_array_equal(tensors_in(tmp_path / "b")[name], 2 * tensor)
    with pytest.raises(UserError, match="give it as base_model"):
        Trainer(keys, lora_model_dir=str(tmp_path / "b"))


@pytest.mark.reference
@pytest.mark.parametrize(
    ("case", "keys"),
    [
        ("qwen3_5", {"lora_alpha_pattern": ALPHAS}),
        ("qwen3_5_moe", {"lora_target_parameters": ["experts.down_proj"]}),
    ],
)
def test_a_multimodal_adapter_is_right_or_raises(tmp_path, case, keys):
    import peft
    import transformers

    base = write_case(tmp_path / "base", case)
    assembly = assembled(base, **LORA, **ONE_DEVICE, **keys)
    adapter = export_changed(assembly, tmp_path / "adapter")
    merged = transformers_model(export_changed(assembly, tmp_path / "merged", merge=True))
    adapted = peft.PeftModel.from_pretrained(transformers_model(base), adapter)
    np.testing.assert_allclose(transformers_logits(adapted), transformers_logits(merged), atol=2e-4)
    for loader in (transformers.AutoModelForCausalLM, peft.AutoPeftModelForCausalLM):
        with pytest.raises(ValueError, match=r"[Tt]arget"):
            loader.from_pretrained(adapter)
