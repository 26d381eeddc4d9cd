"""Each case of cases/ against transformers: logits, greedy generation and exports."""

import numpy as np
import pytest

import easydel_like
from families.one_device import open_on_one_device
from families.store import (
    CASES,
    IDS,
    KEPT_COLUMNS,
    stored_logits,
    transformers_logits,
    transformers_model,
    write_case,
)
from support import greedy_ids, tensors_in

PROMPTS = [IDS[0, :19].tolist(), IDS[0, 30:33].tolist()]  # one is padded far more than the other
NEW_TOKENS = 8


@pytest.mark.parametrize("name", CASES)
def test_logits_equal_those_of_transformers(tmp_path, name):
    logits = open_on_one_device(write_case(tmp_path / "base", name)).logits(IDS)
    np.testing.assert_allclose(logits[KEPT_COLUMNS], stored_logits(name), atol=2e-4)


def greedy_continuation(model, prompt):
    """Uses no cache and no padding, so it shares neither with the code that it checks."""
    import torch

    ids = list(prompt)
    with torch.no_grad():
        for _ in range(NEW_TOKENS):
            ids.append(int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
    return ids[len(prompt) :]


@pytest.mark.reference
@pytest.mark.parametrize("name", CASES)
def test_generation_and_export_agree_with_transformers(tmp_path, name):
    base = write_case(tmp_path / "base", name)
    theirs = transformers_model(base)
    expected = transformers_logits(theirs)
    np.testing.assert_allclose(expected, stored_logits(name), atol=1e-4)

    theirs.config.save_pretrained(base)  # every field, in today's spelling
    model, params = open_on_one_device(base)
    generated = greedy_ids(model, params, PROMPTS, NEW_TOKENS)
    assert generated == [greedy_continuation(theirs, prompt) for prompt in PROMPTS]

    easydel_like.export(base, tmp_path / "out", sharding_array=[-1, 1, 1, 1])
    exported = transformers_model(tmp_path / "out")
    assert type(exported) is type(theirs)
    np.testing.assert_array_equal(transformers_logits(exported), expected)
    np.testing.assert_equal(tensors_in(tmp_path / "out"), tensors_in(base))
