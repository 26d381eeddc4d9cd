import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("chosen", "expected"), [("NOTSET", "INFO"), ("ERROR", "ERROR"), ("DEBUG", "DEBUG")]
)
def test_a_level_set_before_the_lazy_imports_is_kept(chosen, expected):
    script = f"""
import logging, easydel_like
logger = logging.getLogger("easydel_like")
logger.setLevel(logging.{chosen})
easydel_like.load_config
assert logger.handlers, "nothing was imported"
assert logger.level == logging.{expected}, logger.level
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
