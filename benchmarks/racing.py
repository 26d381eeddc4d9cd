"""Times the sides of a race, each as a whole process with a cold compilation cache."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping


def race(
    sides: Mapping[str, Callable[[str], None]], judge: Callable[[dict[str, str]], None]
) -> None:
    """Is the `main` of a script whose argument is the number of rounds.

    Args:
      sides: Each trains into the folder that it is given.
      judge: Is given the folder of each side's last result.
    """
    if len(sys.argv) == 3:
        sides[sys.argv[1]](sys.argv[2])
        return
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(int(sys.argv[1]) if sys.argv[1:] else 1):
            folders = {side: f"{scratch}/{side}-{number}" for side in sides}
            for side, folder in folders.items():
                cold = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}-cache"}
                started = time.perf_counter()
                subprocess.run([sys.executable, sys.argv[0], side, folder], env=cold, check=True)
                print(f"{side}: {time.perf_counter() - started:.0f} s", flush=True)
        judge(folders)
