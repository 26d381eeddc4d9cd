"""How the hosts of a pod share the tokenising of an entry. Every host calls each together."""

import io
import itertools
import pickle
from collections.abc import Iterator
from concurrent.futures import Future

import jax
import numpy as np

from easydel_like.data.reading.row import Row
from easydel_like.data.spreading import Submit
from easydel_like.data.tokenizing import Outcome
from easydel_like.runtime.hosts import from_all_hosts, gather_bytes, together


def is_worth_sharing(key: str | None, is_cached: bool) -> bool:
    """Whether all hosts have the same entry to tokenise, and some lack its tokens."""
    together(lambda: None)  # a host may have failed since the last collective
    keys, are_cached = zip(*from_all_hosts([key, is_cached]), strict=True)
    return key is not None and len(set(keys)) == 1 and not all(are_cached)


def on_all_hosts(submit: Submit, tasks: Iterator[list[Row]], count: int) -> Iterator[Outcome]:
    """Each round, every host does `count` tasks, while it stores the round before."""
    together(lambda: None)
    count = min(from_all_hosts(count))

    def start_round() -> tuple[int, list[Future[Outcome]]]:
        own = []
        total = 0
        for task in itertools.islice(tasks, count * jax.process_count()):
            if total // count == jax.process_index():
                own.append(submit(task))
            total += 1
        return total, own

    def sent(own: list[Future[Outcome]]) -> bytes:
        return b"".join(pickle.dumps(each.result()) for each in own)

    total, own = together(start_round)
    while total:
        following = together(start_round)
        received = io.BytesIO(gather_bytes(np.frombuffer(together(sent, own), np.uint8)).data)
        for _ in range(total):
            yield pickle.load(received)
        total, own = following
