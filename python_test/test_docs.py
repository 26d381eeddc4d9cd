"""The manual's code runs, its links lead somewhere, and its generated pages are current."""

import dataclasses
import re
import shutil
from pathlib import Path
from typing import Literal, Optional, Union

import pytest

import easydel_core
import easydel_like
from easydel_like.models.config import FAMILIES
from easydel_like.reference import PAGES as GENERATED
from easydel_like.reference import api, docstrings, keys
from support import write_model, write_rows

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REAL_MODEL = re.compile(r"HuggingFaceTB/SmolLM2-135M(-Instruct)?")


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


def write_what_pages_read():
    """Fills the working folder: `my-model`, `chats.jsonl`, and `examples/` made tiny."""
    write_model("my-model")
    rows = [
        {
            "messages": [
                {"role": "user", "content": f"What follows {n}?"},
                {"role": "assistant", "content": f"{n + 1}"},
            ]
        }
        for n in range(16)
    ]
    write_rows("chats.jsonl", rows)
    Path("examples").mkdir()
    shutil.copy("chats.jsonl", "examples/demo.jsonl")
    for config in (ROOT / "examples").glob("*.yaml"):
        Path("examples", config.name).write_text(REAL_MODEL.sub("my-model", config.read_text()))


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    """Runs a page's Python blocks in order, with a tiny model in the real one's place."""
    monkeypatch.chdir(tmp_path)
    write_what_pages_read()
    namespace = {"__name__": "__main__"}
    families = dict(FAMILIES)
    try:
        for number, block in enumerate(blocks(page), start=1):
            code = REAL_MODEL.sub("my-model", block)
            exec(compile(code, f"{page.name}, block {number}", "exec"), namespace)
    finally:
        FAMILIES.clear()
        FAMILIES.update(families)


def test_links_lead_somewhere():
    broken = [
        (page.name, link)
        for page in PAGES
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
        if not (page.parent / link).exists()
    ]
    assert broken == []


@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_page_is_current(name):
    assert (ROOT / "docs" / name).read_text() == GENERATED[name](), "run `make docs`"


def test_a_written_page_shows_every_public_name():
    written = "".join(page.read_text() for page in PAGES if page.name not in GENERATED)
    names = {*easydel_like.__all__, *easydel_core.__all__}
    assert sorted(names - set(re.findall(r"\w+", written))) == []


def test_every_public_name_has_a_docstring():
    documented = {}
    for public in api.public_names():
        documented[f"{public.module}.{public.name}"] = public.value
        if isinstance(public.value, type):
            for name, member in api.members(public.value).items():
                documented[f"{public.module}.{public.name}.{name}"] = member
    assert "easydel_like.trl.SFTTrainer.train" in documented
    missing = [name for name, value in documented.items() if not docstrings.docstring(value)]
    assert not missing, "\n".join(missing)


def test_a_docstring_that_python_made_up_does_not_count():
    @dataclasses.dataclass
    class Bare:
        size: int

    assert docstrings.docstring(Bare) == ""


@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_page_holds_no_text_of_pythons_or_typers(name):
    """Their reprs and their names for types change between versions."""
    foreign = r" at 0x|<(?:class|function|factory)|typing\.|Optional\[|Sentinel|INTEGER|\[OPTIONS\]"
    assert re.findall(foreign, GENERATED[name]()) == []


def test_a_type_reads_the_same_however_python_holds_its_union():
    spellings = [
        Literal["auto"] | int | None,
        Union[None, int, Literal["auto"]],  # noqa: UP007
        Optional[int | Literal["auto"]],  # noqa: UP045
    ]
    assert {keys.type_name(spelling) for spelling in spellings} == {"int or `auto`"}


def test_a_docstring_reads_the_same_whether_or_not_python_strips_its_indent():
    def function(): ...

    expected = ["Adds.", "- `x`: A long meaning.", "Returns: The sum."]
    for indent in ("", "    "):  # Python 3.13 strips it, and 3.12 does not
        lines = ["Adds.", "", "Args:", "  x: A long", "    meaning.", "", "Returns:", "  The sum."]
        function.__doc__ = f"\n{indent}".join(lines)
        assert docstrings.as_markdown(docstrings.docstring(function)) == expected


def test_the_key_reference_gives_types_and_marks_what_a_resume_keeps():
    page = keys.page()
    assert "| `lora_r` † | int |" in page
    assert "| `save_total_limit` | int | `4` |" in page
