"""Where a row keeps its prompt, and the forms in which a cell holds a chat."""

import re
from typing import Any

from easydel_like.data.reading.columns import CHAT_COLUMNS
from easydel_like.data.reading.row import Row

Content = str | list[Any]  # text, or messages
# These hold what a user asks, where `prompt` may also hold a text to continue.
QUESTION_COLUMNS = ("question", "instruction", "input", "query", "problem")
PROMPT_COLUMNS = ("prompt", *CHAT_COLUMNS, *QUESTION_COLUMNS)
STARTS_AS_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")
NAMES_A_SPEAKER = re.compile(
    r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']"""
)
TRANSCRIPT_TURN = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


def content_of(row: Row, column: str) -> Content:
    """Returns a column as text or as messages, which a table holds as JSON text."""
    value = row.required(column)
    if isinstance(value, str) and STARTS_AS_MESSAGES.match(value) and NAMES_A_SPEAKER.search(value):
        value = row.parsed(column, value)
    return as_content(row, column, value)


def as_content(row: Row, column: str, value: object) -> Content:
    """Returns a value as it stands. A lone message becomes a list."""
    if isinstance(value, dict):
        return [value]
    return value if isinstance(value, list) else row.as_text(column, value)


def prompt_of(row: Row, column: str) -> Content:
    """Returns the prompt in a column. Alpaca's `input` follows its `instruction`."""
    if column in CHAT_COLUMNS:
        return as_content(row, column, row.parsed(column, row.required(column)) or [])
    prompt = content_of(row, column)
    if column == "instruction" and isinstance(prompt, str):
        return "\n\n".join(filter(None, [prompt, row.text("input", optional=True)]))
    return prompt


def as_messages(content: Content, role: str) -> list[Any]:
    """Returns messages as they are, and a text as one turn of `role`."""
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def with_transcript_split(content: Content) -> Content:
    """Returns the turns of a text in hh-rlhf's form, with `Human:` and `Assistant:`."""
    if not isinstance(content, str):
        return content
    before, *parts = TRANSCRIPT_TURN.split(content)
    if before or parts[:1] != ["Human"] or "Assistant" not in parts[::2]:
        return content
    turns = list(zip(parts[::2], parts[1::2], strict=True))
    if len(turns) % 2 == 0 and not turns[-1][1].strip():  # a prompt ends by inviting the answer
        turns.pop()
    return [{"role": speaker.lower(), "content": text} for speaker, text in turns]
