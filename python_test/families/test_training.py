"""Each case of cases/ through a packed, quantised run."""

import numpy as np
import pytest

import easydel_like
from families.store import CASES, write_case
from support import LORA, figures, job_keys, tensors_in, write_tokenizer

# Another case trains the same layers as each of these.
REPEATS = {
    *("gemma4", "gemma4_unified", "mistral3", "qwen3_5", "qwen3_5_moe"),
    *("qwen4", "qwen4_text", "qwen4_moe", "qwen4_exp", "qwen4_exp_text", "deepseek_v32"),
}


def keys_for(folder, name):
    base = write_case(folder / "base", name)
    write_tokenizer(base)
    qlora = LORA | {"adapter": "qlora"}
    return job_keys(folder, base, **qlora, sample_packing=True, global_batch_size=16)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(CASES) - REPEATS))
def test_a_packed_qlora_run_learns(tmp_path, name):
    keys = keys_for(tmp_path, name)
    if name == "seed_oss":  # its dropout would hide so small a gain
        keys["overrides_of_model_config"] = {"attention_dropout": 0.0, "residual_dropout": 0.0}
    first, second, third = figures(easydel_like.train(keys).history)
    assert third < second < first


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CASES)
def test_it_is_evaluated_and_resumes_bit_for_bit(tmp_path, name):
    keys = keys_for(tmp_path, name)
    keys |= {"test_datasets": keys["datasets"], "train_on_test_rows": True}
    keys |= {"save_strategy": "steps", "save_steps": 2}
    history = easydel_like.train(keys).history
    assert history[-1]["eval_loss"] < figures(history)[-1]

    keys |= {"resume_from_checkpoint": str(tmp_path / "out/checkpoint-2")}
    easydel_like.train(keys, output_dir=str(tmp_path / "again"))
    np.testing.assert_equal(tensors_in(tmp_path / "again"), tensors_in(tmp_path / "out"))
