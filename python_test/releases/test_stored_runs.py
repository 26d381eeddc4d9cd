"""What earlier releases stored still resumes, exports, answers and reports.

Each folder here holds what `write_runs.py` wrote under that release: a run of four steps, with the
checkpoint of step 2. The later lines of its metrics are the losses that must follow.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import easydel_like
from releases.write_runs import RUNS
from support import figures, tensors_in

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/base"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name, autouse=True)
def in_a_copy(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "release"))


def stored_metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("run", RUNS)
def test_a_checkpoint_goes_on_in_its_folder_as_it_did(run):
    metrics = stored_metrics(run)
    weights = tensors_in(run)
    result = easydel_like.train(RUNS[run], output_dir=run, auto_resume_from_checkpoints=True)
    assert result.history[0]["step_time"] == metrics[0]["step_time"], "it did not resume"
    for name in ("loss", "grad_norm", "learning_rate"):
        np.testing.assert_allclose(figures(result.history, name), figures(metrics, name), rtol=1e-4)
    for old, new in zip(metrics, stored_metrics(run), strict=True):
        assert old.keys() <= new.keys()
    assert tensors_in(run).keys() == weights.keys()
    for name, tensor in tensors_in(run).items():
        np.testing.assert_allclose(tensor, weights[name], atol=1e-4)


@pytest.mark.parametrize("run", RUNS)
def test_an_export_has_the_loss_that_it_had(run):
    source = {"lora_model_dir": run} if run == "lora" else {"base_model": run}
    measured = easydel_like.evaluate(RUNS[run] | source)
    assert measured["eval_loss"] == pytest.approx(stored_metrics(run)[-1]["eval_loss"], rel=1e-4)


@pytest.mark.parametrize("run", RUNS)
def test_a_checkpoint_exports_the_tensors_of_its_run(run):
    easydel_like.export(f"{run}/checkpoint-2", "exported", base_model="base")
    shapes = [
        {name: tensor.shape for name, tensor in tensors_in(folder).items()}
        for folder in (run, "exported")
    ]
    assert shapes[0] == shapes[1]


def test_metrics_make_a_report():
    page = Path(easydel_like.report(*RUNS)).read_text()
    assert all(name in page for name in RUNS)
    assert "<svg" in page
