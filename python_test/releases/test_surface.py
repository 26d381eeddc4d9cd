"""A program written against an earlier release finds what it used, or an upgrade step."""

import json
import re
from functools import partial
from pathlib import Path

import pytest

from releases.surface import surface

PINNED = sorted(Path(__file__).parent.glob("*/surface.json"))
CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"


def breaks(then, now, is_explained):
    """Lists the ways in which a call that fitted the old signature can fail or change meaning."""
    found = []
    if now["positional"][: len(then["positional"])] != then["positional"]:
        found.append(f"positional parameters were {then['positional']}")
    unnamed = set(then["keywords"]) - set(now["keywords"])
    # A function that has begun to take any keyword hands the old ones on.
    passed_on = unnamed if now["passes_on"] and not then.get("passes_on") else set()
    found += [f"{name} is gone" for name in unnamed - passed_on]
    found += [f"{name} is now required" for name in set(now["required"]) - set(then["required"])]
    for name, default in then["defaults"].items():
        has_changed = name not in passed_on and now["defaults"].get(name, "absent") != default
        if has_changed and not is_explained(name):
            found.append(f"the default of {name} was {default!r}")
    return found


def unexplained(gone, changelog):
    """Lists the names that no code in the changelog spells. A class stands for its members."""
    code = " ".join(re.findall(r"`([^`]*)`", changelog))
    named = set(re.findall(r"[\w-]+", code))
    outermost = [name for name in gone if name.rpartition(".")[0] not in gone]
    return sorted(name for name in outermost if re.split(r"[. ]", name)[-1] not in named)


def test_only_a_name_in_code_explains_a_removal():
    gone = {"lib.Old", "lib.Old.size", "lib.Kept.width", "key depth", "command train --dry-run"}
    changelog = "`lib.Old` and `--dry-run` are gone. Set the width with `max_depth`."
    assert unexplained(gone, changelog) == ["key depth", "lib.Kept.width"]


@pytest.mark.parametrize("pinned", PINNED, ids=lambda path: path.parent.name)
def test_names_and_signatures_are_kept(pinned):
    then = json.loads(pinned.read_text())
    now = surface()
    changelog = CHANGELOG.read_text()
    assert unexplained(then.keys() - now.keys(), changelog) == []

    def explains_default(name, parameter):
        return f"`{name.rpartition('.')[2]}.{parameter}`" in changelog

    kept = [name for name in then if then[name] and name in now]
    broken = {x: breaks(then[x], now[x], partial(explains_default, x)) for x in kept}
    assert {name: found for name, found in broken.items() if found} == {}


def test_a_release_is_pinned():
    assert [path.parent.name for path in PINNED][:1] == ["0.1.0"]
