"""Gathering a configuration's mistakes, so that one attempt names them all."""

import contextlib
from collections.abc import Iterator

from easydel_core.errors import UserError


class Refusals:
    """Collects the messages of mistakes. It is true once it holds any."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._lines)

    def add(self, message: str) -> None:
        """Records a mistake, or several with a line each."""
        self._lines += message.splitlines()

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Records a `UserError` from the block, and goes on after the block."""
        try:
            yield
        except UserError as error:
            self.add(str(error))

    def raise_all(self, prefix: str = "") -> None:
        """Raises one `UserError`, with a line for each mistake, if there are any."""
        if self._lines:
            raise UserError(prefix + "\n".join(dict.fromkeys(self._lines))) from None
