"""Saved answers, comparisons of several results, and where a result comes from."""

import json
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from scipy import stats

import easydel_like
from easydel_like import UserError
from easydel_like.assembly import weights
from easydel_like.assembly.lineage import lineage_of
from easydel_like.hub.files import ModelFiles
from support import LORA, job_keys, run_command, token_rows, write_rows

QUIZ = [{"context": f"<b>{n}</b> +", "choices": ["a", "b", "c"], "answer": n % 3} for n in range(9)]
PAIRS = [{"prompt": f"{n}+{n}=", "chosen": f"{2 * n}", "rejected": f"{n}?"} for n in range(8)]
TASK = "eval_quiz_acc"


def lines_of(path):
    return list(map(json.loads, Path(path).read_text().splitlines()))


def length(completions, **_):
    return list(map(len, completions))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("judged")
    keys = job_keys(
        folder,
        **LORA,
        test_datasets=[{"path": write_rows(folder / "test.jsonl", token_rows(24, seed=1))}],
        eval_tasks=[{"path": write_rows(folder / "quiz.jsonl", QUIZ)}],
        learning_rate=0.05,
    )
    metrics = easydel_like.train(keys).metrics
    return SimpleNamespace(keys=keys, metrics=metrics, out=keys["output_dir"], folder=folder)


def test_a_task_has_its_count_its_interval_and_its_answers(run):
    answers = lines_of(f"{run.out}/answers.jsonl")
    assert [x["prompt"] for x in answers] == [row["context"] for row in QUIZ]
    assert [x["expected"] for x in answers] == ["a", "b", "c"] * 3
    right = sum(x["answer"] == x["expected"] for x in answers)
    assert sum(x["score"] for x in answers) == right
    interval = stats.binomtest(right, 9).proportion_ci(method="wilson")
    found = [run.metrics[TASK + ending] for ending in ("", "/n", "/ci_low", "/ci_high")]
    assert found == pytest.approx([right / 9, 9, *interval])


def test_the_report_shows_wrong_answers_as_text(run):
    wrong = [x for x in lines_of(f"{run.out}/answers.jsonl") if not x["score"]]
    page = easydel_like.report(run.out).read_text()
    assert wrong and page.count("Answer, scored 0") == min(len(wrong), 5)
    assert f"&lt;b&gt;{wrong[0]['row'] - 1}&lt;/b&gt;" in page and "<b>" not in page


@pytest.mark.slow
def test_results_are_compared_on_the_same_rows_and_one_loaded_base(run, tmp_path):
    with mock.patch.object(weights, "load_weights", wraps=weights.load_weights) as loads:
        compared = easydel_like.evaluate(["base", run.out], answers=tmp_path / "answers.jsonl")
    assert loads.call_count == 1
    before = easydel_like.evaluate(run.keys | dict.fromkeys(LORA))
    for metric in ("eval_loss", TASK):
        values = [score.value for score in compared.scores[metric].values()]
        assert values == pytest.approx([before[metric], run.metrics[metric]], rel=1e-5)
        difference = compared.differences[metric][run.out]
        assert difference.value == pytest.approx(values[1] - values[0])
        assert difference.low < difference.value < difference.high
    results = [x["result"] for x in lines_of(tmp_path / "answers.jsonl")]
    assert results == ["base"] * 9 + [run.out] * 9


@pytest.mark.slow
def test_the_command_compares(run):
    done = run_command("evaluate", run.keys["base_model"], run.out, "--bf16", "false", "--json")
    assert done.returncode == 0, done.stderr
    compared = json.loads(done.stdout)
    assert compared["counts"] == {"eval_loss": 24, "eval_accuracy": 24, TASK: 9}
    assert list(compared["differences"][TASK]) == [run.out]


def test_what_cannot_be_compared_or_saved_is_refused(run):
    with pytest.raises(UserError, match="each one once"):
        easydel_like.evaluate([run.out, run.out])
    with pytest.raises(UserError, match="exists"):
        easydel_like.evaluate(run.out, answers=run.folder / "quiz.jsonl")
    with pytest.raises(UserError, match="Only tasks have answers"):
        easydel_like.evaluate(run.keys, eval_tasks=[], answers=run.folder / "new.jsonl")
    with pytest.raises(UserError, match="give at most one"):
        easydel_like.evaluate([run.out, run.keys])


@pytest.mark.slow
def test_the_card_of_sft_then_dpo_then_grpo_tells_all_three(run, tmp_path):
    easydel_like.export(run.out, tmp_path / "sft", merge=True)
    common = {"base_model": str(tmp_path / "sft"), "sequence_len": 32, "global_batch_size": 8}
    pairs = write_rows(tmp_path / "pairs.jsonl", PAIRS)
    dpo = {"rl": "dpo", "datasets": pairs, "max_steps": 2, "output_dir": str(tmp_path / "dpo")}
    easydel_like.train(common | LORA | dpo)
    easydel_like.train(
        common | {"adapter": "lora", "lora_model_dir": str(tmp_path / "dpo")},
        rl="grpo",
        datasets=[{"data": [{"prompt": "Hi"}]}],
        reward_funcs=[length],
        max_completion_length=4,
        max_steps=1,
        output_dir=str(tmp_path / "grpo"),
    )
    easydel_like.export(tmp_path / "grpo/checkpoint-1", tmp_path / "final", merge=True)
    card = (tmp_path / "final/README.md").read_text()
    assert card.splitlines()[-3:] == [
        "| 1 | sft, lora | base | rows.jsonl | 3 |",
        "| 2 | dpo, lora | sft | pairs.jsonl | 2 |",
        "| 3 | grpo, lora | sft with the adapter dpo | in-memory data | 1 |",
    ]
    assert str(tmp_path) not in card


def test_an_export_with_no_lineage_gives_a_stage_from_its_run(tmp_path):
    (tmp_path / "easydel_like.json").write_text('{"format_version": 1, "step": 7}')
    config = {"base_model": "a/b", "datasets": [{"path": "/home/data.jsonl"}]}
    stored = {"header": {"Objective": "dpo; a pair's prompt is computed once"}, "config": config}
    (tmp_path / "run.json").write_text(json.dumps(stored))
    (stage,) = lineage_of(ModelFiles(tmp_path))
    assert (stage["method"], stage["base_model"], stage["steps"]) == ("dpo", "a/b", 7)
    assert stage["data"] == [{"path": "data.jsonl"}]
