"""The special tokens that have a name of their own, in `special_tokens` and in a tokenizer."""

NAMED_TOKENS = (
    "bos_token",
    "eos_token",
    "pad_token",
    "unk_token",
    "sep_token",
    "cls_token",
    "mask_token",
)
