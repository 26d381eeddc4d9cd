import jax
import numpy as np
import pytest

import easydel_like
from easydel_like import UserError, load_config
from easydel_like.training.timeline import Timeline
from opened import load_model
from support import job_keys, token_rows, write_model, write_rows


def log_probabilities(tuned, rows):
    """Of each row's tokens after its first, and whether each was the likeliest."""
    ids = np.array([row + [0] * (24 - len(row)) for row in rows])
    predicted = np.asarray(jax.nn.log_softmax(tuned.model(ids, params=tuned.params).logits))[:, :-1]
    return np.take_along_axis(predicted, ids[:, 1:, None], -1)[..., 0], predicted.argmax(-1) == ids[
        :, 1:
    ]


def test_evaluation_weighs_tokens_alike_whatever_the_batches_and_scores_choices(tmp_path):
    tuned, rows = load_model(write_model(tmp_path / "base")), token_rows(11)
    scores, hits = log_probabilities(tuned, [row["input_ids"] for row in rows])
    counted = (
        np.array([row["labels"][1:] + [-100] * (24 - len(row["labels"])) for row in rows]) >= 0
    )
    choices = ["a", "bb", "cccc dd"]
    questions, expected = [], {"acc": [], "len_norm": []}
    for number, context in enumerate(["x?", "why", "who is", "1+1=", "é", "so"]):
        start = len(context.encode())
        per_token = log_probabilities(
            tuned, [tuned.tokenizer.encode(f"{context} {choice}") for choice in choices]
        )[0]
        totals = np.array(
            [
                row[start - 1 : start + len(choice)].sum()
                for row, choice in zip(per_token, choices, strict=True)
            ]
        )
        questions.append({"context": context, "choices": choices, "answer": [0, 2, 2][number % 3]})
        expected["acc"].append(totals.argmax() == questions[-1]["answer"])
        expected["len_norm"].append((totals / [1, 2, 7]).argmax() == questions[-1]["answer"])
    tasks = [
        {"path": write_rows(tmp_path / "quiz.jsonl", questions), "metric": metric}
        for metric in expected
    ]
    held_out = [{"path": write_rows(tmp_path / "test.jsonl", rows)}]
    record = easydel_like.evaluate(job_keys(tmp_path, test_datasets=held_out, eval_tasks=tasks))
    assert record["eval_loss"] == pytest.approx(-scores[counted].mean(), rel=1e-5)
    assert record["eval_perplexity"] == pytest.approx(np.exp(-scores[counted].mean()), rel=1e-4)
    assert record["eval_accuracy"] == pytest.approx(hits[counted].mean())
    assert (record["eval_quiz_acc"], record["eval_quiz_len_norm"]) == (
        np.mean(expected["acc"]),
        np.mean(expected["len_norm"]),
    )
    assert record["eval_quiz_acc"] != record["eval_quiz_len_norm"]


def test_early_stopping_keeps_and_exports_the_best_checkpoint(tmp_path):
    """Random tokens can only be learnt by heart, so the held-out loss soon rises."""
    keys = job_keys(
        tmp_path, val_set_size=4, eval_steps=2, max_steps=60, learning_rate=0.02, save_strategy=None
    )
    result = easydel_like.train(
        keys, early_stopping_patience=2, load_best_model_at_end=True, save_total_limit=1
    )
    losses = {line["step"]: line["eval_loss"] for line in result.history if "eval_loss" in line}
    best = min(losses, key=losses.get)
    assert (result.stopped_by, result.step) == ("early_stopping", best + 4)
    assert (tmp_path / f"out/checkpoint-{best}").is_dir()
    assert easydel_like.evaluate(keys, base_model=result.output_dir)["eval_loss"] == pytest.approx(
        losses[best], rel=1e-5
    )


def test_early_stopping_with_nothing_to_follow_is_refused(tmp_path):
    with pytest.raises(UserError, match="val_set_size"):
        easydel_like.train(job_keys(tmp_path, early_stopping_patience=1))


@pytest.mark.parametrize(
    ("keys", "steps"),
    [
        ({"num_epochs": 2.5}, [5, 10, 13]),
        ({"num_epochs": 2, "evals_per_epoch": 2}, [3, 5, 8, 10]),
        ({"max_steps": 8, "eval_steps": 0.5}, [4, 8]),
        ({"max_steps": 7, "eval_strategy": "end"}, [7]),
        ({"max_steps": 7, "eval_strategy": "no"}, []),
    ],
)
def test_when_evaluations_fall(keys, steps):
    timeline = Timeline(load_config(base_model="any", **keys), steps_per_epoch=5)
    assert list(filter(timeline.evaluates, range(1, timeline.total_steps + 1))) == steps
