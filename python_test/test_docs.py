"""Runs each page's Python blocks in order, with a tiny model in the real one's place."""

import re
from pathlib import Path

import pytest

from easydel_like.config.reference import reference
from easydel_like.models.config import FAMILIES
from support import write_model, write_rows

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model("my-model")
    turns = [[("user", f"What follows {n}?"), ("assistant", f"{n + 1}")] for n in range(16)]
    write_rows("chats.jsonl", [{"messages": [{"role": r, "content": c} for r, c in chat]} for chat in turns])
    namespace, families = {"__name__": "__main__"}, dict(FAMILIES)
    try:
        for block in blocks(page):
            exec(block.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "my-model"), namespace)
    finally:
        FAMILIES.clear()
        FAMILIES.update(families)


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_the_configuration_page_is_the_schemas():
    assert (ROOT / "docs/configuration.md").read_text() == reference(), "run `make docs`"
