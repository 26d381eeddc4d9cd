import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from easydel_like.console import log, outliving_terminal
from easydel_like.reporting.metrics_file import read_metrics
from easydel_like.runtime.interruption import (
    Abandoned,
    Interruption,
    Stop,
    abandonable,
    heed_signals,
)
from support import LORA, figures, job_keys, tensors_in, write_rows
from training.processes import on_two_hosts

MESH = jax.make_mesh((1,), ("dp",))


def test_the_first_signal_is_held_back_and_a_second_ctrl_c_is_not():
    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    with Interruption(None, MESH) as interruption:
        assert interruption.reason == Stop.NONE
        signal.raise_signal(signal.SIGINT)
        assert interruption.reason == Stop.SIGINT
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before


@pytest.mark.parametrize(
    ("before", "reason"), [(signal.SIG_DFL, Stop.SIGHUP), (signal.SIG_IGN, Stop.NONE)]
)
def test_a_hangup_stops_a_run_unless_it_is_under_nohup(before, reason):
    earlier = signal.signal(signal.SIGHUP, before)
    with Interruption(None, MESH) as interruption:
        signal.raise_signal(signal.SIGHUP)
    signal.signal(signal.SIGHUP, earlier)
    assert interruption.reason == reason


def test_a_signal_ends_long_work_and_code_that_hangs_and_catches_everything():
    def hang():
        signal.raise_signal(signal.SIGTERM)
        with contextlib.suppress(BaseException):
            time.sleep(60)
        time.sleep(60)

    started = time.monotonic()
    with Interruption(None, MESH):
        heed_signals()
        assert abandonable(lambda: 7) == 7
        with pytest.raises(Abandoned):
            abandonable(hang)
        with pytest.raises(Abandoned):
            heed_signals()
    assert time.monotonic() - started < 30
    heed_signals()


def test_printing_to_a_closed_pipe_is_no_error(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w", buffering=1) as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        monkeypatch.setattr(sys, "stderr", pipe)
        with outliving_terminal():
            print("from a reward function")
            log.warning("from the library")
        assert os.path.samestat(os.fstat(writer), os.stat(os.devnull))


def test_the_time_limit_works_in_any_thread():
    reasons = []

    def run():
        with Interruption(1e-9, MESH) as interruption:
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
    prompts = write_rows(folder / "prompts.jsonl", [{"prompt": f"{n}:"} for n in range(8)])
    hung = keys | {"output_dir": str(folder / "hung"), "datasets": [{"path": prompts}]}
    hung |= {"rl": "grpo", "reward_funcs": ["online.judges.hangs_on_the_first_host"]}
    hung |= {"num_generations": 4, "max_completion_length": 2}
    jobs = {
        "whole": [keys, keys],
        "time_limit": [broken, broken | {"training_time": 1e-3}],
        "sigterm": [broken, broken | {"signal": ["SIGTERM", 4]}],
        "sigint": [broken | {"signal": ["SIGINT", 8]}, broken],
        "damaged": [broken, broken | {"fail": "orbax.checkpoint.PyTreeCheckpointHandler.restore"}],
        "resumed": [broken, broken],
        "hung": [hung, hung],
    }
    return SimpleNamespace(folder=folder, two=on_two_hosts(folder, jobs))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cause", "step"), [("time_limit", 2), ("sigterm", 5), ("sigint", 9), ("hung", 2)]
)
def test_one_host_makes_both_save_at_the_next_step(pod, cause, step):
    for host in pod.two[cause]:
        assert (host["stopped_by"], host["step"], Path(host["checkpoint"]).name) == (
            cause.replace("hung", "sigterm"),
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
        [sys.executable, script, "--kills", "2"], capture_output=True, text=True, timeout=900
    )
    assert "2 of 2 ended in the unbroken run's weights" in done.stdout, done.stdout + done.stderr
