"""The trainers that TRL keeps under this name: `orpo`, `cpo` and `gkd`."""

import inspect
from typing import NoReturn

from easydel_like.compat.trl.missing import refuse_name


def __getattr__(name: str) -> NoReturn:
    refuse_name(__name__, name, inspect.currentframe())
