"""The result of one check."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any, Literal

import jax

LONGEST_ERROR = 400  # characters; a compiler's message may hold a whole program


@dataclasses.dataclass(frozen=True)
class Outcome:
    name: str
    status: Literal["ok", "failed", "skipped"]
    detail: str = ""
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    errors: dict[str, dict[str, float | None]] = dataclasses.field(default_factory=dict)
    """For each result of a kernel, how far it is from the reference; None if it is not finite."""

    @classmethod
    def of_exception(cls, name: str, error: Exception) -> "Outcome":
        message = " ".join(str(error).split())[:LONGEST_ERROR]
        return cls(name, "failed", f"{type(error).__name__}: {message}")

    @property
    def failed(self) -> bool:
        return self.status == "failed"


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """The result of a call, and the seconds until the devices had it ready."""
    started = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return result, time.perf_counter() - started
