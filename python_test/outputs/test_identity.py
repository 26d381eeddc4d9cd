import pytest

from easydel_like import load_config
from easydel_like.outputs.resume import run_identity


def identity(**keys):
    return run_identity(load_config(base_model="base", **keys), "tokens", 8, "sft")


@pytest.mark.parametrize(
    "keys",
    [
        {"max_steps": 7},
        {"sharding_array": [2, -1, 1, 1]},
        {"auto_resume_from_checkpoints": True},
        {"seed": 42},
    ],
)
def test_an_attempt_to_carry_a_run_on_is_the_same_run(keys):
    assert identity(**keys) == identity()


@pytest.mark.parametrize("keys", [{"seed": 1}, {"learning_rate": 0.1}, {"output_dir": "other"}])
def test_other_maths_or_another_folder_is_another_run(keys):
    assert identity(**keys) != identity()
