"""The `easydel-like` command. It imports the library only once a command runs, so that `--help` is quick."""

import os
import sys

from easydel_core.errors import UserError
from easydel_like.cli.commands import app
from easydel_like.errors import TrainingDiverged


def main() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("USE_TORCH", "0")  # importing it would take seconds, for nothing
    try:
        app(prog_name="easydel-like")
    except UserError as error:
        _fail(error, 2)
    except (OSError, TrainingDiverged) as error:
        _fail(error, 1)


def _fail(error: Exception, status: int) -> None:
    print(f"error: {error}", file=sys.stderr)
    if hosts := sys.modules.get("easydel_like.runtime.hosts"):
        hosts.leave(status)
    sys.exit(status)
