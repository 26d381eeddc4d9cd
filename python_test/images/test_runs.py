"""Runs with images as users make them: from axolotl's keys, from TRL's class, and planned."""

import base64
import io
import json
import re

import numpy as np
import pytest
from PIL import Image

import easydel_like
from easydel_like.config import load_config
from easydel_like.planning.jobs import job_maker
from easydel_like.planning.plan import compile_plan
from easydel_like.trl import LoraConfig, SFTConfig, SFTTrainer
from images.seeing import CHATS, WIDE, assistant, transformers_processor, write_base
from images.store import log_probs_in_transformers, stored_log_probs
from support import LORA, figures, job_keys, run_command, tensors_in
from training.processes import on_two_hosts

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_device")]

AXOLOTL = {
    "processor_type": "AutoProcessor",
    "skip_prepare_dataset": True,
    "remove_unused_columns": False,
    "chat_template": "qwen2_vl",
    "activation_checkpointing": {"enabled": True, "reentrant": False},
    "adapter": "qlora",
    "lora_r": 4,
    "lora_alpha": 8,
    "lora_target_modules": r"model.language_model.layers.[\d]+.(mlp|self_attn).(up|q)_proj",
    "lora_dropout": 0.05,
}


def keys_for(folder, base, **keys):
    own = {"datasets": [{"data": CHATS}], "sequence_len": 128, "global_batch_size": 3}
    return job_keys(folder, base, **own | keys)


def test_a_run_resumes_reports_and_answers_with_images(tmp_path, base, messages):
    keys = keys_for(tmp_path, base, **AXOLOTL, processor_kwargs={"max_pixels": 200})
    keys |= {"save_strategy": "steps", "save_steps": 2, "eval_table_size": 1}
    result = easydel_like.train(keys, eval_max_new_tokens=4)
    assert "the vision tower is frozen" in messages.text
    adapter = tensors_in(tmp_path / "out")
    assert len(adapter) == 8 and all("language_model" in name for name in adapter)

    page = easydel_like.report(result.output_dir).read_text()
    [jpeg] = re.findall(r'<img src="data:image/jpeg;base64,([^"]+)"', page)
    assert Image.open(io.BytesIO(base64.b64decode(jpeg))).size == WIDE.size

    again = {"resume_from_checkpoint": str(tmp_path / "out/checkpoint-2"), "eval_table_size": 0}
    easydel_like.train(keys | again, output_dir=str(tmp_path / "again"))
    np.testing.assert_equal(tensors_in(tmp_path / "again"), adapter)

    WIDE.save(tmp_path / "wide.png")
    options = ("--image", tmp_path / "wide.png", "--prompt", "What?", "--max-new-tokens", 4)
    answer = json.loads(run_command("generate", tmp_path / "out", *options, "--json").stdout)
    [sample] = json.loads((tmp_path / "out/samples.json").read_text())["samples"]
    assert "<|image_pad|>×2<" in sample["prompt"]
    assert answer["text"] == sample["after"]


@pytest.mark.reference
def test_trls_trainer_takes_a_processor_and_its_export_has_the_same(tmp_path):
    import transformers

    base = write_base(tmp_path / "base", "idefics3")
    processor = transformers.AutoProcessor.from_pretrained(base)
    processor.image_processor.do_image_splitting = False
    args = SFTConfig(
        str(tmp_path / "out"),
        max_length=None,
        max_steps=1,
        assistant_only_loss=True,
        learning_rate=0.01,
        bf16=False,
    )
    lora = LoraConfig(target_modules=["q_proj", "fc1"])
    trainer = SFTTrainer(str(base), args, None, CHATS, CHATS[:], processor, peft_config=lora)
    trainer.train()
    adapted = {name.split(".")[3] for name in tensors_in(tmp_path / "out") if "q_proj" in name}
    assert adapted == {"text_model"}
    assert any("fc1" in name for name in tensors_in(tmp_path / "out"))

    easydel_like.export(tmp_path / "out", tmp_path / "merged", merge=True)
    assert not transformers_processor(tmp_path / "merged").image_processor.do_image_splitting
    expected = -log_probs_in_transformers(tmp_path / "merged").mean()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-4)


def test_a_stream_with_images_gives_the_same_loss(tmp_path, base):
    keys = keys_for(tmp_path, base, **LORA, max_steps=1)
    history = easydel_like.train(keys, datasets=[{"data": iter(CHATS * 2)}]).history
    assert figures(history)[0] == pytest.approx(-stored_log_probs("qwen3_vl").mean(), rel=1e-5)


def test_a_plan_has_the_tower_only_for_data_with_images(tmp_path, base):
    def job_for(rows):
        config = load_config(keys_for(tmp_path, base, **LORA, datasets=[{"data": rows}]))
        return job_maker(config)(config)

    assert job_for(CHATS[1:2]).arch.tower is None
    plan = compile_plan(job_for(CHATS))
    in_tower = {name: x for name, x in tensors_in(base).items() if "visual" in name}
    assert plan.tower["weights_bytes"] == sum(x.nbytes for x in in_tower.values())
    assert plan.tower["patches"] == 3 * 128 * 4
    per_token = sum(
        2 * x.size * (4 if ".blocks." in name else 1)
        for name, x in in_tower.items()
        if x.ndim == 2 and "pos_embed" not in name
    )
    assert plan.tower["matmul_flops"] == 3 * 128 * per_token
    assert "1,536 patches" in str(plan)


def test_two_hosts_train_as_one_does_though_one_has_no_image(tmp_path, base):
    """There is a row for each of the four devices, and the second host's are text."""
    WIDE.save(tmp_path / "wide.png")
    chat = {"messages": [{"role": "user", "content": "What?"}, assistant("That.")]}
    rows = [chat | {"images": [str(tmp_path / "wide.png")] * count} for count in (2, 1, 0, 0)]
    keys = keys_for(tmp_path, base, **LORA, datasets=[{"data": rows}], global_batch_size=4)
    keys |= {"max_steps": 2, "pad_to_sequence_len": True}
    first, second = on_two_hosts(tmp_path, {"run": [keys, keys]})["run"]
    expected = easydel_like.train(keys, output_dir=str(tmp_path / "alone")).history
    for outcome in (first, second):
        np.testing.assert_allclose(figures(outcome["history"]), figures(expected), rtol=1e-5)
