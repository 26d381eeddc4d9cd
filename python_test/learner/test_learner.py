"""A loop of one's own gives the trainer's steps, and the gradient of its formula."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import easydel_like
from easydel_like import Learner, Sampling, UserError
from support import LORA, figures, job_keys, tensors_in, token_rows, write_model

KEYS = {"sequence_len": 128, "bf16": False, "sharding_array": [1, 2, 2, 2]}
ROWS = token_rows()
PAIRS = [{"prompt": f"{n}:", "chosen": "a" * (n + 1), "rejected": "no"} for n in range(8)]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return str(write_model(tmp_path_factory.mktemp("learner") / "base", num_hidden_layers=1))


@pytest.fixture(scope="module")
def learner(base):
    return Learner(base_model=base, **KEYS, **LORA)


@pytest.mark.parametrize(
    ("rows", "keys"),
    [(ROWS[:8], {"z_loss": 0.01}), (PAIRS, {"rl": "dpo", "dpo_loss_type": ["sigmoid", "sft"]})],
    ids=["sft", "two terms"],
)
def test_uneven_calls_add_up_to_the_trainers_updates(base, tmp_path, rows, keys):
    keys = KEYS | LORA | keys
    run = easydel_like.train(job_keys(tmp_path, base, **keys, datasets=[{"data": rows}]))
    learner = Learner(base_model=base, **keys)
    steps = []
    for _ in range(3):
        learner.forward_backward(rows[:1])
        learner.forward_backward(rows[1:])
        steps.append(learner.optim_step(learning_rate=3e-3))
    for name in ("loss", "grad_norm", "supervised_tokens"):
        np.testing.assert_allclose(figures(steps, name), figures(run.history, name), rtol=1e-4)
    learner.save(tmp_path / "own")
    for name, tensor in tensors_in(tmp_path / "out").items():
        np.testing.assert_allclose(tensors_in(tmp_path / "own")[name], tensor, atol=1e-4)


@pytest.mark.slow
def test_signed_weights_give_the_gradient_of_their_formula(base):
    learner = Learner(base_model=base, **KEYS, optimizer="sgd", max_grad_norm=0)
    loaded = easydel_like.load_model(base, bf16=False)
    ids = np.array([[5, 6, 7, 8], [5, 6, 3, 2]])  # they share their prompt
    weights = np.array([[0, 0, 2, 0], [0, 0, -3, 1.0]])  # a weight of 0 still counts as a token

    def log_probs(params):
        logits = loaded.model(ids, params=params).logits[:, 1:-1]
        return jnp.take_along_axis(jax.nn.log_softmax(logits), ids[:, 2:, None], -1)[..., 0]

    loss, grads = jax.value_and_grad(lambda x: -(weights[:, 2:] * log_probs(x)).sum() / 4)(
        loaded.params
    )
    examples = [
        {"input_ids": row, "labels": [-100, -100, *row[2:]], "weights": own}
        for row, own in zip(ids, weights, strict=True)
    ]
    np.testing.assert_allclose(learner.log_probs(examples), log_probs(loaded.params), rtol=1e-5)
    np.testing.assert_allclose(learner.forward_backward(examples), log_probs(loaded.params), 1e-5)
    assert learner.optim_step(learning_rate=0.5)["loss"] == pytest.approx(float(loss), rel=1e-5)
    trees = (learner.params, loaded.params, grads)
    for got, start, grad in zip(*map(jax.tree.leaves, trees), strict=True):
        np.testing.assert_allclose(got, np.asarray(start) - 0.5 * np.asarray(grad), atol=1e-5)


def test_lengths_counts_and_rates_share_their_programs(learner, caplog):
    def one_round(length, count, rate):
        learner.forward_backward([{"input_ids": list(range(length))}] * count)
        learner.optim_step(learning_rate=rate)
        learner.sample([list(range(length))], Sampling(max_new_tokens=2))

    one_round(5, 1, 1e-3)
    with jax.log_compiles():
        one_round(61, 9, 2e-3)
    assert "Compiling" not in caplog.text


def test_each_call_samples_afresh_and_a_saved_state_repeats_them(learner, tmp_path):
    def one_round():
        [answer] = learner.sample([[1, 2, 3]], Sampling(max_new_tokens=2, temperature=1.0))
        [log_probs] = learner.forward_backward(
            [{"input_ids": [1, 2, 3, *answer.ids], "labels": [-100] * 3 + answer.ids}]
        )
        np.testing.assert_allclose(log_probs, answer.log_probs, rtol=1e-4)
        return answer.ids, learner.optim_step(learning_rate=1e-2)

    checkpoint = learner.save_state(tmp_path)
    rounds = [one_round(), one_round()]
    assert rounds[0][0] != rounds[1][0]
    learner.load_state(tmp_path)
    assert [one_round(), one_round()] == rounds
    learner.load_state(checkpoint)
    with pytest.raises(UserError, match="exists"):
        learner.save_state(tmp_path)
    easydel_like.export(checkpoint, tmp_path / "exported")
    learner.save(tmp_path / "saved")
    np.testing.assert_equal(tensors_in(tmp_path / "exported"), tensors_in(tmp_path / "saved"))


@pytest.mark.parametrize(
    ("examples", "words"),
    [
        ([], "at least one"),
        ([{"input_ids": [1] * 129}], "example 1: it has 129 tokens"),
        ([{"text": "a"}, {"text": "a" * 200}], "example 2 has 201 tokens"),
        ([{"text": " "}], "would be dropped"),
        ([{"input_ids": [1, 9999]}], "outside the model's vocabulary"),
        ([{"input_ids": [1, 2], "weights": [1]}], "for each of its 2 tokens"),
        ([{"input_ids": [1, 2], "weights": [1, float("nan")]}], "a finite number"),
        ([{"input_ids": [1, 2], "weight": [0, 1]}], "weight is"),
        ([{"input_ids": [1, 2], "advantage": 2.0}], "advantage"),
    ],
)
def test_a_wrong_example_is_refused_and_leaves_no_gradient(learner, examples, words):
    with pytest.raises(UserError, match=words):
        learner.forward_backward(examples)
    with pytest.raises(UserError, match="no gradient"):
        learner.optim_step()
