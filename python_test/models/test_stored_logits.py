"""Every family against logits that transformers computed."""

import numpy as np
import pytest

import easydel_like
from models.stored_logits import (
    CASES,
    FILE,
    IDS,
    KEPT_COLUMNS,
    logits_from_transformers,
    write_case,
)

STORED = np.load(FILE)


@pytest.mark.parametrize("name", CASES)
def test_logits_equal_those_of_transformers(tmp_path, name):
    folder = write_case(tmp_path / "model", name)
    model, params = easydel_like.AutoEasyDelModelForCausalLM.from_pretrained(
        str(folder), dtype="float32", param_dtype="float32", sharding_axis_dims=(-1, 1, 1, 1)
    )
    logits = np.asarray(model(IDS, params=params).logits)
    np.testing.assert_allclose(logits[KEPT_COLUMNS], STORED[name], atol=2e-4)


@pytest.mark.reference
@pytest.mark.parametrize("name", CASES)
def test_transformers_still_gives_the_stored_logits(name):
    np.testing.assert_allclose(logits_from_transformers(name), STORED[name], atol=2e-5)
