"""The examples in the docstrings of `easydel_core` run as they are written."""

import doctest
import importlib

import pytest

MODULES = ["errors", "linear_loss", "loss", "mesh", "optimizers", "schedules", "sparsity"]


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_print_what_they_say(name):
    results = doctest.testmod(importlib.import_module(f"easydel_core.{name}"))
    assert results.attempted > 0
    assert results.failed == 0
