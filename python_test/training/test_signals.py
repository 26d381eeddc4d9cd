import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from easydel_like.reporting.metrics_file import read_metrics
from easydel_like.runtime.interruption import Interruption, Stop
from support import LORA, figures, job_keys, tensors_in
from training.processes import on_two_hosts


def test_the_first_signal_is_held_back_and_a_second_ctrl_c_is_not():
    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    with Interruption(None) as interruption:
        assert interruption.reason == Stop.NONE
        signal.raise_signal(signal.SIGINT)
        assert interruption.reason == Stop.SIGINT
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before


def test_the_time_limit_works_in_any_thread():
    reasons = []

    def run():
        with Interruption(1e-9) as interruption:
            reasons.append(interruption.reason)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    assert reasons == [Stop.TIME_LIMIT]


@pytest.fixture(scope="module")
def pod(tmp_path_factory):
    """One run on two hosts, unbroken, and the same stopped three times from one side."""
    folder = tmp_path_factory.mktemp("signals")
    keys = job_keys(
        folder, **LORA, lora_dropout=0.1, shuffle=True, max_steps=12, lr_scheduler="cosine"
    )
    broken = keys | {"output_dir": str(folder / "broken"), "auto_resume_from_checkpoints": True}
    jobs = {
        "whole": [keys, keys],
        "time_limit": [broken, broken | {"training_time": 1e-3}],
        "sigterm": [broken, broken | {"signal": ["SIGTERM", 4]}],
        "sigint": [broken | {"signal": ["SIGINT", 8]}, broken],
        "damaged": [broken, broken | {"fail": "orbax.checkpoint.PyTreeCheckpointHandler.restore"}],
        "resumed": [broken, broken],
    }
    return SimpleNamespace(folder=folder, two=on_two_hosts(folder, jobs))


@pytest.mark.slow
@pytest.mark.parametrize(("cause", "step"), [("time_limit", 2), ("sigterm", 5), ("sigint", 9)])
def test_one_host_makes_both_save_at_the_next_step(pod, cause, step):
    for host in pod.two[cause]:
        assert (host["stopped_by"], host["step"], Path(host["checkpoint"]).name) == (
            cause,
            step,
            f"checkpoint-{step}",
        )


@pytest.mark.slow
def test_damage_that_one_host_meets_is_damage_on_both(pod):
    assert all(
        "checkpoint-2 is damaged or incomplete (Broken disk)" in host["error"]
        for host in pod.two["damaged"]
    )


@pytest.mark.slow
def test_the_stopped_run_ends_as_the_unbroken_one(pod):
    assert figures(read_metrics(pod.folder / "broken")) == figures(pod.two["whole"][0]["history"])
    assert tensors_in(pod.folder / "out")
    np.testing.assert_equal(tensors_in(pod.folder / "broken"), tensors_in(pod.folder / "out"))


@pytest.mark.slow
def test_kills_at_random_moments_end_in_the_unbroken_weights():
    script = Path(__file__).parents[2] / "benchmarks/random_kills.py"
    done = subprocess.run(
        [sys.executable, script, "--kills", "3"], capture_output=True, text=True, timeout=900
    )
    assert "3 of 3 ended in the unbroken run's weights" in done.stdout, done.stdout + done.stderr
