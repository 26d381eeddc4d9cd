"""An adapter knows the base that it was trained on."""

import shutil
from pathlib import Path

import pytest

import easydel_like
from easydel_like import UserError
from support import LORA, job_keys, tensors_in, write_model

FIRST_RELEASE = Path(__file__).parent.parent / "releases/0.1.0"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """An adapter, and another base of its own base's shape."""
    folder = tmp_path_factory.mktemp("bases")
    easydel_like.Trainer(job_keys(folder, **LORA)).save()
    easydel_like.export(folder / "out", folder / "copy")
    write_model(folder / "other", seed=1)
    return folder


@pytest.mark.parametrize("adapter", ["out", "copy"])
def test_a_merge_into_another_base_is_refused_unless_it_is_meant(folder, tmp_path, adapter):
    other = str(folder / "other")
    with pytest.raises(UserError, match=r"not the one that .* was trained on.*--allow-other-base"):
        easydel_like.export(folder / adapter, tmp_path, merge=True, base_model=other)
    assert not tensors_in(tmp_path)
    easydel_like.export(
        folder / adapter, tmp_path, merge=True, base_model=other, allow_other_base=True
    )
    assert (tensors_in(tmp_path)["lm_head.weight"] == tensors_in(other)["lm_head.weight"]).all()


def test_using_it_on_another_base_is_warned_of(folder, messages):
    easydel_like.generate(folder / "out", "a", base_model=str(folder / "other"), max_new_tokens=1)
    assert "The adapter may not suit it" in messages.text


def test_its_own_base_is_refused_once_that_has_changed(tmp_path):
    easydel_like.Trainer(job_keys(tmp_path, **LORA)).save()
    shutil.rmtree(tmp_path / "base")
    write_model(tmp_path / "base", seed=1)
    with pytest.raises(UserError, match="not the one"):
        easydel_like.load_model(tmp_path / "out")


def test_a_run_of_the_first_release_knows_its_base_from_its_checkpoints(tmp_path):
    run = shutil.copytree(FIRST_RELEASE / "lora", tmp_path / "run")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    other = write_model(tmp_path / "other", seed=1, num_key_value_heads=1, **sizes)
    with pytest.raises(UserError, match="not the one"):
        easydel_like.export(run, tmp_path / "wrong", merge=True, base_model=str(other))
    easydel_like.export(run, tmp_path / "right", merge=True, base_model=str(FIRST_RELEASE / "base"))
    assert tensors_in(tmp_path / "right")
