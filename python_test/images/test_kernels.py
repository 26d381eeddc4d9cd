"""Images on other meshes and kernels, and lowered for a TPU."""

import numpy as np
import pytest

from easydel_like.models.config import config_from_dict
from images.seeing import FAMILIES, config_of, write_base
from images.store import stored_log_probs
from images.test_towers import log_probs
from planning.test_tpu_lowering import FLASH, V4, job_of, kernels_of_step
from support import LORA

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("gemma3", {"sharding_array": [1, 2, 2, 2], "attn_mechanism": "ring"}),
        ("gemma4", {"sharding_array": [8, 1, 1, 1], "attn_mechanism": "splash"}),
        ("qwen2_5_vl", {"sharding_array": [2, 2, 1, 2], "kernels": "pallas"}),
    ],
)
def test_no_mesh_or_kernel_changes_the_result(tmp_path, name, keys):
    got = log_probs(write_base(tmp_path / "base", name), **LORA, **keys)
    np.testing.assert_allclose(got, stored_log_probs(name), atol=2e-4)


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"smolvlm", "qwen3_5_moe"}))
def test_a_step_that_trains_the_tower_lowers_for_a_tpu(name):
    job = job_of(config_from_dict(config_of(name)), load_vision_tower=True)
    assert job.spec.trains_tower
    assert kernels_of_step(V4, job) >= FLASH
