"""Each loss on pairs against its formula in NumPy, from given log-probabilities and no model."""

import dataclasses

import jax
import numpy as np
import pytest

from easydel_core.loss import TokenScores
from easydel_like import Models, TokenBatch, load_config
from easydel_like.config.idle_keys import idle_keys
from easydel_like.methods import method_of
from easydel_like.models.tokens import Tokens
from easydel_like.objectives.batch import Numbers

# Two pairs in a row, and padding. Each chosen answer comes first.
SEGMENTS = np.repeat([1, 2, 3, 4, 0], [4, 3, 2, 5, 2])[None]
MASK = np.float32([[0, 1, 1, 0, 1, 1, 0, 1, 0, 1, 1, 1, 1, 0, 0, 0]])
POLICY, REFERENCE = -np.random.default_rng(0).uniform(0.1, 3, (2, *MASK.shape)).astype("f") * MASK
BETA = 0.7
SMOOTHING = 0.2


def by_answer(values):
    return np.array([values[segment == SEGMENTS].sum() for segment in (1, 2, 3, 4)]).reshape(2, 2)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def logistic(x):
    return -np.log(sigmoid(x))


def lead(values):
    return values[:, 0] - values[:, 1]


LENGTHS = by_answer(MASK)
SUMS = by_answer(POLICY)
MEANS = SUMS / LENGTHS
RATIOS = SUMS - by_answer(REFERENCE)
MARGIN = BETA * lead(RATIOS)
NLL = -SUMS[:, 0].sum() / LENGTHS[:, 0].sum()


def smoothed(x):
    return (1 - SMOOTHING) * logistic(x) + SMOOTHING * logistic(-x)


@dataclasses.dataclass
class Given:
    values: np.ndarray

    def __call__(self, batch):
        return self

    def log_probs(self):
        return self.values

    def log_probs_and_scores(self):
        return self.values, TokenScores(*[self.values] * 5)


def loss_of(**keys):
    objective = method_of(load_config(base_model="base", rl_beta=BETA, **keys), 9)

    @jax.jit
    def metrics(mask):
        numbers = Numbers(prompt_length=mask * 0)
        batch = TokenBatch(Tokens.of(SEGMENTS, SEGMENTS), SEGMENTS, mask, SEGMENTS, numbers, 2)
        models = Models(Given(POLICY), Given(REFERENCE))
        return objective.loss(models, batch), objective.normalizers(batch)

    means, normalizers = jax.device_get(metrics(MASK))
    terms = {"loss": 1} | {name: x.coefficient for name, x in means.items() if x.coefficient}
    assert all(means[name].weight == normalizers[name] for name in terms)
    return sum(weight * means[name].total / means[name].weight for name, weight in terms.items())


DPO_LOSSES = {
    "sigmoid": logistic(MARGIN),
    "sigmoid_norm": logistic(BETA * lead(RATIOS / LENGTHS)),
    "sigmoid_smoothed": smoothed(MARGIN),
    "hinge": np.maximum(0, 1 - MARGIN),
    "ipo": (lead(RATIOS / LENGTHS) - 1 / (2 * BETA)) ** 2,
    "ipo_summed": (lead(RATIOS) - 1 / (2 * BETA)) ** 2,
    "robust": (0.8 * logistic(MARGIN) - 0.2 * logistic(-MARGIN)) / 0.6,
    "apo_zero": 1 - sigmoid(BETA * RATIOS[:, 0]) + sigmoid(BETA * RATIOS[:, 1]),
    "apo_down": sigmoid(BETA * RATIOS[:, 0]) + 1 - sigmoid(MARGIN),
    "sft": NLL,
}


@pytest.mark.parametrize("name", DPO_LOSSES)
def test_a_loss_of_dpo(name):
    got = loss_of(rl="dpo", dpo_loss_type=name, dpo_label_smoothing=SMOOTHING)
    assert got == pytest.approx(np.mean(DPO_LOSSES[name]), rel=1e-5)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (
            {"rl": "dpo", "dpo_loss_type": ["hinge", "sft"], "dpo_loss_weights": [0.5, 2]},
            0.5 * DPO_LOSSES["hinge"] + 2 * NLL,
        ),
        ({"rl": "ipo"}, DPO_LOSSES["ipo"]),
        ({"rl": "orpo"}, NLL + BETA * logistic(lead(MEANS - np.log(1 - np.exp(MEANS))))),
        ({"rl": "cpo", "dpo_label_smoothing": SMOOTHING}, smoothed(BETA * lead(SUMS)) + NLL),
        ({"rl": "simpo", "cpo_alpha": 0.3}, logistic(BETA * lead(MEANS) - 0.5) + 0.3 * NLL),
    ],
)
def test_the_other_losses(keys, expected):
    assert loss_of(**keys) == pytest.approx(np.mean(expected), rel=1e-5)


def test_keys_that_the_method_does_not_read_are_named():
    keys = {"rl": "dpo", "simpo_gamma": 1, "dpo_label_smoothing": 0.1, "z_loss": 0.1, "rl_beta": 1}
    idle = idle_keys(load_config(base_model="base", **keys), None)
    assert {line.split()[0] for line in idle} == {"simpo_gamma", "dpo_label_smoothing", "z_loss"}


def test_beta_is_the_first_of_axolotls_spellings():
    assert load_config(base_model="base", rl="orpo", orpo_alpha=0.3).rl_beta == 0.3
    assert load_config(base_model="base", rl="dpo", dpo_beta=0.2, orpo_alpha=0.3).rl_beta == 0.2
    assert load_config(base_model="base", rl="dpo", rl_beta=0.2, trl={"beta": 0.4}).rl_beta == 0.4
