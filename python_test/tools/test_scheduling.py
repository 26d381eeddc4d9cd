"""Rows that wait for a reply, against a model that reads each whole sequence afresh."""

from unittest import mock

import jax
import numpy as np
import pytest

from easydel_like import Sampling
from easydel_like.sampling.sampler import Sampler, SamplerSize
from families.one_device import open_on_one_device
from families.store import write_case

PROMPTS = [[1, 2, 3]] * 3 + [[4] * 9] + [[5, 6]] * 2  # two groups of three
STOPS = range(60)
BUDGET = 40


class Echo:
    """Replies to each turn, after as many looks as `delay` gives for its sample."""

    def __init__(self, delay):
        self.delay, self.waiting, self.spans = delay, {}, {}

    def hears(self, sample, completion):
        if completion.has_stopped and len(completion.ids) <= BUDGET - 3:
            self.waiting[sample] = [self.delay(sample), len(completion.ids)]
        return sample in self.waiting

    def replies(self, is_idle):
        for each in self.waiting.values():
            each[0] -= 1
        ready = [sample for sample, (looks, _) in self.waiting.items() if looks < 0]
        for sample in ready:
            start = self.waiting.pop(sample)[1]
            self.spans.setdefault(sample, []).extend(range(start, start + 3))
        return {sample: [7, 100 + sample, 8] for sample in ready}  # two of them are stop tokens


@pytest.mark.slow
@pytest.mark.parametrize("name", ["olmo3", "qwen3_5_text"])  # a window, and a recurrence
def test_a_row_goes_on_from_its_cache_whenever_its_reply_comes(tmp_path, name):
    opened = open_on_one_device(write_case(tmp_path / "base", name))
    size = SamplerSize(2, 9, samples=3, rows=4, has_turns=True)
    mesh = opened.model.mesh_of(opened.params)
    sampler = Sampler.of(opened.model, mesh, Sampling(BUDGET, temperature=1.0), size, STOPS)
    echo = Echo(lambda sample: 0)
    with mock.patch.dict(vars(sampler.programs), prefill=mock.Mock(wraps=sampler.programs.prefill)):
        completions = sampler.complete(opened.params, PROMPTS, [0], echo)
        read = [call.args[2].mask.sum() for call in sampler.programs.prefill.call_args_list]
    assert sum(read) == 2 + 8 + 1  # each different prompt once, and nothing after a reply

    pairs = zip(PROMPTS, completions, strict=True)
    ids = np.array([(prompt + x.ids + [0] * BUDGET)[: 9 + BUDGET] for prompt, x in pairs])
    every = np.asarray(jax.nn.log_softmax(opened.logits(ids)))
    for sample, (prompt, completion) in enumerate(zip(PROMPTS, completions, strict=True)):
        given = echo.spans[sample]
        assert [completion.ids[x] for x in given] == [7, 100 + sample, 8] * (len(given) // 3)
        expected = every[sample, np.arange(len(completion.ids)) + len(prompt) - 1, completion.ids]
        expected[given] = 0
        np.testing.assert_allclose(completion.log_probs, expected, atol=2e-4)

    assert sampler.complete(opened.params, PROMPTS, [0], Echo(lambda n: 7 * n % 5)) == completions
