"""A run configuration in which nothing is left to choose."""

from typing import Any, Self

from easydel_like.config.schema import Recomputation, RunConfig, given_keys
from easydel_like.config.section import Count, Rows


class ResolvedConfig(RunConfig):
    """A `RunConfig` whose mesh, micro-batches and recomputation are chosen.

    Where the run goes on from an adapter, that adapter's own settings are filled in too.
    """

    sharding_array: tuple[Count, Count, Count, Count]
    micro_batch_size: Rows | None = None
    gradient_accumulation_steps: Rows = 1
    gradient_checkpointing: bool | Recomputation = False

    @classmethod
    def of(cls, config: RunConfig, **changes: Any) -> Self:
        """Returns `config` with the changes, none of which may leave an `auto`."""
        return cls(**given_keys(config) | changes)

    def replace(self, **changes: Any) -> RunConfig:  # type: ignore[override]
        """Returns a plain `RunConfig`, since a change may leave something to choose again."""
        return RunConfig(**given_keys(self)).replace(**changes)
