"""What a run does between updates."""

import pytest

from easydel_like import RunConfig
from easydel_like.evaluation.best import Best
from easydel_like.runtime.interruption import Stop
from easydel_like.training.decisions import Decision, Progress, Requests, decide, evaluates_now
from easydel_like.training.timeline import Timeline

KEYS = {"base_model": "any", "max_steps": 8, "eval_steps": 2, "save_strategy": "end"}
TIMELINE = Timeline(RunConfig(**KEYS, early_stopping_patience=2, load_best_model_at_end=True), 8)
SIGTERM = Requests(stop=Stop.SIGTERM)


@pytest.mark.parametrize(
    ("progress", "requests", "evaluates", "decision"),
    [
        (Progress(1), Requests(), False, Decision(Stop.NONE, save=False)),
        (Progress(1), Requests(save=True, evaluate=True), True, Decision(Stop.NONE, save=True)),
        (Progress(2, Best(1.0, 2)), Requests(), True, Decision(Stop.NONE, save=True)),
        (Progress(4, Best(1.0, 2, 1)), Requests(), True, Decision(Stop.NONE, save=False)),
        (Progress(6, Best(1.0, 2, 2)), Requests(), True, Decision(Stop.EARLY_STOPPING, save=True)),
        (Progress(3), SIGTERM, False, Decision(Stop.SIGTERM, save=True)),
        (Progress(4), SIGTERM, False, Decision(Stop.SIGTERM, save=True, owes_evaluation=True)),
        (Progress(8), SIGTERM, True, Decision(Stop.SIGTERM, save=True)),
    ],
)
def test_the_decision_follows_from_the_facts(progress, requests, evaluates, decision):
    assert evaluates_now(TIMELINE, progress.step, requests) == evaluates
    assert decide(TIMELINE, progress, requests) == decision
