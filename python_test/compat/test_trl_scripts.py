"""What TRL's scripts import beside the trainers, and those scripts themselves."""

import dataclasses
import importlib.util
import json
import os
import re
import runpy
import sys
import types
from functools import partial
from pathlib import Path

import pytest

from easydel_like import UserError, trl
from easydel_like.reporting.metrics_file import read_metrics
from easydel_like.trl import (
    DatasetMixtureConfig,
    DPOConfig,
    LoraConfig,
    ModelConfig,
    ScriptArguments,
    SFTConfig,
    SFTTrainer,
    TrlParser,
    get_dataset,
    get_peft_config,
    get_quantization_config,
)
from easydel_like.trl.experimental import cpo, gkd, orpo
from hub.test_uploads import hub  # noqa: F401
from hub.test_uploads import pytestmark as needs_httpx
from support import figures, token_rows, write_model, write_rows

CONFIGS = [
    value
    for module in (trl, cpo, gkd, orpo)
    for name in module.__all__
    if hasattr(value := getattr(module, name), "output_dir")
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return str(write_model(tmp_path_factory.mktemp("scripts") / "base"))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")


def parse(kind, *words):
    from transformers import HfArgumentParser

    [parsed] = HfArgumentParser(kind).parse_args_into_dataclasses(list(words))
    return parsed


@pytest.mark.parametrize("kind", CONFIGS, ids=lambda kind: kind.__name__)
def test_transformers_parser_keeps_every_default_and_can_read_every_field(kind):
    assert parse(kind).to_dict() == kind().to_dict()
    parser = TrlParser(kind)
    assert "--learning_rate" in parser.format_help()
    readers = {action.dest: action.type for action in parser._actions if action.type}
    plain = (int, float, str)
    odd = [name for name, read in readers.items() if isinstance(read, type) and read not in plain]
    odd += [name for name, read in readers.items() if hasattr(read, "__origin__")]
    assert odd == [], "give these fields the default flag()"


def test_flags_mean_what_the_keywords_do():
    line = """
        --output_dir out --bf16 --gradient_checkpointing false --no_remove_unused_columns --tf32
        --loss_type sigmoid sft --loss_weights 1 0.5 --report_to none --sharding_array 1 -1 2 1
        --model_init_kwargs {"dtype":"bfloat16"} --dataset-num-proc 4 --max_seq_length 64
        --eval_strategy no --expert_parallel auto
    """
    expected = DPOConfig(
        "out",
        bf16=True,
        gradient_checkpointing=False,
        remove_unused_columns=False,
        tf32=True,
        loss_type=["sigmoid", "sft"],
        loss_weights=[1, 0.5],
        sharding_array=[1, -1, 2, 1],
        model_init_kwargs={"dtype": "bfloat16"},
        dataset_num_proc=4,
        max_seq_length=64,
        expert_parallel="auto",
    )
    assert parse(DPOConfig, *line.split()).to_dict() == expected.to_dict()


def test_a_flag_overrules_the_file_and_no_key_is_dropped_in_silence(monkeypatch, messages):
    @dataclasses.dataclass
    class Own:
        needed: int

    monkeypatch.setenv("FROM_THE_FILE", "unset")
    text = "env: {FROM_THE_FILE: 1}\nneeded: 3\nlearning_rate: 1e-4\nseed: 1\npakcing: true"
    Path("job.yaml").write_text(text)
    words = ["--config", "job.yaml", "--seed", "2"]
    parse = TrlParser((Own, SFTConfig)).parse_args_and_config
    own, args = parse(words, fail_with_unknown_args=False)
    assert (own.needed, args.learning_rate, args.seed) == (3, 1e-4, 2)
    assert os.environ["FROM_THE_FILE"] == "1"
    assert "'pakcing' is unused. Did you mean 'packing'" in messages.text
    with pytest.raises(UserError, match=r"(?s)unknown key 'pakcing'.*--sede.*'seed'"):
        parse([*words, "--sede=2"])
    *_, of_file, of_flags = parse([*words, "--odd", "5"], True, separate_remaining_strings=True)
    assert (of_file, of_flags) == (["--pakcing", "True"], ["--odd", "5"])


@pytest.mark.parametrize(
    ("words", "targets"),
    [
        ("all-linear", "all-linear"),
        ("q_proj", ["q_proj"]),
        (".*_proj", ".*_proj"),
        ("a b", ["a", "b"]),
    ],
)
def test_a_model_config_describes_the_adapter(words, targets, messages):
    flags = f"--use_peft --load_in_4bit --use_bnb_nested_quant --lora_target_modules {words}"
    model_args = parse(ModelConfig, *flags.split())
    lora = get_peft_config(model_args)
    assert (lora.r, lora.lora_alpha, lora.lora_dropout, lora.target_modules) == (
        16,
        32,
        0.05,
        targets,
    )
    assert get_quantization_config(model_args) == {"load_in_4bit": True}
    assert get_peft_config(ModelConfig(lora_r=4)) is get_quantization_config(ModelConfig()) is None
    assert not ScriptArguments(ignore_bias_buffers=True).ignore_bias_buffers
    for name in ("use_bnb_nested_quant", "lora_r (use_peft is off)", "ignore_bias_buffers"):
        assert f"No effect here: {name}" in messages.text


def entry(name, count, **fields):
    path = write_rows(f"{name}.jsonl", [{"text": f"{name}{n}", "id": n} for n in range(count)])
    return {"path": "json", "data_files": path, "columns": ["text"], **fields}


def test_a_mixture_keeps_its_shares_and_always_holds_out_the_same_rows():
    entries = [entry("a", 6, fraction=3), entry("b", 9, fraction=1)]
    rows = get_dataset(DatasetMixtureConfig(entries))["train"]
    assert rows.to_dict() == {"text": ["a0", "a1", "a2", "a3", "a4", "a5", "b0", "b1"]}
    first, second = (get_dataset(DatasetMixtureConfig(entries, test_split_size=3.0)) for _ in "12")
    assert (len(first["train"]), len(first["test"])) == (5, 3)
    assert first["test"].to_dict() == second["test"].to_dict()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "is empty"),
        ({"datasets": ["a"]}, "with a `path`"),
        ({"datasets": [{"path": "a", "splti": "b"}]}, "Did you mean 'split'"),
        ({"datasets": [{"path": "a", "fraction": 1}, {"path": "b"}]}, "every one a fraction"),
        ({"datasets": [{"path": "a"}], "streaming": True, "test_split_size": 0.1}, "streaming"),
    ],
)
def test_a_wrong_mixture_is_refused_before_anything_loads(fields, message):
    with pytest.raises(UserError, match=message):
        get_dataset(DatasetMixtureConfig(**fields))


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("PPOTrainer", "The trainers here are .*DPOTrainer.*TrainingObjective"),
        ("ORPOTrainer", "Import it from easydel_like.trl.experimental.orpo"),
        ("pack_dataset", "packing=True"),
        ("get_datset", "Did you mean 'get_dataset'"),
    ],
)
def test_another_name_is_refused_with_a_remedy(name, remedy):
    for package in ("easydel_like.trl", "easydel_like.trl.experimental"):
        with pytest.raises(ImportError, match=remedy):
            exec(f"from {package} import {name}")
    with pytest.raises(UserError, match=remedy):
        getattr(trl, name)
    assert not hasattr(trl, name)


def test_the_accelerator_prints_on_the_first_host_and_what_is_missing_has_a_remedy(
    base, capsys, monkeypatch
):
    trainer = SFTTrainer(base, train_dataset=token_rows())
    accelerator = trainer.accelerator
    with accelerator.main_process_first():
        accelerator.print("first", accelerator.is_main_process, accelerator.num_processes)
    monkeypatch.setattr("jax.process_index", lambda: 1)
    accelerator.print("second")
    assert not accelerator.is_main_process
    assert capsys.readouterr().out == "first True 1\n"
    for owner, name, remedy in [
        (trainer, "predict", "evaluate"),
        (trainer.model, "named_parameters", "unfrozen_parameters"),
        (trainer.args, "world_size", "trainer.accelerator"),
        (accelerator, "gather", "multihost_utils"),
    ]:
        with pytest.raises(UserError, match=remedy):
            getattr(owner, name)


@needs_httpx
@pytest.mark.slow
def test_train_checks_the_hub_token_first_and_uploads_privately(base, hub, monkeypatch):  # noqa: F811
    monkeypatch.setenv("HF_TOKEN", "stale")
    args = SFTConfig("out", max_steps=1, max_length=32, save_strategy="no", push_to_hub=True)
    make = partial(SFTTrainer, base, args, train_dataset=token_rows(), peft_config=LoraConfig())
    with pytest.raises(UserError, match="does not accept the token"):
        make().train()
    with pytest.raises(UserError, match="main branch"):
        make(hub_revision="dev").train()
    assert not Path("out").exists()

    args.hub_token = "good"
    trainer = make()
    trainer.train()
    assert (hub.name, hub.private) == ("ada/out", True)
    assert "adapter_model.safetensors" in hub.files
    assert os.environ["HF_TOKEN"] == "stale"
    assert "good" not in f"{args} {args.to_dict()} {Path('out/run.json').read_text()}"

    hub.private = False
    hub.files.clear()
    with pytest.raises(UserError, match="is public"):
        trainer.push_to_hub()
    assert trainer.push_to_hub(private=False).endswith("/ada/out")
    assert trainer.hub_model_id == "ada/out"
    assert "adapter_model.safetensors" in hub.files


def test_advice_for_a_peft_model_does_not_name_its_base():
    model = types.SimpleNamespace(name_or_path="org/base", peft_config={"default": object()})
    with pytest.raises(UserError, match="the adapter's folder") as caught:
        SFTTrainer(model, train_dataset=token_rows())
    assert "org/base" not in str(caught.value)


@pytest.mark.reference
def test_the_script_arguments_have_trls_fields_and_defaults():
    from trl.scripts import utils
    from trl.trainer import model_config

    def defaults(kind):
        return [(field.name, field.default) for field in dataclasses.fields(kind)]

    assert defaults(ModelConfig) == defaults(model_config.ModelConfig)
    for name in ("ScriptArguments", "DatasetMixtureConfig", "DatasetConfig"):
        assert defaults(getattr(trl, name)) == defaults(getattr(utils, name))


def run_trls_script(name, monkeypatch, words):
    """Runs a script from TRL's package, with only its imports changed."""
    folder = Path(importlib.util.find_spec("trl").origin).parent
    text = (folder / "scripts" / name).read_text()
    text = re.sub(r"\bfrom trl\b", "from easydel_like.trl", text)
    text = re.sub(r"from accelerate\.logging import", "from logging import getLogger as", text)
    Path(name).write_text(text)
    monkeypatch.setattr(sys, "argv", [name, *words.split()])
    runpy.run_path(name, run_name="__main__")


SHORT = "--output_dir out --max_steps 3 --logging_steps 1 --per_device_train_batch_size 1"


@needs_httpx
@pytest.mark.reference
def test_trls_sft_script_runs(base, hub, monkeypatch, capsys):  # noqa: F811
    Path("data").mkdir()
    for split in ("train", "test"):
        write_rows(f"data/{split}.jsonl", [{"text": f"{n} + {n} = {2 * n}"} for n in range(8)])
    words = f"""
        {SHORT} --model_name_or_path {base} --dataset_name data --learning_rate 1e-2
        --max_length 32 --warmup_steps 0 --eval_strategy steps --eval_steps 3 --save_strategy no
        --use_peft --lora_r 2 --lora_target_modules all-linear --push_to_hub --hub_model_id tuned
    """
    run_trls_script("sft.py", monkeypatch, words)
    history = read_metrics(Path("out"))
    assert figures(history)[-1] < figures(history)[0]
    assert "eval_loss" in history[-1]
    assert json.loads(Path("out/adapter_config.json").read_text())["r"] == 2
    assert hub.files["adapter_config.json"] == Path("out/adapter_config.json").read_bytes()
    assert "/ada/tuned" in capsys.readouterr().out  # from trainer.hub_model_id


@pytest.mark.reference
def test_trls_dpo_script_runs_from_a_config_file(base, monkeypatch):
    pairs = [{"prompt": f"{n}?", "chosen": " yes", "rejected": " no"} for n in range(8)]
    mixture = [{"path": "json", "data_files": write_rows("pairs.jsonl", pairs)}]
    keys = {
        "model_name_or_path": base,
        "datasets": mixture,
        "max_length": 32,
        "save_strategy": "no",
    }
    Path("job.yaml").write_text(json.dumps(keys))
    run_trls_script("dpo.py", monkeypatch, f"{SHORT} --config job.yaml --learning_rate 1e-3")
    first, *_, last = figures(read_metrics(Path("out")))
    assert first == pytest.approx(0.6931, abs=1e-3)  # log 2, while the model is its reference
    assert last < first
    assert Path("out/model.safetensors").exists()
