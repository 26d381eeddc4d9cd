"""Grids, halving and ranking. Nothing here compiles."""

import json

import pytest

import easydel_like
from easydel_like import Trial, UserError
from easydel_like.reporting.sweep_file import SweepRecord
from easydel_like.sweeps import halving
from easydel_like.sweeps.grid import combinations
from easydel_like.sweeps.planning import share_trained
from support import token_rows
from sweeps.trials import sweep_keys

RATES = {"learning_rate": [1e-3, 1e-2]}


def test_trials_are_the_product_and_keys_under_the_underscore_go_together():
    grid = {"a": [1, 2], "_": [{"b": 3, "c": 4}, {"b": 5}]}
    assert combinations(grid) == [
        {"a": 1, "b": 3, "c": 4},
        {"a": 1, "b": 5},
        {"a": 2, "b": 3, "c": 4},
        {"a": 2, "b": 5},
    ]


@pytest.mark.parametrize(
    ("grid", "options", "message"),
    [
        ({}, {}, "has no keys"),
        ({"learning_rate": 1e-3}, {}, "learning_rate is 0.001. Give a list"),
        ({"learning_rate": []}, {}, "Give a list"),
        ({"_": [1]}, {}, "list of mappings"),
        ({"lora_r": [2], "_": [{"lora_r": 4}]}, {}, "lora_r both alone and under _"),
        ({"seed": list(range(13)), "lora_r": [1, 2, 3, 4, 5]}, {}, "65 trials.*limit is 64"),
        ({"learning_rte": [1]}, {}, "Unknown key 'learning_rte'.*learning_rate"),
        ({"lora_r": [2, -1]}, {}, "trial with lora_r: -1"),
        ({"lora_target_modules": [["q_proj"], ["nothing"]]}, {}, "nothing.*matches no module"),
        ({"output_dir": ["a", "b"]}, {}, "output_dir is the whole sweep's"),
        ({"learning_rate": [1e-3, 0.001]}, {}, "are the same run"),
        (RATES, {"learning_rate": 1}, "both swept and given"),
        (RATES, {"halving": 1}, "halving is 1"),
        (RATES, {"halving": 2}, "Halving compares evaluations"),
        (RATES, {"trials_per_step": 0}, "trials_per_step is 0"),
        (RATES, {"metric_for_best_model": "bleu"}, "ranked by eval_bleu"),
        (RATES, {"resume_from_checkpoint": "x"}, "set auto_resume_from_checkpoints"),
        (RATES, {"datasets": [{"data": iter(token_rows())}]}, "can be read once"),
    ],
)
def test_a_wrong_sweep_is_refused_before_it_writes(tmp_path, grid, options, message):
    with pytest.raises(UserError, match=message):
        easydel_like.sweep(sweep_keys(tmp_path), grid, **options)
    assert not (tmp_path / "out").exists()


def test_a_users_file_is_not_taken_for_the_record(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/sweep.json").write_text('{"learning_rate": [1]}')
    with pytest.raises(UserError, match=r"sweep\.json"):
        easydel_like.sweep(sweep_keys(tmp_path, overwrite_output_dir=True), RATES)
    assert (tmp_path / "out/sweep.json").read_text() == '{"learning_rate": [1]}'


@pytest.mark.parametrize(
    ("trials", "factor", "shares"),
    [(2, 2, [1 / 2]), (4, 2, [1 / 2]), (8, 2, [1 / 4, 1 / 2]), (27, 3, [1 / 9, 1 / 3])],
)
def test_rungs_leave_a_few_trials_to_finish(trials, factor, shares):
    assert halving.rungs(trials, factor) == pytest.approx(shares)


def test_halving_eight_trials_makes_half_of_their_updates():
    assert share_trained(8, 2) == (8 / 4 + 4 / 4 + 2 / 2) / 8
    assert share_trained(8, None) == 1


def record_of(scores, key="learning_rate", greater_is_better=False):
    trials = [
        Trial(f"trial-{number}", {key: value}, "finished", score=score)
        for number, (value, score) in enumerate(scores.items(), start=1)
    ]
    return SweepRecord(trials, "eval_loss", greater_is_better)


@pytest.mark.parametrize(
    ("record", "best", "edge"),
    [
        (record_of({1e-4: 2, 1e-3: 1, 1e-2: 3}), "trial-2", None),
        (record_of({1e-4: 2, 1e-3: 1, 1e-2: 3}, greater_is_better=True), "trial-3", "highest"),
        (record_of({1e-4: 1, 1e-3: 2, 1e-2: None}), "trial-1", "lowest"),
        (record_of({0: 1, 0.1: 2}, "weight_decay"), "trial-1", None),
        (record_of({1: 2, 2: 1}, "seed"), "trial-2", None),
        (record_of({"lion": 2, "sgd": 1}, "optimizer"), "trial-2", None),
    ],
)
def test_a_best_value_at_an_edge_is_noted(record, best, edge):
    assert record.best.folder == best
    assert [edge in note for note in record.notes] == ([True] if edge else [])


def test_keys_that_change_together_are_one_axis():
    grid = {"seed": [1, 2], "_": [{"lora_r": r, "lora_alpha": 2 * r, "bf16": True} for r in (4, 8)]}
    trials = [
        Trial(f"trial-{number}", settings, "finished", score=-number)
        for number, settings in enumerate(combinations(grid))
    ]
    record = SweepRecord(trials, "eval_loss", greater_is_better=False)
    assert record.axes == [["seed"], ["lora_r", "lora_alpha"]]
    assert [note.partition(",")[0] for note in record.notes] == ["The best lora_r"]


def test_a_diverged_trial_counts_among_those_that_halving_stops():
    scores = [[3.0], [1.0], [], [2.0]]
    trials = [Trial(f"t{n}", {}, "started", rung_scores=x) for n, x in enumerate(scores)]
    trials[2].status = "diverged"
    assert halving.stop_the_worse(SweepRecord(trials, "eval_loss", False, halving=2), 0) == ["t0"]


def test_a_newer_record_is_refused():
    content = record_of({1: 1}).to_dict() | {"format_version": 2}
    with pytest.raises(UserError, match="newer release"):
        SweepRecord.parse(json.dumps(content).encode(), "sweep.json")
