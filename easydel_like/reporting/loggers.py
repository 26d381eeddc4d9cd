"""The loggers that a configuration asks for."""

from easydel_like.config import RunConfig
from easydel_like.reporting.callback import Callback


def configured_loggers(config: RunConfig) -> list[Callback]:
    return []
