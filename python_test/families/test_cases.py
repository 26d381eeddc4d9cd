"""Each case of cases/ against transformers: logits, cached decoding and exports."""

import jax
import numpy as np
import pytest

import easydel_like
from easydel_like.hub.files import ModelFiles
from easydel_like.sampling.choosing import Sampling
from easydel_like.sampling.sampler import Sampler, SamplerSize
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
from support import tensors_in

PROMPTS = [IDS[0, :19].tolist(), IDS[0, 30:33].tolist()]  # one is padded far more than the other
NEW_TOKENS = 8


@pytest.mark.parametrize("name", CASES)
def test_logits_equal_those_of_transformers_with_a_cache_and_without(tmp_path, name):
    opened = open_on_one_device(write_case(tmp_path / "base", name))
    np.testing.assert_allclose(opened.logits(IDS)[KEPT_COLUMNS], stored_logits(name), atol=2e-4)

    model, params = opened
    size = SamplerSize(len(PROMPTS), max(map(len, PROMPTS)))
    sampler = Sampler.of(model, model.mesh_of(params), Sampling(NEW_TOKENS), size)
    for prompt, answer in zip(PROMPTS, sampler(params, PROMPTS), strict=True):
        whole = np.resize([*prompt, *answer.ids], IDS.shape)  # the shape that is compiled
        logits = opened.logits(whole)[0, len(prompt) - 1 :][:NEW_TOKENS]
        assert answer.ids == logits.argmax(-1).tolist()
        np.testing.assert_allclose(answer.log_probs, jax.nn.log_softmax(logits).max(-1), atol=2e-4)


@pytest.mark.reference
@pytest.mark.parametrize("name", CASES)
def test_defaults_and_export_agree_with_transformers(tmp_path, name):
    base = write_case(tmp_path / "base", name)
    theirs = transformers_model(base)
    expected = transformers_logits(theirs)
    np.testing.assert_allclose(expected, stored_logits(name), atol=1e-4)

    by_our_defaults = ModelFiles(base).model_config().architecture()
    theirs.config.save_pretrained(base)  # every field, in today's spelling
    assert ModelFiles(base).model_config().architecture() == by_our_defaults

    easydel_like.export(base, tmp_path / "out", sharding_array=[-1, 1, 1, 1])
    exported = transformers_model(tmp_path / "out")
    assert type(exported) is type(theirs)
    np.testing.assert_array_equal(transformers_logits(exported), expected)
    np.testing.assert_equal(tensors_in(tmp_path / "out"), tensors_in(base))
