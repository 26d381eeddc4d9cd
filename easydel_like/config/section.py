"""What the run configuration's groups of keys are made of."""

from typing import Annotated, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


class FixedOnResume:
    """Marks a key that shapes the data order, the loss, the trained state or the best step."""


Value = TypeVar("Value")
Fixed = Annotated[Value, FixedOnResume]  # a resumed run must have the same value
Count = Annotated[int, BeforeValidator(_refuse_bool), Field(gt=0)]
TokenId = Annotated[int, BeforeValidator(_refuse_bool), Field(ge=0)]
Share = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    """A group of keys. A subclass's docstring is its heading in the key reference."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False
    )
