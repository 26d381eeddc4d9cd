"""An entry's `transform`: a user's function that makes prompts of its rows."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from easydel_core.errors import UserError
from easydel_like.config import RunConfig
from easydel_like.data.entry import Entry
from easydel_like.data.reading.row import Fields, Row
from easydel_like.data.reading.sources import as_row
from easydel_like.data.tokenizer import Tokenizer
from easydel_like.runtime.importing import import_function

ALL_COLUMNS = "__all__"  # as axolotl spells it in `remove_columns`


def transform_of(entry: Entry) -> Callable[[Row], Row]:
    """Returns what the entry's `transform` or `formatting_func` does to a row of prompts."""
    spec = entry.spec
    removed: list[str] = []
    if spec.transform:
        function, removed = _row_function(spec.transform, entry.config, entry.vocabulary.tokenizer)
    elif spec.formatting_func:
        function = spec.formatting_func
    else:
        return lambda row: row

    def transformed(row: Row) -> Row:
        try:
            result = function(Fields(row.fields))
        except Exception as error:
            raise row.error(f"the entry's function raised {error!r}. Mend either.") from error
        changes = as_row({"prompt": result} if isinstance(result, str) else result, row.where)
        gone = row.fields if ALL_COLUMNS in removed else removed
        kept = {name: value for name, value in row.fields.items() if name not in gone}
        return as_row(kept | changes.fields, row.where)

    return transformed


def _row_function(
    name: str, config: RunConfig, tokenizer: Tokenizer
) -> tuple[Callable[..., Any], list[str]]:
    """Calls a transform as axolotl does. Returns its function of a row, and the columns to drop."""
    make = import_function(name, "A data set's transform")
    remedy = (
        "A transform takes the configuration, and returns a function of a row, or that function "
        "and {'remove_columns': [...]}."
    )
    try:
        made = make(config)
    except Exception as error:
        raise UserError(f"The transform {name} raised {error!r}. {remedy}") from error
    match made:
        case (function, dict(options)) if callable(function):
            pass
        case function if callable(function):
            options = {}
        case _:
            raise UserError(f"The transform {name} returned {made!r:.80}. {remedy}")
    if others := [key for key in options if key != "remove_columns"]:
        raise UserError(f"The transform {name} sets {others[0]}, which is not supported. {remedy}")
    if "tokenizer" in inspect.signature(function).parameters:
        function = partial(function, tokenizer=tokenizer)
    removed = options.get("remove_columns") or []
    return function, [removed] if isinstance(removed, str) else list(removed)
