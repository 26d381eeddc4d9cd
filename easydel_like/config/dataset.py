"""One entry of `datasets` or `test_datasets`."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class DatasetSpec(BaseModel):
    """Where rows come from, and how a row becomes tokens."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    path: str | None = None
    """A file, a folder or a hub id."""
    data: Any = Field(None, exclude=True)
    """From Python, instead of `path`: a `datasets` object, a list of dicts or another iterable of them."""
    type: str | dict[str, str] | None = None
    """The rows' shape. Unset, it is recognised by the columns."""
    formatting_func: Callable[..., Any] | None = Field(None, exclude=True)
    """From Python: turns a row into text, or into a row of a known shape."""
