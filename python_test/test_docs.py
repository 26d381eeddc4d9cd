"""The manual's code runs, and it covers the public names and keys. `make docs` checks links."""

import importlib
import inspect
import re
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace
from typing import Literal, Optional, Union

import pytest

import easydel_core
import easydel_like
from easydel_like.models.config import FAMILIES
from support import write_model, write_rows

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
API = ROOT / "docs/reference/api.md"
PUBLIC_MODULES = [
    "easydel_like",
    "easydel_like.trl",
    *(f"easydel_like.trl.experimental.{name}" for name in ("orpo", "cpo", "gkd")),
    "easydel_core",
]
keys = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/key_reference.py")))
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


def test_every_page_that_the_source_names_exists():
    named = {
        path
        for folder in ("easydel_like", "lib", "examples")
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".py", ".yaml", ".ipynb")
        for path in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text())
    }
    assert named
    assert sorted(path for path in named if not (ROOT / path).exists()) == []


def test_the_key_reference_is_current():
    assert keys.PAGE.read_text() == keys.page(), "run `make keys`"


def public_objects():
    modules = map(importlib.import_module, PUBLIC_MODULES)
    return {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}


def test_the_api_page_lists_every_public_object_and_no_other():
    public = public_objects()
    listed = {public[name] for name in re.findall(r"^::: (\S+)", API.read_text(), re.M)}
    assert [name for name, value in public.items() if value not in listed] == []


def test_a_written_page_shows_every_public_name():
    written = "".join(page.read_text() for page in PAGES if page not in (API, keys.PAGE))
    names = {*easydel_like.__all__, *easydel_core.__all__}
    assert sorted(names - set(re.findall(r"\w+", written))) == []


def is_our_method(member):
    function = member.fget if isinstance(member, property) else member
    return inspect.isroutine(function) and str(getattr(function, "__module__", "")).startswith(
        "easydel"
    )


def test_every_public_name_has_a_docstring():
    docstrings = {}
    for name, value in public_objects().items():
        # Python gives a dataclass or a named tuple its signature as a docstring.
        docstrings[name] = re.sub(rf"^{value.__name__}\(.*\)$", "", value.__doc__ or "")
        for member, inner in inspect.getmembers(value) if inspect.isclass(value) else ():
            if not member.startswith("_") and is_our_method(inner):
                docstrings[f"{name}.{member}"] = inspect.getdoc(inner)
    assert "easydel_like.trl.SFTTrainer.train" in docstrings
    assert [name for name, text in docstrings.items() if not text] == []


def test_a_type_reads_the_same_however_python_holds_its_union():
    spellings = [
        Literal["auto"] | int | None,
        Union[None, int, Literal["auto"]],  # noqa: UP007
        Optional[int | Literal["auto"]],  # noqa: UP045
    ]
    assert {keys.type_name(spelling) for spelling in spellings} == {"int or `auto`"}


def test_the_key_reference_gives_types_and_marks_what_a_resume_keeps():
    page = keys.page()
    assert "| `lora_r` † | int |" in page
    assert "| `save_total_limit` | int | `4` |" in page
