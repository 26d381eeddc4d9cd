"""Each case of cases/ through a packed, quantised run that is evaluated and resumed."""

import numpy as np
import pytest

import easydel_like
from families.store import CASES, write_case
from support import LORA, figures, job_keys, tensors_in, write_tokenizer


@pytest.mark.parametrize("name", CASES)
def test_a_packed_qlora_run_learns_and_resumes_bit_for_bit(tmp_path, name):
    base = write_case(tmp_path / "base", name)
    write_tokenizer(base)
    keys = job_keys(tmp_path, base, **LORA | {"adapter": "qlora"}, sample_packing=True)
    keys |= {"global_batch_size": 16, "test_datasets": keys["datasets"], "train_on_test_rows": True}
    keys |= {"save_strategy": "steps", "save_steps": 2}
    history = easydel_like.train(keys).history
    losses = figures(history)
    assert history[-1]["eval_loss"] < losses[-1] < losses[0]

    keys |= {"resume_from_checkpoint": str(tmp_path / "out/checkpoint-2")}
    easydel_like.train(keys, output_dir=str(tmp_path / "again"))
    np.testing.assert_equal(tensors_in(tmp_path / "again"), tensors_in(tmp_path / "out"))
