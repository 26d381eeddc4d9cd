"""Where a run's batches come from: the data, or the model's own samples."""

from collections.abc import Callable
from typing import NamedTuple

from easydel_like.data import Batch
from easydel_like.online.feed import OnlineFeed
from easydel_like.online.rollouts import Current
from easydel_like.outputs.run_folder import RunFolder
from easydel_like.reporting.callback import Record
from easydel_like.step.feed import Feed


class Feeding(NamedTuple):
    """A run's batches."""

    next_batch: Callable[[int], tuple[Batch, Record]]  # after so many steps, with its own metrics
    reads_weights: bool = False  # so a batch cannot be made before the last update is over
    saved_after: Callable[[int], str | None] = lambda step: None  # for that step's checkpoint


def from_data(feed: Feed) -> Feeding:
    return Feeding(lambda step: (feed.batch(step), {}))


def from_samples(feed: OnlineFeed, current: Callable[[], Current], folder: RunFolder) -> Feeding:
    return Feeding(
        next_batch=lambda step: feed.batch(current(), folder.write_completions),
        reads_weights=True,
        saved_after=feed.saved_after,
    )
