"""Reward functions that other processes can import."""

import signal
import time

import jax


def low_ids(completion_ids, log_metric, **_):
    log_metric(f"scored_on_host_{jax.process_index()}", len(completion_ids))
    return [sum(token < 128 for token in ids) / len(ids) for ids in completion_ids]


def hangs_on_the_first_host(completions, trainer_state, **_):
    """In the third round it hangs there, and only the other host gets a signal."""
    if trainer_state.global_step == 2 and jax.process_index() == 0:
        time.sleep(9999)
    elif trainer_state.global_step == 2:
        signal.raise_signal(signal.SIGTERM)
    return list(range(len(completions)))
