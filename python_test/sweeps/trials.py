"""What the tests of sweeps share."""

import contextlib
from collections import Counter
from pathlib import Path

import jax
import numpy as np

import easydel_like
from easydel_like.reporting.metrics_file import read_metrics
from support import LORA, figures, job_keys, tensors_in


def sweep_keys(folder, base=None, **keys):
    return job_keys(folder, base, **LORA | {"adam_epsilon": 1e-5} | keys)


def folder_of(result, trial):
    return Path(result.output_dir, trial.folder)


def assert_same_run(one, other, tolerance=2e-5):
    for name in ("loss", "grad_norm", "learning_rate"):
        own, its = (figures(read_metrics(folder), name) for folder in (one, other))
        np.testing.assert_allclose(own, its, rtol=tolerance, atol=tolerance / 100, strict=True)
    own, its = tensors_in(one), tensors_in(other)
    assert own and own.keys() == its.keys()
    for name in own:
        np.testing.assert_allclose(own[name], its[name], rtol=0, atol=tolerance, strict=True)


def assert_as_alone(result, keys, trials=None, tolerance=2e-5):
    for trial in trials or result.trials:
        alone = f"{result.output_dir}-alone-{trial.folder}"
        metrics = easydel_like.train(keys | trial.settings | {"output_dir": alone}).metrics
        assert_same_run(folder_of(result, trial), alone, tolerance)
        if "eval_loss" in metrics:
            np.testing.assert_allclose(trial.metrics["eval_loss"], metrics["eval_loss"], tolerance)


@contextlib.contextmanager
def compilations():
    """Counts the programs that are compiled, or fetched from the cache, by their names."""
    counts = Counter()

    def listener(event, _, **details):
        if event.endswith("backend_compile_duration"):
            counts[str(details.get("fun_name")).removeprefix("jit(").rstrip(")")] += 1

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield counts
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
