"""Decoding from a CPU's own copy of the weights, against a whole forward pass."""

import dataclasses
from unittest import mock

import jax
import numpy as np
import pytest

from easydel_core import rapture
from easydel_like.sampling import cpu_weights, programs
from easydel_like.sampling.choosing import Sampling
from easydel_like.sampling.sampler import Sampler, SamplerSize
from families.one_device import open_on_one_device
from families.store import IDS, write_case

PROMPT = IDS[0, :9].tolist()
STEPS = cpu_weights.LEAST_STEPS
SIZE = SamplerSize(1, len(PROMPT), samples=cpu_weights.LEAST_ROWS)


@pytest.fixture(autouse=True)
def any_model_is_large_enough(monkeypatch):
    monkeypatch.setattr(cpu_weights, "LEAST_BYTES", 0)
    monkeypatch.setattr(cpu_weights, "has_room_for", lambda _: True)


@pytest.mark.parametrize(("name", "adapted"), [("lfm3", "q_proj"), ("glm_moe_dsa", "kv_b_proj")])
def test_adapted_stacks_give_the_same_log_probs(tmp_path, monkeypatch, name, adapted):
    """The first has a tied head, and the second multiplies its cache by a kernel itself."""
    model, params = open_on_one_device(write_case(tmp_path / "base", name))
    params = rapture(params, [adapted], jax.random.key(0), rank=2, alpha=2)
    params = jax.tree.map(lambda x: x + 0.02, params)  # so that the adapters are not zero
    monkeypatch.setattr(cpu_weights, "by_layer", mock.Mock(wraps=cpu_weights.by_layer))
    programs.reused.cache_clear()
    sampler = Sampler.of(model, model.mesh_of(params), Sampling(STEPS), SIZE)
    answer = sampler(params, [PROMPT])[-1]

    cpu_weights.by_layer.assert_called()
    logits = model([PROMPT + answer.ids], params=params).logits[0, len(PROMPT) - 1 : -1]
    np.testing.assert_allclose(answer.log_probs, jax.nn.log_softmax(logits).max(-1), atol=2e-4)


def test_short_calls_make_no_copy(tmp_path):
    model, params = open_on_one_device(write_case(tmp_path / "base", "lfm3"))

    def copies(sampling, **size):
        sized = dataclasses.replace(SIZE, **size)
        return Sampler.of(model, model.mesh_of(params), sampling, sized).programs.copies_weights

    assert copies(Sampling(STEPS))
    assert not copies(Sampling(STEPS - 1))
    assert not copies(Sampling(STEPS), samples=1)
    assert not copies(Sampling(STEPS, stop="Question:"))
    assert not copies(Sampling(STEPS), has_turns=True)
