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
_Whole = Annotated[int, BeforeValidator(_refuse_bool)]
# Every size has a limit far above any real job's, so that a slip is refused before it costs memory.
MOST_STEPS = 10**8
MOST_TOKENS = 2**22
MOST_ROWS = 2**20
MOST_TOKENS_IN_AN_UPDATE = 2**31
Count = Annotated[_Whole, Field(gt=0, le=MOST_STEPS)]
Steps = Annotated[_Whole, Field(ge=0, le=MOST_STEPS)]
Tokens = Annotated[_Whole, Field(gt=0, le=MOST_TOKENS)]
Rows = Annotated[_Whole, Field(gt=0, le=MOST_ROWS)]
Rank = Annotated[_Whole, Field(gt=0, le=2**14)]
TokenId = Annotated[_Whole, Field(ge=0)]
Share = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    """A group of keys. A subclass's docstring is its heading in the key reference."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False
    )
