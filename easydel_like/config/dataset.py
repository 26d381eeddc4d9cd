"""One entry of `datasets` or `test_datasets`."""

import codecs
import os
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from easydel_core.errors import did_you_mean

SHAPES = (
    "chat_template",
    "sharegpt",
    "prompt_completion",
    "alpaca",
    "completion",
    "input_output",
    "pretokenized",
    "memmap",
    "last_answer",
)
MAPPING_KEYS = (
    "field_instruction",
    "field_input",
    "field_output",
    "field_system",
    "system_prompt",
    "system_format",
    "format",
    "no_input_format",
)
# Of the prompt, in each of axolotl's types with fixed markup. None is the answer's first message.
PROMPT_COLUMNS = {
    "intel": "question",
    "icr": "input",
    "prompt_pairs": "prompt",
    "ultra": "prompt",
    "argilla": "instruction",
    "argilla_chat": None,
}
# Axolotl's types for preference data that go through the chat template.
PREFERENCE_CHAT_TYPES = (
    "chat_template.default",
    "chat_template.argilla",
    "chat_template.argilla_chat",
    "bradley_terry.chat_template",
)
PREFERENCE_TYPES = (
    *PREFERENCE_CHAT_TYPES,
    *(f"{markup}.{columns}" for markup in ("chatml", "llama3") for columns in PROMPT_COLUMNS),
)
PREFERENCE_MAPPING_KEYS = (
    "field_prompt",
    "field_system",
    "field_chosen",
    "field_rejected",
    "field_completion",
    "field_label",
    "prompt_format",
    "chosen_format",
    "rejected_format",
    "completion_format",
)


def _paths(value: object) -> list[object]:
    """Returns one path, or several, as a list of strings for pydantic to check."""
    items = value if isinstance(value, list | tuple) else [value]
    return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]


Paths = Annotated[list[str], BeforeValidator(_paths)]
Marker = Annotated[str, Field(min_length=1)] | Annotated[list[int], Field(min_length=1)]
Ends = Literal["turn", "all", "last", "none"]


class DatasetSpec(BaseModel):
    """Where rows come from, and how a row becomes tokens."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    path: str | None = None
    """A file, a pattern such as `data/*.jsonl`, a folder or a hub id."""
    data: Any = Field(None, exclude=True)
    """From Python, instead of `path`: a `datasets` object, a list of dicts or another iterable of
    them."""
    name: str | None = None
    """A hub data set's subset."""
    split: str | None = None
    """The split, or a slice such as `train[:10%]`. Unset, `train`; in `test_datasets`, `test` or
    `validation`."""
    data_files: Paths | dict[str, Paths] | None = None
    """Files or patterns within `path`, or a list of them for each split."""
    revision: str | None = None
    """A hub data set's branch, tag or commit."""
    streaming: bool = False
    """Read and tokenise the rows while training goes on. It needs `max_steps`."""
    weight: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """The entry's share of the training examples, relative to the other entries' weights."""
    ds_type: Literal["json", "jsonl", "csv", "tsv", "parquet", "arrow", "text"] | None = None
    """The files' format. Unset, their extension says."""
    encoding: str | None = None
    """Of text files that are not UTF-8, UTF-16 or UTF-32, such as `cp1252`."""
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """Between a table's cells. Unset, it is found from the header."""
    sample_by: Literal["line", "paragraph", "document"] = "line"
    """What makes a row of a `.txt` file."""

    type: str | dict[str, str] | None = None
    """The rows' shape, or a mapping of columns to a prompt. Unset, it is recognised by the
    columns."""
    formatting_func: Callable[..., Any] | None = Field(None, exclude=True)
    """From Python: turns a row into text, into a list of texts, or into a row of a known shape."""
    transform: str | None = None
    """For GRPO and RLOO, `module.function`: given the configuration, it returns a function that
    makes a row's `prompt`. Axolotl gives it as `type`."""
    train_on_inputs: bool | None = None
    """Supervise this entry's prompts too. Unset, it follows the run's `train_on_inputs`."""
    response_template: Marker | None = None
    """Text or token ids; only what follows its last occurrence is supervised. Rows without it are
    dropped."""
    instruction_template: Marker | None = None
    """With it, each `response_template` starts a supervised stretch, and this ends it."""

    field_weight: str | None = None
    """The column with a number that multiplies the loss of the row's tokens."""

    field: str | None = None
    """The column with plain text. Unset, `text`."""
    append_eos: bool = True
    """End text and completions with EOS, unless they end with it or with a chat's end-of-turn
    token."""
    split_long_text: bool | None = None
    """Cut long plain text into pieces, instead of `excess_length_strategy`. Unset, true for `type:
    completion`."""

    field_chosen: str = "chosen"
    """The column with a pair's better answer."""
    field_rejected: str = "rejected"
    """The column with its worse answer."""

    field_messages: str | None = None
    """The column with a chat. Unset, `messages`, `conversations` or `conversation`."""
    field_tools: str = "tools"
    """The column with tool schemas."""
    field_system: str = "system"
    """The column with a system prompt, for chats that have no system turn."""
    message_property_mappings: dict[str, str] = {}
    """The data's names for a message's keys, such as `{role: speaker, content: text}`."""
    message_field_role: str | None = None
    """The older spelling of `message_property_mappings.role`."""
    message_field_content: str | None = None
    """The older spelling of `message_property_mappings.content`."""
    message_field_training: str | None = None
    """A message's key that says whether to supervise it, over `roles_to_train`, or with what
    weight. Unset, `weight`, `loss` or another usual name."""
    roles: dict[str, list[str]] = {}
    """The data's names for each role, such as `{user: [customer]}`, beside the usual ones."""
    roles_to_train: list[str] = ["assistant"]
    """The roles whose turns are supervised."""
    train_on_eos: Ends = "turn"
    """Which end-of-turn tokens are supervised: those of trained turns, all, the last trained
    turn's, or none."""
    train_on_eot: Ends | None = None
    """The same for end-of-turn tokens other than EOS. Unset, it follows `train_on_eos`."""
    drop_system_message: bool = False
    """Leave out system turns."""
    chat_template: str | None = None
    """As the run's `chat_template`. A run has one template, since it exports one."""
    chat_template_jinja: str | None = None
    """As the run's `chat_template_jinja`."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the template, such as `enable_thinking`. A column of this name adds to them."""

    memmap_dtype: Literal["uint8", "uint16", "uint32", "uint64"] | None = None
    """Of the token ids in a file with no header. Unset, `uint16`."""
    label_mask_paths: Paths = []
    """For each token file, a file of one-byte booleans; false means no loss."""

    @field_validator("type")
    @classmethod
    def _check_type(cls, value: str | dict[str, str] | None) -> str | dict[str, str] | None:
        if isinstance(value, dict):
            valid = dict.fromkeys([*MAPPING_KEYS, *PREFERENCE_MAPPING_KEYS])
            for key in value.keys() - valid.keys():
                hint = did_you_mean(key, valid) or f" Use {', '.join(valid)}."
                raise ValueError(f"{key!r} is no key of a mapping.{hint}")
        elif value is not None and value not in (*SHAPES, *PREFERENCE_TYPES):
            hint = did_you_mean(value, (*SHAPES, *PREFERENCE_TYPES))
            raise ValueError(
                f"expected {', '.join(SHAPES)}, a type of docs/guides/preferences.md, or a "
                f"mapping of columns.{hint}"
            )
        return value

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, value: str | None) -> str | None:
        try:
            return value and codecs.lookup(value).name
        except LookupError:
            raise ValueError("expected an encoding that Python knows, such as cp1252") from None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if (self.path is None) == (self.data is None):
            raise ValueError("An entry needs either path or data.")
        if self.instruction_template and not self.response_template:
            raise ValueError("instruction_template needs response_template.")
        if self.response_template and self.train_on_inputs:
            raise ValueError("response_template and train_on_inputs are both set. Keep one.")
        return self

    @property
    def is_for_preferences(self) -> bool:
        """Whether its `type` is one that only a prompt with answers can have."""
        if isinstance(self.type, dict):
            return bool(self.type.keys() & (set(PREFERENCE_MAPPING_KEYS) - {"field_system"}))
        return self.type in PREFERENCE_TYPES

    def changed(self, *keys: str) -> list[str]:
        """Returns those of `keys` that differ from their defaults."""
        return [key for key in keys if getattr(self, key) != DatasetSpec.model_fields[key].default]
