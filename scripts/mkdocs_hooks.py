"""Adds to the site what is not under docs/: the README, linked files, and typer's command docs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[)#])")  # to a file, as the repository has it
COMMANDS = "<!-- typer -->"


class ExamplesAsCode(griffe.Extension):
    """Griffe sets a section as code only if it is headed `Examples`, and ours say `Example`."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")


def _place_in_site(path: Path) -> str:
    if path == ROOT / "README.md":
        return "index.md"
    return path.relative_to(DOCS if path.is_relative_to(DOCS) else ROOT).as_posix()


def on_files(files: Files, config: MkDocsConfig) -> None:
    outside = {ROOT / "README.md"}
    for page in [*outside, *DOCS.rglob("*.md")]:
        linked = [(page.parent / link).resolve() for link in LINK.findall(page.read_text("utf-8"))]
        outside |= {path for path in linked if path.is_file() and not path.is_relative_to(DOCS)}
    for path in outside:
        files.append(File.generated(config, _place_in_site(path), abs_src_path=str(path)))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    def in_site(link: re.Match[str]) -> str:
        target = (Path(page.file.abs_src_path).parent / link[0]).resolve()
        return os.path.relpath(_place_in_site(target), Path(page.file.src_uri).parent)

    if COMMANDS in markdown:
        typer = [sys.executable, "-m", "typer", "easydel_like.cli.commands", "utils", "docs"]
        text = subprocess.check_output([*typer, "--name", "easydel-like"], text=True)
        markdown = markdown.replace(COMMANDS, text[text.index("\n## ") :])
    return LINK.sub(in_site, markdown)
