"""A program written against an earlier release finds every name and argument that it used."""

import json
from pathlib import Path

import pytest

from releases.surface import surface

PINNED = sorted(Path(__file__).parent.glob("*/surface.json"))


def breaks(then, now):
    """Lists the ways in which a call that fitted the old signature can fail or change meaning."""
    found = []
    if now["positional"][: len(then["positional"])] != then["positional"]:
        found.append(f"positional parameters were {then['positional']}")
    found += [f"{name} is gone" for name in set(then["keywords"]) - set(now["keywords"])]
    found += [f"{name} is now required" for name in set(now["required"]) - set(then["required"])]
    for name, default in then["defaults"].items():
        if now["defaults"].get(name, "absent") != default:
            found.append(f"the default of {name} was {default!r}")
    return found


@pytest.mark.parametrize("pinned", PINNED, ids=lambda path: path.parent.name)
def test_names_and_signatures_are_kept(pinned):
    then = json.loads(pinned.read_text())
    now = surface()
    assert sorted(then.keys() - now.keys()) == []
    broken = {name: breaks(then[name], now[name]) for name in then if then[name]}
    assert {name: found for name, found in broken.items() if found} == {}


def test_a_release_is_pinned():
    assert [path.parent.name for path in PINNED][:1] == ["0.1.0"]
