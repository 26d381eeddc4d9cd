"""`trainer.accelerator`: what scripts ask of accelerate about the hosts."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

from easydel_like.compat.trl.missing import ExplainsMissing
from easydel_like.runtime import hosts


class Accelerator(ExplainsMissing):
    """Tells the hosts apart. A process here is a host, which drives all of its devices."""

    _remedy = (
        "The trainer places the model and the data itself. To collect values from the hosts, use "
        "jax.experimental.multihost_utils."
    )
    is_local_main_process = True
    local_process_index = 0

    @property
    def process_index(self) -> int:
        """This host's number."""
        return jax.process_index()

    @property
    def num_processes(self) -> int:
        """The number of hosts."""
        return jax.process_count()

    @property
    def is_main_process(self) -> bool:
        """Whether this is the first host."""
        return self.process_index == 0

    def print(self, *values: object, **options: Any) -> None:
        """Prints on the first host only."""
        if self.is_main_process:
            print(*values, **options)

    def wait_for_everyone(self) -> None:
        """Returns once every host has called it."""
        hosts.from_all_hosts(None)

    @contextlib.contextmanager
    def main_process_first(self) -> Iterator[None]:
        """Runs a block on the first host, and then on the others."""
        if not self.is_main_process:
            self.wait_for_everyone()
        yield
        if self.is_main_process:
            self.wait_for_everyone()

    def unwrap_model(self, model: Any) -> Any:
        """Returns the model, which nothing wraps here."""
        return model
