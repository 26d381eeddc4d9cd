"""How TRL reads a data set, as an entry of `datasets`."""

import dataclasses
from collections.abc import Mapping

from easydel_core.errors import UserError
from easydel_like.compat.arguments import CheckedKeywords, Keys, one_of, refuse_unknown
from easydel_like.compat.data import Dataset, FormattingFunction, Row, holds_chat, holds_pair, peek
from easydel_like.compat.trl.arguments import SFTConfig
from easydel_like.data.tokenizer import Tokenizer

# By `packing_strategy`.
SPLITS_LONG_TEXT = {
    "bfd": False,
    "ffd": False,
    "bfd_split": True,
    "bfd-requeue": True,
    "wrapped": True,
}
DATASET_KWARGS = ("skip_prepare_dataset", "add_special_tokens", "append_concat_token")
# Collators are known by name, since TRL's own classes cannot be imported without torch.
MASKING_COLLATOR = "DataCollatorForCompletionOnlyLM"
PADDING_COLLATORS = ("DataCollatorForLanguageModeling", "DataCollatorForSeq2Seq")


@dataclasses.dataclass
class DataCollatorForCompletionOnlyLM(CheckedKeywords):
    """Supervises only the responses in a text. Rows with no response are dropped and counted.

    The arguments that are not listed shape a padded batch in TRL, and have no effect here.

    Args:
      response_template: The text or token ids that come before a response.
      instruction_template: The text or token ids that end a response. With it, every response is
        supervised. Without it, only the last is.
      mlm: It must be False.

    Example:
      >>> collator = DataCollatorForCompletionOnlyLM("### Answer:")
      >>> SFTTrainer("my-model", data_collator=collator, train_dataset="texts.jsonl")
    """

    response_template: str | list[int]
    instruction_template: str | list[int] | None = None
    tokenizer: Tokenizer | None = dataclasses.field(default=None, repr=False)
    mlm: bool = False
    ignore_index: int = -100
    padding_free: bool = False
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"


def collator_keys(collator: object, no_effect: list[str]) -> Keys:
    """Returns the keys of an entry that choose the labels as a collator would.

    Nothing else of a collator counts, since the data package makes the batches.
    """
    if collator is None:
        return {}
    kind = type(collator).__name__
    is_causal = not getattr(collator, "mlm", False)
    if is_causal and kind == MASKING_COLLATOR:
        names = ("response_template", "instruction_template")
        return {name: getattr(collator, name) for name in names}
    if is_causal and kind in PADDING_COLLATORS:
        no_effect.append(f"data_collator (a {kind} only pads)")
        return {}
    raise UserError(
        f"data_collator is a {kind}, which is not supported. Use {MASKING_COLLATOR} with "
        "mlm=False, or give rows of input_ids and labels."
    )


def entry_for(
    dataset: Dataset,
    args: SFTConfig,
    formatting_func: FormattingFunction | None,
    masking: Keys,
    no_effect: list[str],
) -> Keys:
    """Returns the entry of `datasets` that reads and supervises the rows as TRL would.

    Args:
      dataset: The data. Its first row decides the shape.
      args: The trainer's settings.
      formatting_func: The script's function from a row to text, if it has one.
      masking: What `collator_keys` returned.
      no_effect: Receives the settings that change nothing here.
    """
    refuse_several(dataset)
    entry, row = peek(dataset)
    options = args.dataset_kwargs or {}
    refuse_unknown(options, DATASET_KWARGS, "dataset_kwargs")
    no_effect += [f"dataset_kwargs.{name}" for name in options]
    field = args.dataset_text_field or "text"
    splits = one_of("packing_strategy", args.packing_strategy, SPLITS_LONG_TEXT) and args.packing
    asks_for_text = formatting_func or (field != "text" and field in row)
    trains_prompt = args.completion_only_loss is False and not args.assistant_only_loss

    if "input_ids" in row:
        if formatting_func:
            no_effect.append("formatting_func (the rows are tokenised already)")
        entry |= {"type": "pretokenized", "train_on_inputs": trains_prompt}
    elif holds_pair(row) and not asks_for_text:
        entry |= {"type": "prompt_completion", "train_on_inputs": trains_prompt}
    elif holds_chat(row) and not asks_for_text:
        if args.completion_only_loss:
            no_effect.append("completion_only_loss (for chats, set assistant_only_loss)")
        entry |= {"type": "chat_template", "train_on_inputs": not args.assistant_only_loss}
    else:
        if args.assistant_only_loss:
            raise UserError(
                "assistant_only_loss needs chats in a messages column, and no formatting_func. "
                "For text, give rows of prompt and completion instead."
            )
        if args.completion_only_loss and not masking:
            no_effect.append("completion_only_loss (plain text has no prompt)")
        if formatting_func:
            entry["formatting_func"] = _by_row(formatting_func, row)
        else:
            entry["field"] = field
        if splits:
            entry["split_long_text"] = True

    if splits and "split_long_text" not in entry:
        no_effect.append(
            "packing_strategy (only plain text is split; other long examples are truncated)"
        )
    if masking:  # the collator alone chooses the labels
        entry.pop("train_on_inputs", None)
    return entry | masking


def refuse_several(dataset: Dataset) -> None:
    """Refuses a dict of data sets. A dict of lists is one data set, by columns."""
    if not isinstance(dataset, Mapping):
        return
    if not all(isinstance(column, list) for column in dataset.values()):
        names = ", ".join(map(str, dataset))
        raise UserError(f"Expected one data set, but got several: {names}. Choose one.")


def _by_row(function: FormattingFunction, first_row: Row) -> FormattingFunction:
    """Returns a function of one row, given one of a row or of a batch.

    Older scripts format a batch. Given one row, they would loop over the characters of its text.
    """
    try:
        texts = function({name: [value, value] for name, value in first_row.items()})
    except Exception:  # it takes one row; if it fails on that too, the data package names the row
        return function
    match texts:
        case list([str(first), second]) if first == second:
            return lambda row: function({name: [value] for name, value in row.items()})
    return function
