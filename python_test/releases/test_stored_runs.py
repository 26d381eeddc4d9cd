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
from support import figures, tensors_in

JOBS = {
    f"{path.parent.name}-{name}": (path.parent, name, keys)
    for path in sorted(Path(__file__).parent.glob("*/jobs.json"))
    for name, keys in json.loads(path.read_text()).items()
}


@pytest.fixture(params=JOBS)
def job(request, tmp_path, monkeypatch):
    """A stored run's folder and its keys, in a copy of its release."""
    release, name, keys = JOBS[request.param]
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "release"))
    return name, keys


def stored_metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_a_checkpoint_goes_on_in_its_folder_as_it_did(job):
    run, keys = job
    metrics = stored_metrics(run)
    weights = tensors_in(run)
    result = easydel_like.train(keys, output_dir=run, auto_resume_from_checkpoints=True)
    assert result.history[0]["step_time"] == metrics[0]["step_time"], "it did not resume"
    for name in ("loss", "grad_norm", "learning_rate"):
        now, then = figures(result.history, name), figures(metrics, name)
        np.testing.assert_allclose(now, then, rtol=1e-4, atol=1e-7)  # GRPO's loss may cancel to 0
    for old, new in zip(metrics, stored_metrics(run), strict=True):
        assert old.keys() <= new.keys()
        assert new.get("eval_loss", 0) == pytest.approx(old.get("eval_loss", 0), rel=1e-4)
    assert tensors_in(run).keys() == weights.keys()
    for name, tensor in tensors_in(run).items():
        np.testing.assert_allclose(tensor, weights[name], atol=1e-4)


@pytest.mark.parametrize("run", ["lora", "full"])
def test_an_export_has_the_loss_that_it_had(run, tmp_path, monkeypatch):
    release, _, keys = JOBS[f"0.1.0-{run}"]
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "release"))
    source = {"lora_model_dir": run} if run == "lora" else {"base_model": run}
    measured = easydel_like.evaluate(keys | source)
    assert measured["eval_loss"] == pytest.approx(stored_metrics(run)[-1]["eval_loss"], rel=1e-4)


def test_a_checkpoint_exports_the_tensors_of_its_run(job):
    run, _ = job
    easydel_like.export(f"{run}/checkpoint-2", "exported", base_model="base")
    shapes = [
        {name: tensor.shape for name, tensor in tensors_in(folder).items()}
        for folder in (run, "exported")
    ]
    assert shapes[0] == shapes[1]


def test_metrics_make_a_report(job):
    run, _ = job
    page = Path(easydel_like.report(run)).read_text()
    assert run in page
    assert "<svg" in page
