"""A teacher or a reference may pad its table to another size than the trained model does."""

import pytest

import easydel_like
from easydel_like import Trainer, UserError
from support import job_keys, tensors_in, write_model


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """Two models that differ only in rows that no token has."""
    folder = tmp_path_factory.mktemp("twins")
    wide = tensors_in(write_model(folder / "wide", vocab_size=280, num_hidden_layers=1))
    cut = {name: tensor[:264] for name, tensor in wide.items()}
    write_model(folder / "narrow", num_hidden_layers=1, edit=lambda tensors: tensors.update(cut))
    return folder


@pytest.mark.parametrize(("student", "teacher"), [("narrow", "wide"), ("wide", "narrow")])
def test_a_twin_has_nothing_to_teach(twins, tmp_path, student, teacher):
    keys = job_keys(tmp_path, twins / student, teacher_model=str(twins / teacher))
    assert easydel_like.evaluate(keys)["eval_loss"] == pytest.approx(0, abs=1e-6)


def test_tokens_that_a_teacher_lacks_are_refused(twins, tmp_path):
    keys = job_keys(tmp_path, twins / "wide", teacher_model=str(twins / "narrow"))
    with pytest.raises(UserError, match="teacher_model has a vocabulary of 264"):
        Trainer(keys, tokens=[f"<new{number}>" for number in range(6)])


@pytest.mark.slow
def test_a_reference_scores_samples_from_rows_that_it_lacks(twins, tmp_path):
    sampled = []

    def reward(completion_ids, **_):
        sampled.extend(token for ids in completion_ids for token in ids)
        return [0.0] * len(completion_ids)

    keys = job_keys(tmp_path, twins / "wide", ref_model=str(twins / "narrow"), rl="grpo")
    keys |= {"datasets": [{"prompt": "a"}], "reward_funcs": [reward], "rl_beta": 0.1}
    record = easydel_like.evaluate(keys, max_completion_length=12)
    assert max(sampled) >= 264
    assert 0 < record["eval_kl"] < 1
