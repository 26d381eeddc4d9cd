"""Where compiled programs are kept by default."""

import subprocess
import sys

import pytest

from support import environment

SHOW = "import easydel_like, jax; easydel_like.start_runtime(); print(jax.config.values[%r])"


@pytest.mark.parametrize(("devices", "folder"), [(1, "/cache/easydel-like/compiled"), (2, "None")])
def test_only_a_lone_cpu_device_gets_the_cache(devices, folder):
    variables = environment(devices, XDG_CACHE_HOME="/cache")
    del variables["JAX_COMPILATION_CACHE_DIR"]
    program = [sys.executable, "-c", SHOW % "jax_compilation_cache_dir"]
    assert subprocess.check_output(program, env=variables, text=True).strip() == folder
