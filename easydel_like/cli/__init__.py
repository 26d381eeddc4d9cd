"""The `easydel-like` command.

It imports the library only once a command runs, so that `--help` is quick.
"""

import sys
from typing import NoReturn

from easydel_core.errors import UserError
from easydel_like.cli.commands import app
from easydel_like.errors import TrainingDiverged
from easydel_like.runtime.environment import prepare_command


def main() -> None:
    """Runs the command line. A user's mistake exits with 2, and a failed run with 1."""
    prepare_command()
    try:
        app(prog_name="easydel-like")
    except UserError as error:
        _fail(error, 2)
    except (OSError, TrainingDiverged) as error:
        _fail(error, 1)


def _fail(error: Exception, status: int) -> NoReturn:
    print(f"error: {error}", file=sys.stderr)
    # Other hosts can be waiting only if this module has been imported.
    if hosts := sys.modules.get("easydel_like.runtime.hosts"):
        hosts.leave(status)
    sys.exit(status)
