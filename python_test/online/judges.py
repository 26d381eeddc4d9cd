"""A reward function that other processes can import."""

import jax


def low_ids(completion_ids, log_metric, **_):
    log_metric(f"scored_on_host_{jax.process_index()}", len(completion_ids))
    return [sum(token < 128 for token in ids) / len(ids) for ids in completion_ids]
