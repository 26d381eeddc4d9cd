"""Each family that reads images, against transformers."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import easydel_like
from easydel_like import Learner, Sampling
from families.store import transformers_model
from images.seeing import (
    CHATS,
    FAMILIES,
    PROMPTS,
    torch_log_probs,
    transformers_processor,
    write_base,
)
from images.store import log_probs_in_transformers, stored_log_probs
from support import LORA, figures, job_keys, tensors_in

SHARE_A_TOWER = ("qwen3_vl_moe", "qwen3_5_moe", "qwen4_moe", "smolvlm")
NEW_TOKENS = 6


def learner_of(base, **keys):
    return Learner(base_model=str(base), load_vision_tower=True, sequence_len=256, **keys)


def log_probs(base, **keys):
    return np.concatenate(learner_of(base, **keys).log_probs(CHATS))


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.slow] * (x in SHARE_A_TOWER)) for x in FAMILIES],
)
def test_packed_rows_have_the_log_probs_of_transformers(tmp_path, one_device, name):
    got = log_probs(write_base(tmp_path / "base", name), **LORA)
    np.testing.assert_allclose(got, stored_log_probs(name), atol=2e-4)


@pytest.mark.reference
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl_moe", "qwen4_moe", "gemma4"])
def test_samples_have_the_log_probs_of_transformers(tmp_path, one_device, name):
    base = write_base(tmp_path / "base", name)
    model, processor = transformers_model(base), transformers_processor(base)
    answers = easydel_like.sample(base, PROMPTS, Sampling(NEW_TOKENS, temperature=1.0))
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        expected = torch_log_probs(model, processor, prompt, answer.ids).detach()
        np.testing.assert_allclose(answer.log_probs, expected, atol=2e-4)


@pytest.mark.reference
@pytest.mark.parametrize("name", ["qwen2_5_vl", "gemma3"])
def test_a_trained_tower_is_exported_with_its_processor(tmp_path, one_device, name):
    base = write_base(tmp_path / "base", name)
    keys = job_keys(tmp_path, base, datasets=[{"data": CHATS}], sequence_len=256, max_steps=2)
    trainer = easydel_like.Trainer(keys, sample_packing=True, global_batch_size=1)
    first, _ = figures(trainer.train().history)
    assert first == pytest.approx(-stored_log_probs(name).mean(), rel=1e-5)

    before, after = (transformers_model(x).state_dict() for x in (base, tmp_path / "out"))
    assert [key for key in before if before[key].equal(after[key])] == []
    loss = easydel_like.evaluate(keys, base_model=keys["output_dir"])["eval_loss"]
    assert -log_probs_in_transformers(tmp_path / "out").mean() == pytest.approx(loss, rel=1e-5)


@pytest.mark.slow
def test_experts_that_are_stored_with_their_inputs_first_are_read_and_exported_so(
    tmp_path, one_device
):
    base = write_base(tmp_path / "base", "qwen3_vl_moe")
    tensors = {
        name: x.mT.copy() if "experts" in name else x for name, x in tensors_in(base).items()
    }
    save_file(tensors, base / "model.safetensors")
    np.testing.assert_allclose(log_probs(base, **LORA), stored_log_probs("qwen3_vl_moe"), atol=2e-4)
    easydel_like.export(base, tmp_path / "out")
    np.testing.assert_equal(tensors_in(tmp_path / "out"), tensors)
