"""Each method's data and batches are those of the last release, so its runs go on unchanged."""

import json
from pathlib import Path

import pytest

from releases.batches import JOBS, described
from support import write_model

PINNED = json.loads(Path(__file__).with_name("0.2.0").joinpath("batches.json").read_text())


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("pinned") / "base")


@pytest.mark.parametrize("name", JOBS)
def test_the_first_batches_are_as_they_were(name, base):
    assert described(name, base) == PINNED[name]
