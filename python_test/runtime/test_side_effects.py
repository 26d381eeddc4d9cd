"""What the library changes in the process around it, and what it leaves to the user."""

import logging
import os
import subprocess
import sys

import pytest

from easydel_like.runtime import environment
from easydel_like.runtime.quiet import quieten_orbax

# The first round of imports loads other libraries, whose effects are not ours. The second runs our
# modules alone, from a clean state.
IMPORT_TWICE = """
import importlib, logging, os, pkgutil, signal, sys, warnings
import jax

def import_everything():
    for package in ("easydel_core", "easydel_like"):
        path = importlib.import_module(package).__path__
        for module in pkgutil.walk_packages(path, package + "."):
            if not module.name.endswith("__main__"):
                importlib.import_module(module.name)

def state():
    loggers = ["", "absl", "jax", "transformers", "huggingface_hub", "datasets"]
    return {
        "hooks": (sys.excepthook, sys.unraisablehook, sys.stdout, sys.stderr),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "levels": {name: logging.getLogger(name).level for name in loggers},
        "variables": dict(os.environ),
        "filters": list(warnings.filters),
        "jax": {name: jax.config.values[name] for name in jax_settings},
    }

jax_settings = dict(jax.config.values)
variables = dict(os.environ)
import_everything()
assert logging.getLogger("absl").level == logging.NOTSET
assert {name: jax.config.values[name] for name in jax_settings} == jax_settings
for name in [name for name in sys.modules if name.startswith("easydel_")]:
    del sys.modules[name]
os.environ.clear()
os.environ.update(variables)
warnings.resetwarnings()

before = state()
import_everything()
print([name for name, value in state().items() if value != before[name]])
"""


def test_importing_changes_nothing_in_the_process():
    done = subprocess.run([sys.executable, "-c", IMPORT_TWICE], capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr


@pytest.mark.parametrize(
    ("users", "expected"), [(logging.NOTSET, logging.CRITICAL), (logging.INFO, logging.INFO)]
)
def test_orbax_is_quietened_unless_the_user_set_its_level(monkeypatch, caplog, users, expected):
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    with caplog.at_level(users, "absl"):
        quieten_orbax.__wrapped__()
        assert logging.getLogger("absl").level == expected


def test_variables_for_libtpu_yield_to_the_users_and_do_not_last(monkeypatch):
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "mine")
    monkeypatch.delenv("TPU_ACCELERATOR_TYPE", raising=False)
    before = dict(os.environ)
    with environment.offline_compiler("v4-8"):
        assert os.environ["TPU_WORKER_HOSTNAMES"] == "mine"
        assert os.environ["TPU_ACCELERATOR_TYPE"] == "v4-8"
    assert dict(os.environ) == before


@pytest.mark.parametrize(("use_torch", "is_hidden"), [("0", True), ("1", False)])
def test_torch_is_hidden_on_request_and_only_for_a_while(monkeypatch, use_torch, is_hidden):
    monkeypatch.setenv("USE_TORCH", use_torch)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.delitem(sys.modules, "transformers", raising=False)
    with environment.importing_transformers():
        assert ("torch" in sys.modules) == is_hidden
    assert "torch" not in sys.modules
