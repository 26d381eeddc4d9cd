"""A user's objective is trained, logged, evaluated and resumed like the built-in one."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import easydel_like
from easydel_like import Group, Mean, TrainingObjective, UserError
from opened import load_model
from support import figures, job_keys, token_rows, write_model, write_rows

ROWS = token_rows(16, longest=15)
PAIRS = [
    {"better": better, "worse": worse, "margin": number / 4}
    for number, (better, worse) in enumerate(zip(ROWS[::2], ROWS[1::2], strict=True))
]


class Ranking(TrainingObjective):
    """Pairs with a number each, and a second term that has another denominator."""

    def examples(self, row):
        return Group([row["better"], row["worse"]], {"margin": row["margin"]})

    def normalizers(self, batch):
        return {"loss": batch.group_mask.sum(), "nll": batch.mask.sum()}

    def loss(self, models, batch):
        log_probs = models.policy(batch).log_probs()
        totals = batch.sum_per_sequence(log_probs)
        lead = 0.1 * (totals[..., 0] - totals[..., 1]) - batch.group_number("margin")
        pairs = batch.group_mask
        return {
            "loss": Mean(-(jax.nn.log_sigmoid(lead) * pairs).sum(), pairs.sum()),
            "nll": Mean(-log_probs.sum(), batch.mask.sum(), coefficient=0.5),
            "wins": Mean(((lead > 0) * pairs).sum(), pairs.sum()),
        }


def plain_history(base, steps):
    """The same loss from whole logits, one sequence to a row, with plain SGD."""
    tuned = load_model(base)
    ids, labels = (
        np.array([row[key] + [-100] * (16 - len(row[key])) for row in ROWS])
        for key in ("input_ids", "labels")
    )
    mask = labels[:, 1:] >= 0
    ids = ids.clip(0)

    def loss(params):
        every = jax.nn.log_softmax(tuned.model(ids, params=params).logits[:, :-1])
        log_probs = mask * jnp.take_along_axis(every, ids[:, 1:, None], -1)[..., 0]
        totals = log_probs.sum(-1)
        lead = 0.1 * (totals[::2] - totals[1::2]) - np.arange(8) / 4
        return -jax.nn.log_sigmoid(lead).mean() - 0.5 * log_probs.sum() / mask.sum()

    params = jax.device_get(tuned.params)
    history = []
    for _ in range(steps):
        value, grads = jax.jit(jax.value_and_grad(loss))(params)
        history.append({"loss": value, "grad_norm": optax.tree.norm(grads)})
        params = jax.tree.map(lambda x, grad: x - 0.05 * grad, params, grads)
    return history


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranking")
    pairs = [{"path": write_rows(folder / "pairs.jsonl", PAIRS)}]
    base = write_model(folder / "base", num_hidden_layers=1)
    sgd = {"optimizer": "sgd", "learning_rate": 0.05, "max_grad_norm": 0}
    return job_keys(folder, base, datasets=pairs, max_steps=2, sequence_len=64, **sgd)


@pytest.fixture(scope="module")
def expected(keys):
    return plain_history(keys["base_model"], 3)


@pytest.mark.slow
def test_any_mesh_and_accumulation_give_the_plain_numbers(keys, expected, tmp_path):
    layout = {"sharding_array": [2, 1, 2, 2], "gradient_accumulation_steps": 2}
    result = easydel_like.train(
        keys, objective=Ranking(), output_dir=tmp_path, pad_to_sequence_len=True, **layout
    )
    for name in ("loss", "grad_norm"):
        np.testing.assert_allclose(figures(result.history, name), figures(expected[:2], name), 1e-4)


@pytest.mark.slow
def test_its_metrics_are_evaluated_followed_reported_and_bound_to_a_resume(
    keys, expected, tmp_path
):
    keys = keys | {
        "output_dir": tmp_path,
        "test_datasets": keys["datasets"],
        "train_on_test_rows": True,
        "save_strategy": "end",
    }
    keys |= {"metric_for_best_model": "wins", "early_stopping_patience": 5}
    trainer = easydel_like.Trainer(keys, objective=Ranking())
    result = trainer.train()
    np.testing.assert_allclose(figures(result.history), figures(expected[:2]), 1e-4)
    assert result.metrics["eval_loss"] == pytest.approx(float(expected[2]["loss"]), rel=1e-4)
    assert {"wins", "nll", "eval_wins"} <= result.metrics.keys()
    assert "- sft" not in (tmp_path / "README.md").read_text()
    assert "cross_entropy" not in result.metrics

    class Other(Ranking):
        pass

    with pytest.raises(UserError, match="objective was 'Ranking'"):
        easydel_like.Trainer(keys, objective=Other()).train(resume_from_checkpoint=True)


class Unnormalized(TrainingObjective):
    def loss(self, models, batch):
        return {"loss": Mean(-models.policy(batch).log_probs().sum(), batch.group_mask.sum())}


class Unreduced(TrainingObjective):
    def loss(self, models, batch):
        return {"loss": Mean(-models.policy(batch).log_probs(), batch.mask.sum())}


class Weighted(TrainingObjective):
    def loss(self, models, batch):
        return {"loss": Mean(batch.numbers["weight"].sum(), batch.mask.sum())}


class Empty(TrainingObjective):
    pass


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (Unnormalized(), "weight of 8 in this update, but its normalizers"),
        (Unreduced(), "Mean of two scalars"),
        (Weighted(), "no number 'weight'. Return it in a Group"),
        (Empty(), "has no loss"),
        (Ranking, r"Give an instance: Ranking\(\)"),
        (lambda logits: 0, "subclass of easydel_like.TrainingObjective"),
    ],
)
def test_an_objective_that_cannot_be_right_is_refused(keys, tmp_path, objective, message):
    with pytest.raises(UserError, match=message):
        easydel_like.train(job_keys(tmp_path, keys["base_model"]), objective=objective)


def test_train_points_to_the_trainer_for_a_model_in_memory():
    with pytest.raises(UserError, match=r"takes no params.*Trainer\(config"):
        easydel_like.train({}, params={})
