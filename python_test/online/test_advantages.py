import numpy as np
import pytest

from easydel_like import load_config
from easydel_like.methods import method_of

REWARDS = np.random.default_rng(0).normal(size=(3, 4, 2))
TOTALS = REWARDS @ [1, 0.5]


def config(rl="grpo", **keys):
    keys = {"reward_funcs": [len, len], "reward_weights": [1, 0.5], "sequence_len": 600} | keys
    return load_config(base_model="any", rl=rl, **keys)


def advantages(rewards, config, kl=None):
    return method_of(config, vocab_size=1).advantages(rewards, kl, config).values


def standard(x, axis=None):
    return (x - x.mean(axis, keepdims=True)) / (x.std(axis, ddof=1, keepdims=True) + 1e-4)


CENTRED = TOTALS - TOTALS.mean(1, keepdims=True)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, standard(TOTALS, 1)),
        ({"trl": {"scale_rewards": False}}, CENTRED),
        ({"scale_rewards": "batch"}, CENTRED / (TOTALS.std(ddof=1) + 1e-4)),
        (
            {"multi_objective_aggregation": "normalize_then_sum"},
            standard(standard(REWARDS, 1) @ [1, 0.5]),
        ),
    ],
)
def test_grpos_advantages_follow_their_formulas(keys, expected):
    np.testing.assert_allclose(advantages(REWARDS, config(**keys)), expected)


def test_a_sample_without_a_reward_stays_out_of_its_group():
    first = np.array([[1, np.nan, 3], [np.nan, 2, np.nan], [np.nan] * 3])
    rewards = np.stack([first, np.full_like(first, np.nan)], axis=-1)
    expected = [[-0.707, 0, 0.707], [0, 0, 0], [0, 0, 0]]
    np.testing.assert_allclose(advantages(rewards, config()), expected, atol=1e-3)
    got = advantages(rewards, config("rloo"), np.zeros((3, 3)))
    np.testing.assert_allclose(got, [[-2, 0, 2], [0, 0, 0], [0, 0, 0]])


def test_rloo_compares_each_clipped_and_penalised_reward_with_the_others():
    kl = np.arange(12.0).reshape(3, 4)
    totals = TOTALS.clip(-1, 0.5) - 0.05 * kl
    expected = np.array(
        [[x - np.delete(row, i).mean() for i, x in enumerate(row)] for row in totals]
    )
    keys = {"reward_clip_range": [-1, 0.5], "normalize_advantages": True}
    got = advantages(REWARDS, config("rloo", **keys), kl)
    np.testing.assert_allclose(got, standard(expected))
