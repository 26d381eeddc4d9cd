"""How TRL reads a data set, as an entry of `datasets`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from easydel_core.errors import UserError
from easydel_like.compat.arguments import CheckedKeywords, Keys, one_of, refuse_unknown
from easydel_like.compat.data import holds_chat, holds_pair, peek
from easydel_like.compat.trl.arguments import SFTConfig

SPLITS_LONG_TEXT = {"bfd": False, "ffd": False, "bfd_split": True, "bfd-requeue": True, "wrapped": True}


@dataclasses.dataclass
class DataCollatorForCompletionOnlyLM(CheckedKeywords):
    """Supervises only what follows `response_template`, up to the next `instruction_template` if there is one."""

    response_template: str | list[int]
    instruction_template: str | list[int] | None = None
    tokenizer: Any = dataclasses.field(default=None, repr=False)
    mlm: bool = False
    # These shape a padded batch, which no script sees here.
    ignore_index: int = -100
    padding_free: bool = False
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"


def collator_keys(collator: Any, idle: list[str]) -> Keys:
    """Batches are made by the data layer, so a collator counts only for the labels that it would choose."""
    if collator is None:
        return {}
    kind = type(collator).__name__
    if not getattr(collator, "mlm", False):
        if kind == "DataCollatorForCompletionOnlyLM":
            return {name: getattr(collator, name) for name in ("response_template", "instruction_template")}
        if kind in ("DataCollatorForLanguageModeling", "DataCollatorForSeq2Seq"):
            idle.append(f"data_collator (a {kind} only pads)")
            return {}
    raise UserError(
        f"data_collator is a {kind}, which is not supported. Use DataCollatorForCompletionOnlyLM with mlm=False, or "
        "give rows of input_ids and labels."
    )


def entry_for(dataset: Any, args: SFTConfig, formatting_func: Any, masking: Keys, idle: list[str]) -> Keys:
    if isinstance(dataset, Mapping) and not all(isinstance(column, list) for column in dataset.values()):
        raise UserError(f"Expected one data set, but got several: {', '.join(map(str, dataset))}. Choose one.")
    entry, row = peek(dataset)
    options = dict(args.dataset_kwargs or {})
    refuse_unknown(options, ("skip_prepare_dataset", "add_special_tokens", "append_concat_token"), "dataset_kwargs")
    idle += [f"dataset_kwargs.{name}" for name in options]
    field, splits = (
        args.dataset_text_field or "text",
        one_of("packing_strategy", args.packing_strategy, SPLITS_LONG_TEXT),
    )
    is_text = formatting_func or (field != "text" and field in row) or not (holds_pair(row) or holds_chat(row))
    if "input_ids" in row:
        idle += ["formatting_func (the rows are tokenised already)"] * bool(formatting_func)
        entry |= {
            "type": "pretokenized",
            "train_on_inputs": args.completion_only_loss is False and not args.assistant_only_loss,
        }
    elif is_text:
        if args.assistant_only_loss:
            raise UserError("assistant_only_loss needs chats in a messages column, and no formatting_func.")
        idle += ["completion_only_loss (plain text has no prompt)"] * bool(args.completion_only_loss and not masking)
        entry |= {"formatting_func": _by_row(formatting_func, row)} if formatting_func else {"field": field}
        entry |= {"split_long_text": (args.packing and splits) or None}
    elif holds_pair(row):
        on_inputs = args.completion_only_loss is False and not args.assistant_only_loss
        entry |= {"type": "prompt_completion", "train_on_inputs": on_inputs}
    else:
        idle += ["completion_only_loss (for chats, set assistant_only_loss)"] * bool(args.completion_only_loss)
        entry |= {"type": "chat_template", "train_on_inputs": not args.assistant_only_loss}
    if args.packing and splits and ("input_ids" in row or not is_text):
        idle.append("packing_strategy (only plain text is split; other long examples are truncated)")
    return entry | masking | ({"train_on_inputs": None} if masking else {})


def _by_row(function: Callable[[Any], Any], row: Mapping[str, Any]) -> Callable[[Any], Any]:
    """Older scripts format a batch. Given one row, they would loop over the characters of its text."""
    try:
        result = function({name: [value, value] for name, value in row.items()})
    except Exception:  # it takes one row; if it fails on that too, the data layer names the row
        return function
    if isinstance(result, list) and len(result) == 2 and isinstance(result[0], str) and result[0] == result[1]:
        return lambda row: function({name: [value] for name, value in row.items()})
    return function
