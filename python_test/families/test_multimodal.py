"""Multimodal checkpoints are trained on text, and their exports open as their bases do."""

import json
import re
import shutil
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import easydel_like
from easydel_core.errors import UserError
from easydel_like.assembly.resolving import resolve
from easydel_like.config import RunConfig
from easydel_like.config.schema import AdapterKeys
from easydel_like.hub.multimodal import fields_in_wrapped_names, keys_in_text_names
from easydel_like.models.config import config_from_dict
from easydel_like.outputs.opening import open_model
from families.one_device import open_on_one_device
from families.store import (
    IDS,
    KEPT_COLUMNS,
    keywords_of,
    stored_logits,
    transformers_logits,
    transformers_model,
    write_case,
)
from support import LORA, SMALL, job_keys, tensors_in, write_rows, write_tokenizer

MODEL = config_from_dict(keywords_of("gemma3"))
LAYERS = "language_model.model.layers"
ODD_TENSORS = {
    "vision_tower.limit": np.array(0.1, ml_dtypes.bfloat16),
    "vision_tower.positions": np.array([2**40], np.int64),
}
UNSHARDED = {"sharding_array": [-1, 1, 1, 1]}


def bits(tensors):
    return {name: (x.dtype, x.shape, x.tobytes()) for name, x in tensors.items()}


def config_in(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def write_base(folder):
    write_tokenizer(write_case(folder, "gemma3"))
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A full fine-tune that adds tokens, of a base whose layers differ in dtype."""
    folder = tmp_path_factory.mktemp("multimodal")
    base = write_base(folder / "base")
    tensors = tensors_in(base) | ODD_TENSORS
    narrow = f"{LAYERS}.0.mlp.up_proj.weight"
    tensors[narrow] = tensors[narrow].astype(ml_dtypes.bfloat16)
    save_file(tensors, base / "model.safetensors")
    (base / "preprocessor_config.json").write_text('{"size": 28}')
    tokens = [f"<new{number}>" for number in range(6)]
    keys = job_keys(folder, max_steps=1, save_strategy="steps", save_steps=1, tokens=tokens)
    easydel_like.train(keys | UNSHARDED)
    return SimpleNamespace(base=base, out=folder / "out", tensors=tensors)


def test_an_export_has_the_bases_tensors_config_and_processor(run):
    exported = tensors_in(run.out)
    assert {name: x.dtype for name, x in exported.items()} == {
        name: x.dtype for name, x in run.tensors.items()
    }
    before = bits(run.tensors)
    changed = {name for name, after in bits(exported).items() if after != before[name]}
    assert changed == {name for name in exported if name.startswith("language_model.")}

    dtype = {"dtype": "float32", "torch_dtype": "float32"}
    expected = config_in(run.base) | dtype
    expected["text_config"] |= dtype | {"vocab_size": 266}
    assert config_in(run.out) == expected
    assert config_in(run.out, "preprocessor_config.json") == {"size": 28}
    assert "AutoModelForImageTextToText.from_pretrained" in (run.out / "README.md").read_text()


def test_a_checkpoint_opens_without_its_base_and_says_why_an_export_needs_it(run, tmp_path):
    checkpoint = run.out / "checkpoint-1"
    moved = shutil.move(run.base, tmp_path / "moved")
    try:
        assert open_model(checkpoint, **UNSHARDED).load().params
        with pytest.raises(UserError, match=r"vision tower.*--base-model"):
            easydel_like.export(checkpoint, tmp_path / "out", **UNSHARDED)
        easydel_like.export(checkpoint, tmp_path / "out", base_model=str(moved), **UNSHARDED)
    finally:
        shutil.move(moved, run.base)
    assert bits(tensors_in(tmp_path / "out")) == bits(tensors_in(run.out))
    assert config_in(tmp_path / "out") == config_in(run.out)


def test_a_release_with_fused_experts_and_a_draft_head_is_exported_as_it_is(tmp_path):
    base = write_case(tmp_path / "base", "qwen3_5_moe")
    tensors = tensors_in(base) | {"mtp.fc.weight": np.ones((2, 3), np.float16)}
    experts = "model.language_model.layers.0.mlp.experts"
    gate, up, down = (
        np.stack([tensors.pop(f"{experts}.{n}.{name}_proj.weight") for n in range(4)])
        for name in ("gate", "up", "down")
    )
    tensors[f"{experts}.gate_up_proj"] = np.concatenate([gate, up], axis=1)
    tensors[f"{experts}.down_proj"] = down
    save_file(tensors, base / "model.safetensors")
    easydel_like.export(base, tmp_path / "out", **UNSHARDED)
    assert bits(tensors_in(tmp_path / "out")) == bits(tensors)


@pytest.mark.parametrize("text_type", ["mistral", "ministral3"])
def test_mistral3_wraps_either_text_family(text_type):
    text = SMALL | {"model_type": text_type}
    recorded = config_from_dict({"model_type": "mistral3", "text_config": text}).as_given()
    assert config_from_dict(recorded).architecture() == config_from_dict(text).architecture()
    with pytest.raises(UserError, match="text model is 'mamba'"):
        config_from_dict({"model_type": "mistral3", "text_config": {"model_type": "mamba"}})


def test_a_checkpoint_records_the_base_as_the_first_release_did():
    """A resume compares the two records."""
    text = keywords_of("gemma3")["text_config"]
    config = config_from_dict(keywords_of("gemma3") | {"eos_token_id": [1, 106]})
    recorded = {"model_type": "gemma3", "text_config": text | {"eos_token_id": [1, 106]}}
    assert config.as_given() == config_from_dict(recorded).as_given() == recorded


def test_keys_may_use_the_multimodal_classs_names():
    keys = AdapterKeys(
        lora_target_modules=r".*language_model.*\.1\..*\.(q|up)_proj",
        lora_exclude_modules=["model.language_model.layers.1.mlp.up_proj"],
        lora_rank_pattern={r"language_model\.layers\.1\..*q_proj": 2, "up_proj": 3},
    )
    attention, mlp = "model.layers.1.self_attn.q_proj", "model.layers.1.mlp.up_proj"
    found = keys_in_text_names(keys, MODEL)
    assert sorted(found.pop("lora_target_modules")) == [mlp, attention]
    assert found == {
        "lora_exclude_modules": [mlp],
        "lora_rank_pattern": {attention: 2, "up_proj": 3},
    }
    assert keys_in_text_names(AdapterKeys(lora_target_modules=".*q_proj"), MODEL) == {}


def test_a_stored_adapter_may_choose_the_text_model_by_a_pattern(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"target_modules": ".*language_model.*q_proj"}')
    config = RunConfig(base_model="", adapter="lora", lora_model_dir=str(tmp_path))
    adapted = resolve(config, MODEL).spec.adaptation.ranks
    assert list(adapted) == ["model/layers/self_attn/q_proj/kernel"]


def test_an_adapters_config_uses_the_multimodal_classs_names():
    fields = {
        "modules_to_save": ["norm", "lm_head"],
        "alpha_pattern": {"model.layers.0.*q_proj": 2},
    }
    assert fields_in_wrapped_names(fields, MODEL) == {
        "modules_to_save": ["model.language_model.norm", "lm_head"],
        "alpha_pattern": {"model.language_model.layers.0.self_attn.q_proj": 2},
    }


@pytest.mark.parametrize("column", ["image", "images"])
def test_images_are_refused_without_a_processor(tmp_path, column):
    rows = write_rows(tmp_path / "seen.jsonl", [{"text": "a"}, {"text": "b", column: ["cat.png"]}])
    keys = job_keys(tmp_path, write_base(tmp_path / "base"), datasets=[{"path": rows}])
    with pytest.raises(UserError, match=rf"seen.jsonl.*'{column}'.*only images can, in chats"):
        easydel_like.train(keys)


@pytest.mark.reference
def test_an_adapter_works_as_its_card_loads_it_and_stays_out_of_the_tower(tmp_path):
    base = write_base(tmp_path / "base")
    keys = job_keys(tmp_path, **LORA, merge_lora=True, learning_rate=0.02, max_steps=2)
    easydel_like.train(keys | UNSHARDED | {"lora_modules_to_save": ["norm"]})

    snippet = re.search(
        r"```python\n(.*?)\ntokenizer =", (tmp_path / "out/README.md").read_text(), re.S
    )
    names = {}
    exec(snippet[1].replace("path/to/this/folder", str(tmp_path / "out")), names)
    adapted = names["model"].eval()
    assert not [name for name in adapted.state_dict() if "vision" in name and "default" in name]
    logits = transformers_logits(adapted)
    assert np.abs(logits - stored_logits("gemma3")).max() > 0.01

    merged = tmp_path / "out/merged"
    np.testing.assert_allclose(transformers_logits(transformers_model(merged)), logits, atol=2e-4)
    assert tensors_in(merged).keys() == tensors_in(base).keys()


@pytest.mark.reference
@pytest.mark.parametrize("of_text_class", [False, True])
def test_an_adapter_of_either_class_loads(tmp_path, messages, of_text_class):
    import peft
    import torch
    import transformers

    model = transformers_model(write_base(tmp_path / "base"))
    if of_text_class:
        text = transformers.Gemma3ForCausalLM(model.config.text_config)
        text.model = model.model.language_model
        text.lm_head = model.lm_head
        model = text
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, settings).eval()
    model.save_pretrained(tmp_path / "adapter")

    keys = UNSHARDED | {"base_model": str(tmp_path / "base")}
    easydel_like.export(tmp_path / "adapter", tmp_path / "merged", merge=True, **keys)
    logits = open_on_one_device(tmp_path / "merged").logits(IDS)[KEPT_COLUMNS]
    np.testing.assert_allclose(logits, transformers_logits(model), atol=2e-4)
    assert ("never reaches" in messages.text) != of_text_class
