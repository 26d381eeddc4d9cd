"""A folder describes its model. It grants no permission, names no destination and runs no code."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

import easydel_like
from easydel_like import UserError
from easydel_like.outputs.opening import open_model
from easydel_like.outputs.result_keys import what_to_measure

RELEASE = Path(__file__).parent.parent / "releases/0.2.0"
DATA = {"datasets": "chats.jsonl"}
PLANTED = {
    "trust_remote_code": True,
    "hub_model_id": "someone/else",
    "push_to_hub": True,
    "hub_private_repo": False,
    "use_wandb": True,
    "output_dir": "elsewhere",
    "overwrite_output_dir": True,
    "dataset_prepared_path": "elsewhere",
    "tokenizer_config": "elsewhere",
}


@pytest.fixture(autouse=True)
def release(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "release"))


def edit(name, **changes):
    """Changes the mappings in a stored file, and gives a manifest its new digest."""
    content = json.loads(Path(name).read_text())
    for key, change in changes.items():
        content[key] |= change
    if content.pop("digest", None):
        content["digest"] = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    Path(name).write_text(json.dumps(content))


@pytest.mark.parametrize("source", ["sft", "sft/checkpoint-2"])
def test_only_what_describes_the_model_is_restored(source):
    for name in ("easydel_like.json", "run.json", "checkpoint-2/checkpoint.json"):
        edit(f"sft/{name}", config=PLANTED | {"load_in_8bit": True})
    going_on = easydel_like.Trainer(base_model="base", adapter="lora", lora_model_dir="sft", **DATA)
    configs = [
        open_model(source, base_model="base").assembly.config,
        what_to_measure(source, {"base_model": "base"}).config,
        going_on.config,
    ]
    for config in configs:
        assert config.load_in_8bit
        assert not [key for key, value in PLANTED.items() if getattr(config, key) == value]


@pytest.mark.parametrize(
    ("key", "planted"),
    [
        ("reward_funcs", ["planted.f"]),
        ("datasets", [{"path": "prompts.jsonl", "transform": "planted.f"}]),
        ("datasets", [{"path": "prompts.jsonl", "type": "planted.f"}]),
        ("eval_tasks", [{"path": "prompts.jsonl", "function": "planted.f"}]),
    ],
)
def test_a_function_that_a_folder_names_is_not_imported(key, planted):
    Path("planted.py").write_text("open('imported', 'w').close()")
    edit("grpo/run.json", config={key: planted})
    own = {} if key == "reward_funcs" else {"reward_funcs": [len]}
    with pytest.raises(UserError, match=f"planted.f, and a folder cannot choose code.*Give {key}"):
        easydel_like.evaluate("grpo", base_model="base", **own)
    assert not Path("imported").exists()


def test_a_checkpoint_cannot_name_a_file_outside_itself():
    digest = hashlib.sha256(Path("chats.jsonl").read_bytes()).hexdigest()
    edit("sft/checkpoint-2/checkpoint.json", assets={"../../../chats.jsonl": digest})
    with pytest.raises(UserError, match="lies outside it"):
        open_model("sft/checkpoint-2", base_model="base")


def test_a_run_is_measured_by_its_own_rules_and_date():
    edit("sft/run.json", config={"chat_template_date": "2025-06-30"})
    job = {"base_model": "base", "lora_model_dir": "sft"}
    for config in (what_to_measure("sft", {}).config, what_to_measure(job, {}).config):
        assert (config.data_version, str(config.chat_template_date)) == (1, "2025-06-30")
