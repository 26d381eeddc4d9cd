"""TRL's mixtures of data sets, which a script loads with the `datasets` library."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from easydel_core.errors import UserError
from easydel_like.compat.arguments import CheckedKeywords

SPLIT_SEED = 0  # every host, and a resumed run, must hold out the same rows


@dataclasses.dataclass
class DatasetConfig(CheckedKeywords):
    """One data set of a mixture. The first five fields are those of `datasets.load_dataset`.

    Args:
      columns: The only columns to keep.
      fraction: Its share of the mixture's rows, relative to the others' fractions. Set it for all
        or for none. No row is repeated, so the scarcest data set limits the mixture.

    Example:
      >>> DatasetConfig("json", data_files="chats.jsonl", columns=["messages"])
    """

    path: str
    name: str | None = None
    data_dir: str | None = None
    data_files: str | list[str] | dict[str, str] | None = None
    split: str = "train"
    columns: list[str] | None = None
    fraction: float | None = None


@dataclasses.dataclass
class DatasetMixtureConfig(CheckedKeywords):
    """The data sets that `get_dataset` joins.

    Args:
      datasets: A `DatasetConfig` for each, or a dict of its fields.
      streaming: Whether to load them as streams.
      test_split_size: The share of the rows to hold out as "test", or their number.

    Example:
      >>> DatasetMixtureConfig([{"path": "json", "data_files": "chats.jsonl"}], test_split_size=0.1)
    """

    datasets: list[DatasetConfig] = dataclasses.field(default_factory=list)
    streaming: bool = False
    test_split_size: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.datasets, list | tuple):
            raise UserError(f"datasets is {self.datasets!r:.60}: expected a list of entries.")
        self.datasets = [_as_entry(entry) for entry in self.datasets]


def _as_entry(entry: Any) -> DatasetConfig:
    if isinstance(entry, Mapping) and "path" in entry:
        return DatasetConfig(**entry)
    if not hasattr(entry, "path"):
        raise UserError(f"An entry of datasets is {entry!r:.60}: expected one with a `path`.")
    return entry


def get_dataset(mixture_config: DatasetMixtureConfig) -> Any:
    """Loads a mixture's data sets, and joins them in their order.

    Args:
      mixture_config: A `DatasetMixtureConfig`.

    Returns:
      A `datasets.DatasetDict` of "train", and of "test" if `test_split_size` is set.

    Example:
      >>> mixture = DatasetMixtureConfig([DatasetConfig("json", data_files="chats.jsonl")])
      >>> rows = get_dataset(mixture)["train"]
    """
    import datasets  # slow to import

    entries = mixture_config.datasets
    held_out = mixture_config.test_split_size
    if not entries:
        raise UserError("The mixture is empty. Give datasets at least one entry with a `path`.")
    fractions = _fractions(entries)
    if mixture_config.streaming and (fractions or held_out):
        raise UserError(
            "fraction and test_split_size need the number of rows. Set streaming to false."
        )
    parts = []
    for entry in entries:
        part = datasets.load_dataset(
            entry.path,
            entry.name,
            data_dir=entry.data_dir,
            data_files=entry.data_files,
            split=entry.split,
            streaming=mixture_config.streaming,
        )
        parts.append(part if entry.columns is None else part.select_columns(entry.columns))
    if fractions:
        pairs = list(zip(parts, fractions, strict=True))
        total = min(len(part) / share for part, share in pairs if share)
        parts = [part.select(range(round(total * share))) for part, share in pairs]
    joined = datasets.concatenate_datasets(parts)
    if not held_out:
        return datasets.DatasetDict(train=joined)
    size = int(held_out) if held_out >= 1 else held_out  # a flag's count arrives as a float
    return joined.train_test_split(test_size=size, seed=SPLIT_SEED)


def _fractions(entries: list[DatasetConfig]) -> list[float]:
    """Returns each entry's share of the mixture, or nothing if none is set."""
    given = [entry.fraction for entry in entries if entry.fraction is not None]
    if given and (len(given) < len(entries) or min(given) < 0 or not any(given)):
        raise UserError(
            f"The data sets' fractions are {[entry.fraction for entry in entries]}. Give every "
            "one a fraction, none below 0 and one above, or give none."
        )
    return [fraction / sum(given) for fraction in given]
