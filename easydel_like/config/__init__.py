"""The run configuration, and the YAML front end that reads axolotl's keys into it."""

from easydel_core.errors import UserError
from easydel_like.config.dataset import DatasetSpec
from easydel_like.config.loading import load_config
from easydel_like.config.schema import RunConfig
from easydel_like.config.task import TaskSpec

__all__ = ["DatasetSpec", "RunConfig", "TaskSpec", "UserError", "load_config"]
