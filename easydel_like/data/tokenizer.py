"""The tokenizer of a run, with the tokens and the chat template that the run adds."""

import contextlib
import copy
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import xxhash

from easydel_core.errors import UserError, did_you_mean
from easydel_like.config import RunConfig
from easydel_like.data.chat.named_templates import chosen_template

Tokenizer: TypeAlias = Any  # transformers' PreTrainedTokenizerBase, which is slow to import

VOCABULARY_FILES = ("tokenizer.json", "*.model", "tokenizer.model*", "vocab.*", "*.tiktoken", "tekken.json")
GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")
TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")


class MissingTokenizer(UserError):
    """The model comes with no tokenizer, which only text needs."""


def load_tokenizer(config: RunConfig, tokenizer: Tokenizer | None = None) -> Tokenizer:
    """Loads the run's tokenizer, or copies the given one. What it saves afterwards is what was trained with."""
    with _without_advice(), _without_torch():
        tokenizer = _load(config) if tokenizer is None else copy.deepcopy(tokenizer)
    _add_tokens(tokenizer, config)
    if template := chosen_template(config, tokenizer.chat_template):
        tokenizer.chat_template = template
    for token in config.eot_tokens:
        if len(tokenizer.encode(token, add_special_tokens=False)) != 1 and token not in tokenizer.get_added_vocab():
            raise UserError(f"eot_tokens holds {token!r}, which is not one token. Add it under special_tokens.")
    return tokenizer


@contextlib.contextmanager
def _without_advice() -> Iterator[None]:
    """On import, transformers says that PyTorch is missing."""
    switch = "TRANSFORMERS_NO_ADVISORY_WARNINGS"
    was_set = switch in os.environ
    os.environ.setdefault(switch, "1")
    try:
        yield
    finally:
        if not was_set:
            del os.environ[switch]


@contextlib.contextmanager
def _without_torch() -> Iterator[None]:
    """Honours `USE_TORCH=0`, as transformers 4 does, which saves seconds where torch is installed.

    transformers looks for torch once, so it has no torch models for the rest of the process.
    """
    hide = os.environ.get("USE_TORCH") == "0" and not {"torch", "transformers"} & sys.modules.keys()
    if hide:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if hide:
            del sys.modules["torch"]


def _load(config: RunConfig) -> Tokenizer:
    name = os.path.expanduser(config.tokenizer_config or config.base_model)
    folder = Path(name)
    missing = f"{name} has no tokenizer. Set tokenizer_config to a folder or a hub id that has one."
    if folder.is_dir() and not any(any(folder.glob(pattern)) for pattern in VOCABULARY_FILES):
        raise (UserError if config.tokenizer_config else MissingTokenizer)(missing)
    revision = None if config.tokenizer_config else config.revision_of_model

    import transformers

    try:
        # AutoTokenizer imports torch where that is installed, so it is left out when there is no class to choose.
        loader = transformers.PreTrainedTokenizerFast if _is_generic(name, revision) else transformers.AutoTokenizer
        tokenizer = loader.from_pretrained(name, revision=revision, trust_remote_code=config.trust_remote_code)
    except Exception as error:  # the tokenizers library raises plain Exception
        reason = " ".join(str(error).split())[:300]
        remedy = "set trust_remote_code: true" if "trust_remote_code" in str(error) else "set tokenizer_config"
        raise UserError(f"The tokenizer of {name} cannot be loaded: {reason} Check the name, or {remedy}.") from None
    # Given no files, transformers builds a tokenizer that holds only special tokens.
    if len(tokenizer) <= len(tokenizer.get_added_vocab()):
        raise (UserError if config.tokenizer_config else MissingTokenizer)(missing)
    return tokenizer


def _is_generic(name: str, revision: str | None) -> bool:
    path: Any = Path(name, "tokenizer_config.json")
    if not Path(name).is_dir():
        from huggingface_hub import try_to_load_from_cache

        path = try_to_load_from_cache(name, path.name, revision=revision)
    if not isinstance(path, str | Path) or not Path(path).is_file():
        return False
    settings = json.loads(Path(path).read_bytes())
    return settings.get("tokenizer_class") in GENERIC_CLASSES and "auto_map" not in settings


def _add_tokens(tokenizer: Tokenizer, config: RunConfig) -> None:
    for key, value in config.special_tokens.items():
        if key not in (*NAMED_TOKENS, *TOKEN_LISTS):
            hint = did_you_mean(key, NAMED_TOKENS + TOKEN_LISTS) or f" Use {', '.join(NAMED_TOKENS + TOKEN_LISTS[:1])}."
            raise UserError(f"Unknown key special_tokens.{key}.{hint}")
        if key in TOKEN_LISTS:
            tokenizer.add_tokens([value] if isinstance(value, str) else value, special_tokens=True)
        elif isinstance(value, str) and value:
            old_bos = tokenizer.bos_token_id
            adds_bos = key == "bos_token" and framing(tokenizer)[0] == [old_bos]
            tokenizer.add_special_tokens({key: value})
            if adds_bos and tokenizer.bos_token_id != old_bos and tokenizer.is_fast:
                _open_with_bos(tokenizer)
        else:
            raise UserError(f"special_tokens.{key} is {value!r}: expected one token.")
    tokenizer.add_tokens(config.tokens)


def _open_with_bos(tokenizer: Tokenizer) -> None:
    """A fast tokenizer would go on adding the BOS that it was saved with."""
    from tokenizers.processors import TemplateProcessing

    closing = framing(tokenizer)[1]
    ids = {tokenizer.convert_ids_to_tokens(token): token for token in (tokenizer.bos_token_id, *closing)}
    single = [tokenizer.bos_token, "$A", *tokenizer.convert_ids_to_tokens(closing)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single=single, special_tokens=list(ids.items()))


def framing(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before and after any text."""
    bare, framed = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    start = next(index for index in range(len(framed) + 1) if framed[index : index + len(bare)] == bare)
    return framed[:start], framed[start + len(bare) :]


def tokenizer_digest(tokenizer: Tokenizer) -> str:
    if tokenizer.is_fast:
        rules = tokenizer.backend_tokenizer.to_str()
    else:
        rules = repr((sorted(tokenizer.get_vocab().items()), sorted(tokenizer.init_kwargs.items())))
    settings = (type(tokenizer).__name__, tokenizer.special_tokens_map, tokenizer.chat_template, framing(tokenizer))
    return xxhash.xxh3_128_hexdigest((rules + repr((settings, tokenizer.split_special_tokens))).encode())
