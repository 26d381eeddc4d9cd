"""Which columns make which shape of row."""

from easydel_core.errors import some_of
from easydel_like.config import DatasetSpec
from easydel_like.data.reading.row import Row

CHAT_COLUMNS = ("messages", "conversations", "conversation")
# In order of precedence: data sets often keep a rendered `text` beside the columns that it was made from.
SIGNATURES = [
    ("pretokenized", ("input_ids",)),
    *(("chat_template", (column,)) for column in CHAT_COLUMNS),
    ("prompt_completion", ("prompt", "completion")),
    ("alpaca", ("instruction", "output")),
    ("input_output", ("segments",)),
    ("completion", ("text",)),
]
CHAT_KEYS = (
    "field_messages", "field_tools", "field_system", "message_property_mappings", "message_field_role",
    "message_field_content", "message_field_training", "roles", "roles_to_train", "train_on_eos", "train_on_eot",
    "drop_system_message", "chat_template_kwargs",
)  # fmt: skip


def expected_columns(spec: DatasetSpec) -> set[str]:
    mapping = spec.type if isinstance(spec.type, dict) else {}
    named = [spec.field, spec.field_messages, *(name for key, name in mapping.items() if key.startswith("field_"))]
    return {*filter(None, named), *(column for _, columns in SIGNATURES for column in columns)}


def matching_shapes(row: Row) -> list[str]:
    found = [shape for shape, columns in SIGNATURES if all(row.fields.get(name) is not None for name in columns)]
    # With a null in the first row, the shape's own reader names the fault.
    found = found or [shape for shape, columns in SIGNATURES if all(name in row.fields for name in columns)]
    if found:
        return list(dict.fromkeys(found))
    names = list(map(str, row.fields))
    question, answer = names if len(names) == 2 else ("COLUMN", "COLUMN")
    raise row.error(
        f"no known shape has the columns {some_of(names, 8)}. Use messages; prompt and completion; instruction and "
        f"output; text; or input_ids. Or map them in the entry: type: {{field_instruction: {question}, "
        f"field_output: {answer}}}. A table needs a header line."
    )


def declared_shape(spec: DatasetSpec) -> str | None:
    if isinstance(spec.type, dict):
        return "mapping"
    if spec.type:
        return "chat_template" if spec.type == "sharegpt" else spec.type
    if spec.formatting_func:
        return None
    return "chat_template" if spec.field_messages else "completion" if spec.field else None
