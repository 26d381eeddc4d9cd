"""Rows that hold a prompt for the model to answer. Their other columns are kept for its rewards."""

from easydel_core.errors import UserError, some_of
from easydel_like.data.groups import Columns, Group
from easydel_like.data.images.parts import IMAGE_COLUMNS
from easydel_like.data.reading.columns import CHAT_COLUMNS
from easydel_like.data.reading.prompts import (
    PROMPT_COLUMNS,
    as_content,
    as_messages,
    prompt_of,
    with_transcript_split,
)

CHAT_TYPES = ("chat_template", "sharegpt", "last_answer")


def read_prompt(columns: Columns) -> Group:
    """Returns a row's prompt, with no answer. Under a chat's `type`, a text is a user's turn."""
    entry = columns.entry
    spec = entry.spec
    row = columns.row
    if spec.type not in (None, "completion", *CHAT_TYPES):
        raise UserError(
            f"{spec.path or 'The data'} must hold prompts for the model to answer, so its type is "
            "unset or chat_template. Name the prompts' column with `field`, or make them with "
            "`transform`."
        )
    if entry.imager is None and (media := row.first_of(IMAGE_COLUMNS)):
        raise row.error(f"it has {media}, but this model reads text alone. Leave it out.")
    entry.keys_used.add("field")
    column = spec.field or spec.field_messages or row.first_of(PROMPT_COLUMNS)
    if column is None and entry.config.environment_factory:  # its `reset` writes the prompt
        return Group([], prompt=[{"role": "user", "content": ""}])
    if column is None:
        raise row.error(
            f"it has no prompt, only the columns {some_of(list(map(str, columns)), 8)}. "
            f"Call one {' or '.join(PROMPT_COLUMNS[:2])}, or name it with `field`."
        )
    is_chat = spec.type in CHAT_TYPES or entry.config.has_tools
    if column in CHAT_COLUMNS or column == spec.field_messages:
        prompt = as_content(row, column, row.parsed(column, row.required(column)))
    elif entry.config.data_version == 1:
        prompt = as_content(row, column, row.required(column))
    else:
        prompt = prompt_of(row, column)
        prompt = with_transcript_split(prompt) if is_chat else prompt
    if isinstance(prompt, str):
        if not prompt.strip():
            raise row.error(f"{column} is empty. Fill it in, or remove the row.")
        return Group([], prompt=as_messages(prompt, "user") if is_chat else prompt)
    last = entry.chat_reader.read(row, prompt, []).messages[-1:] if column == "prompt" else []
    if last and last[0]["role"] == "assistant":
        raise row.error(
            "its prompt ends with the assistant's turn, which cannot be continued. End it with "
            "the user's."
        )
    return Group([], prompt=prompt)
