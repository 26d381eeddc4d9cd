"""The JSONL that `generate --prompts` writes."""

import json
from collections.abc import Sequence
from pathlib import Path

import jax

from easydel_like.data import PromptRow
from easydel_like.sampling.answers import Answer


def write_answers(answered: Sequence[tuple[PromptRow, Answer]], path: Path | None) -> None:
    """Writes a line for each answer, on the first host: to a new file, or to standard output."""
    if jax.process_index() > 0:
        return
    lines = "".join(json.dumps(_line(*each), default=str) + "\n" for each in answered)
    if path is None:
        print(lines, end="")
        return
    with path.open("x", encoding="utf-8") as file:
        file.write(lines)


def _line(row: PromptRow, answer: Answer) -> dict[str, object]:
    """Returns the row's columns and the answer's. A column with one of our names is renamed."""
    ours = {"text": answer.text, "has_stopped": answer.has_stopped, "tokens": len(answer.ids)}
    line: dict[str, object] = {}
    for name, value in row.columns.items():
        key = name
        while key in ours or (key != name and key in row.columns):
            key = f"input_{key}"
        line[key] = value
    return line | ours
