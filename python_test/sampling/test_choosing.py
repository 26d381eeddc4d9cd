import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from easydel_like import Sampling, UserError
from easydel_like.sampling.choosing import choose, filtered

SHARES = np.array([0.5, 0.3, 0.15, 0.05])


def kept_by_sorting(scores, top_k, top_p, min_p):
    order = np.argsort(-scores)[: top_k or None]
    shares = np.exp(scores[order] - scores.max())
    shares /= shares.sum()
    return set(order[(shares.cumsum() - shares < top_p) & (shares >= min_p * shares[0])])


@settings(max_examples=8)
@given(st.sampled_from([0, 1, 7, 99]), st.sampled_from([1, 0.9, 0.3]), st.sampled_from([0, 0.1]))
def test_the_filters_keep_what_sorting_would(top_k, top_p, min_p):
    rng = np.random.default_rng(top_k)
    scores = (rng.normal(size=(6, 50)) * 2 + [[-40], [-1], [0], [0], [1], [40]]).astype("float32")
    got = np.asarray(filtered(Sampling(1, 1.0, top_k, top_p, min_p), scores))
    for row, original in zip(got, scores, strict=True):
        assert set(np.flatnonzero(row == original)) == kept_by_sorting(
            original, top_k, top_p, min_p
        )


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(temperature=1), [0.5, 0.3, 0.15, 0.05]),
        (Sampling(temperature=1, top_p=0.85), [10 / 19, 6 / 19, 3 / 19, 0]),
        (Sampling(temperature=0.5), np.array([100, 36, 9, 1]) / 146),
        (Sampling(temperature=1, repetition_penalty=2), np.array([25, 30, 15, 5]) / 75),
    ],
)
def test_tokens_are_drawn_from_the_right_distribution(sampling, expected):
    logits = np.tile(np.log(SHARES), (20000, 1)).astype("float32")
    seen = np.array([True, False, False, False])
    keys = jax.random.split(jax.random.key(0), len(logits))
    chosen, log_probs = jax.jit(choose, static_argnums=0)(sampling, logits, seen, keys)
    np.testing.assert_allclose(np.bincount(chosen, minlength=4) / 20000, expected, atol=0.012)
    tempered = SHARES ** (1 / sampling.temperature)
    np.testing.assert_allclose(log_probs, np.log(tempered / tempered.sum())[chosen], atol=1e-5)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [({"top_p": 0}, "top_p is 0"), ({"min_p": 0.1}, "temperature above 0"), ({"stop": ""}, "stop")],
)
def test_settings_that_cannot_apply_are_refused(keys, cause):
    with pytest.raises(UserError, match=cause):
        Sampling(**keys)
