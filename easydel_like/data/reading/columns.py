"""Which columns make which shape of row."""

from easydel_core.errors import some_of
from easydel_like.config import DatasetSpec
from easydel_like.data.reading.row import Row

CHAT_COLUMNS = ("messages", "conversations", "conversation")
# Each shape and its columns, in order of precedence: data sets often keep a rendered `text` beside
# the columns that it was made from.
SIGNATURES = [
    ("pretokenized", ("input_ids",)),
    *(("chat_template", (column,)) for column in CHAT_COLUMNS),
    ("prompt_completion", ("prompt", "completion")),
    ("alpaca", ("instruction", "output")),
    ("input_output", ("segments",)),
    ("completion", ("text",)),
    ("question_answer", ("question", "answer")),
]
# Beside a question, these are part of the prompt, in a layout that only the user knows.
CONTEXT_COLUMNS = ("context", "passage", "input", "choices", "options")
# The keys of an entry that apply only to chats.
CHAT_KEYS = (
    "field_messages",
    "field_tools",
    "field_system",
    "message_property_mappings",
    "message_field_role",
    "message_field_content",
    "message_field_training",
    "roles",
    "roles_to_train",
    "train_on_eos",
    "train_on_eot",
    "drop_system_message",
    "chat_template_kwargs",
)


def expected_columns(spec: DatasetSpec) -> set[str]:
    """Returns the names that an entry's table may have in its header."""
    columns = {column for _, signature in SIGNATURES for column in signature}
    columns.update(filter(None, [spec.field, spec.field_messages]))
    columns.update([spec.field_chosen, spec.field_rejected])
    if isinstance(spec.type, dict):
        columns.update(name for key, name in spec.type.items() if key.startswith("field_") and name)
    return columns


def matching_shapes(row: Row) -> list[str]:
    """Returns the shapes whose columns a row has, the likeliest first. Raises if there are none."""
    present = [
        (shape, columns)
        for shape, columns in SIGNATURES
        if all(name in row.fields for name in columns)
        and not (shape == "question_answer" and row.first_of(CONTEXT_COLUMNS))
    ]
    filled = [
        (shape, columns)
        for shape, columns in present
        if all(row.fields[name] is not None for name in columns)
    ]
    if present:
        # With a null in the first row, the shape's own reader names the fault.
        return list(dict.fromkeys(shape for shape, _ in filled or present))
    names = list(map(str, row.fields))
    question, answer = names if len(names) == 2 else ("COLUMN", "COLUMN")
    raise row.error(
        f"no known shape has the columns {some_of(names, 8)}. Use messages; prompt and completion; "
        "question and answer; instruction and output; text; or input_ids. Or map them in the "
        f"entry: type: {{field_instruction: {question}, field_output: {answer}}}. "
        "A table needs a header line."
    )


def declared_shape(spec: DatasetSpec) -> str | None:
    """Returns the shape that an entry's keys state or imply, or None if its rows must show it."""
    if isinstance(spec.type, dict):
        return "mapping"
    if spec.type:
        return "chat_template" if spec.type == "sharegpt" else spec.type
    if spec.formatting_func:
        return None
    if spec.field_messages:
        return "chat_template"
    return "completion" if spec.field else None
