"""Each method's data and batches are those of the last release, so its runs go on unchanged."""

import json
import math
from pathlib import Path

import pytest

from releases.batches import JOBS, described
from support import write_model

PINNED = json.loads(Path(__file__).with_name("0.2.0").joinpath("batches.json").read_text())
LAID_OUT_ANEW = "dpo with a common start"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("pinned") / "base")


@pytest.mark.parametrize("name", [name for name in JOBS if name != LAID_OUT_ANEW])
def test_the_first_batches_are_as_they_were(name, base):
    assert described(name, base) == PINNED[name]


def test_pairs_with_a_common_start_are_the_same_data_in_fewer_positions(base):
    now, then = described(LAID_OUT_ANEW, base), PINNED[LAID_OUT_ANEW]
    assert now["data"] == then["data"]
    assert math.prod(now["shape"]) < math.prod(then["shape"])
