"""LoRA on experts and routers, which PEFT calls `target_parameters`."""

import math

import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import easydel_like
from easydel_core import materialize
from easydel_like import Trainer, UserError
from easydel_like.compat.trl.model_keys import _lora_keys
from easydel_like.config.schema import AdapterKeys
from easydel_like.hub.peft import PREFIX, peft_config
from easydel_like.models.adapter import choose_modules
from easydel_like.models.config import config_from_dict
from easydel_like.models.parameters import parameters_of
from easydel_like.reporting.metrics_file import read_metrics
from easydel_like.trl import LoraConfig
from families.one_device import open_on_one_device
from families.store import keywords_of, transformers_model, write_case
from support import LORA, figures, job_keys, model_config, tensors_in, write_model, write_tokenizer

FUSED = ["experts.gate_up_proj", "experts.down_proj"]
IDS = np.random.default_rng(0).integers(256, size=(1, 12))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lora_target_parameters": ["experts.gate_up"]}, "Did you mean 'experts.gate_up_proj'"),
        ({"lora_target_parameters": ["q_proj.weight"]}, "in lora_target_modules"),
        ({"lora_target_parameters": FUSED, "lora_dropout": 0.1}, "lora_dropout"),
        ({"lora_target_parameters": FUSED, "peft_use_dora": True}, "peft_use_dora"),
        ({"lora_target_modules": ["w1"]}, r"\[experts.gate_up_proj, experts.down_proj\]"),
        ({"lora_target_modules": ["gate"]}, r"lora_target_parameters: \[gate.weight\]"),
    ],
)
def test_settings_that_peft_cannot_follow_are_refused(keys, message):
    with pytest.raises(UserError, match=message):
        choose_modules(AdapterKeys(**LORA | keys), model_config("mixtral"))


def test_every_linear_module_leaves_the_experts_alone_and_says_how_to_reach_them(
    tmp_path, messages
):
    base = write_model(tmp_path / "base", "qwen3_moe", mlp_only_layers=[0])
    spec = Trainer(job_keys(tmp_path, base, **LORA)).job.spec
    adapted = {path.split("/", 2)[2] for path in spec.adaptation.ranks if "/mlp/" in path}
    assert adapted == {f"mlp/{name}_proj/kernel" for name in ("gate", "up", "down")}
    assert "lora_target_parameters: [experts.gate_up_proj, experts.down_proj]" in messages.text


def test_an_adapter_on_the_experts_alone_tells_peft_to_adapt_no_module():
    model = model_config("mixtral")
    keys = AdapterKeys(lora_r=2, lora_alpha=2, lora_target_parameters=FUSED)
    fields = peft_config(keys, choose_modules(keys, model), parameters_of(model), model)
    assert fields["target_modules"] == []
    assert fields["target_parameters"] == FUSED


@pytest.mark.slow
def test_a_quantised_run_on_experts_resumes_reports_and_merges(tmp_path):
    keys = job_keys(
        tmp_path,
        write_model(tmp_path / "base", "qwen3_moe", num_hidden_layers=1),
        adapter="qlora",
        lora_r=2,
        lora_alpha=8,
        lora_target_parameters=FUSED,
        merge_lora=True,
        save_strategy="end",
        auto_resume_from_checkpoints=True,
    )
    easydel_like.train(keys, max_steps=2)
    trainer = Trainer(keys)
    last = read_metrics(trainer.train().output_dir)[-1]

    stored = {name.removeprefix(PREFIX): x for name, x in tensors_in(tmp_path / "out").items()}
    assert {name.partition("experts.")[2]: x.shape for name, x in stored.items()} == {
        "base_layer.lora_A.weight": (4 * 2, 32),
        "base_layer.lora_B.weight": (2 * 16, 2 * 4),
        "lora_A.weight": (4 * 2, 16),
        "lora_B.weight": (32, 2 * 4),
    }
    assert trainer.job.spec.parameter_counts.trained == sum(x.size for x in stored.values())
    norms = [last[f"grad_norm/{name}"] for name in stored]
    assert last["step"] == 3 and all(norms)
    assert math.hypot(*norms) == pytest.approx(last["grad_norm"], rel=1e-5)

    merged = open_on_one_device(tmp_path / "out/merged")
    trained = trainer.job.model(IDS, params=trainer.params).logits
    np.testing.assert_allclose(merged.logits(IDS), trained, atol=1e-4)
    up = "model", "layers", "mlp", "experts", "up_proj", "kernel"
    in_memory = flatten_dict(materialize(trainer.params))[up]
    np.testing.assert_allclose(in_memory, flatten_dict(merged.params)[up], atol=1e-6)


def written_case(folder, name):
    write_tokenizer(write_case(folder, name))
    return folder


PEFT_CASES = {
    "interleaved": (
        lambda folder: written_case(folder, "gpt_oss"),
        {"target_modules": ["q_proj"], "target_parameters": FUSED[::-1], "use_rslora": True},
    ),
    "widened by PEFT, router included": (
        lambda folder: written_case(folder, "deepseek_v3"),
        {"target_modules": "all-linear"},
    ),
    "renamed, and nested in one layer only": (
        lambda folder: write_model(folder, "mixtral"),
        {
            "target_modules": [],
            "target_parameters": ["mlp.experts.gate_up_proj", "1.mlp.experts.down_proj"],
            "rank_pattern": {"0.mlp.experts.gate_up_proj": 2},
        },
    ),
}


@pytest.mark.reference
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("write", "adapter"), PEFT_CASES.values(), ids=PEFT_CASES)
def test_steps_and_exports_match_pefts(tmp_path, write, adapter):
    import peft
    import torch

    from training.test_peft_parity import their_history

    torch.manual_seed(0)
    base = write(tmp_path / "base")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=3, lora_alpha=6, **adapter)
    model = peft.get_peft_model(transformers_model(base), config)
    for name, tensor in model.named_parameters():
        if "lora_B" in name:
            tensor.data.normal_(std=0.03)
    model.save_pretrained(tmp_path / "start")
    keys = job_keys(tmp_path, base, weight_decay=0.1, adam_epsilon=1e-5, merge_lora=True)
    keys |= {"adapter": "lora", "lora_model_dir": str(tmp_path / "start")}
    ours = easydel_like.train(keys, sharding_array=[1, 4, 2, 1], expert_parallel=True).history
    theirs = their_history(model, keys)
    for name in ("loss", "grad_norm"):
        np.testing.assert_allclose(figures(ours, name), figures(theirs, name), rtol=2e-4)
    assert tensors_in(tmp_path / "out").keys() == tensors_in(tmp_path / "start").keys()
    exports = (
        peft.PeftModel.from_pretrained(transformers_model(base), tmp_path / "out"),
        transformers_model(tmp_path / "out/merged"),
    )
    with torch.no_grad():
        expected = model(torch.tensor(IDS)).logits
        for export in exports:
            np.testing.assert_allclose(export(torch.tensor(IDS)).logits, expected, atol=2e-3)


@pytest.mark.reference
@pytest.mark.parametrize(
    "targets",
    [
        {"lora_target_linear": True},
        {"lora_target_modules": ["gate_proj", "down_proj"]},
        {"lora_target_modules": r".*1\.mlp.*_proj"},
    ],
)
@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_moe_dense_layers"])
def test_peft_adapts_exactly_the_modules_that_we_did(tmp_path, name, targets):
    import peft

    base = write_case(tmp_path / "base", name)
    model = config_from_dict(keywords_of(name))
    keys = AdapterKeys(lora_r=2, lora_alpha=2, **targets)
    adaptation = choose_modules(keys, model)
    parameters = parameters_of(model)
    ours = {
        parameters[path].module(layer)
        for path in adaptation.ranks
        for layer in parameters[path].layers
        if adaptation.rank(parameters[path], layer)
    }
    config = peft.LoraConfig(**peft_config(keys, adaptation, parameters, model))
    theirs = peft.get_peft_model(transformers_model(base), config).base_model
    assert set(theirs.targeted_module_names) == ours
    assert not theirs.targeted_parameter_names


@pytest.mark.parametrize(
    ("family", "modules", "expected"),
    [("qwen3_moe", None, None), ("mixtral", None, ["q_proj", "v_proj"]), ("mixtral", [], [])],
)
def test_a_lora_config_adds_modules_to_its_parameters_only_where_peft_does(
    family, modules, expected
):
    config = LoraConfig(target_modules=modules, target_parameters=FUSED)
    keys = _lora_keys(config, model_config(family), is_reward_model=False)
    assert keys["lora_target_parameters"] == FUSED
    assert keys["lora_target_modules"] == expected
