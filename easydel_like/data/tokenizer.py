"""The tokenizer of a run, with the tokens and the chat template that the run adds."""

import copy
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import xxhash

from easydel_core.errors import UserError, did_you_mean
from easydel_like.config import RunConfig
from easydel_like.config.special_tokens import NAMED_TOKENS
from easydel_like.data.chat.named_templates import TEMPLATES, able_to_stop, chosen_template
from easydel_like.runtime.environment import importing_transformers

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    Tokenizer: TypeAlias = PreTrainedTokenizerBase
else:
    Tokenizer = Any  # transformers takes seconds to import

VOCABULARY_FILES = (
    "tokenizer.json",
    "*.model",
    "tokenizer.model*",
    "vocab.*",
    "*.tiktoken",
    "tekken.json",
)
GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")


class MissingTokenizer(UserError):
    """The model comes with no tokenizer, which only text needs."""


class Framing(NamedTuple):
    """The ids that go before and after a text, such as BOS and EOS."""

    opening: list[int]
    closing: list[int]


def load_tokenizer(config: RunConfig, tokenizer: Tokenizer | None = None) -> Tokenizer:
    """Loads the run's tokenizer, or copies the given one, and applies the run's changes to it.

    Saving the result gives the tokens and the chat template that were trained with.
    """
    with importing_transformers():
        tokenizer = _load(config) if tokenizer is None else copy.deepcopy(tokenizer)
    _add_tokens(tokenizer, config)
    if template := chosen_template(config, tokenizer.chat_template):
        if isinstance(template, str) and template in TEMPLATES.values() and config.data_version > 1:
            template = able_to_stop(template, tokenizer.get_vocab(), tokenizer.eos_token)
        tokenizer.chat_template = template
    for token in config.eot_tokens:
        ids = tokenizer.encode(token, add_special_tokens=False)
        if len(ids) != 1 and token not in tokenizer.get_added_vocab():
            raise UserError(
                f"eot_tokens holds {token!r}, which is not one token. Add it under special_tokens."
            )
    return tokenizer


def framing(tokenizer: Tokenizer) -> Framing:
    """Returns the ids that the tokenizer puts before and after any text."""
    bare = tokenizer.encode("a", add_special_tokens=False)
    framed = tokenizer.encode("a")
    starts = range(len(framed) + 1)
    start = next(index for index in starts if framed[index : index + len(bare)] == bare)
    return Framing(framed[:start], framed[start + len(bare) :])


def scoring_pad_id(tokenizer: Tokenizer) -> int | None:
    """Returns the id that a reward model skips at the end of a text: the pad token's, or EOS."""
    return tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id


def tokenizer_digest(tokenizer: Tokenizer) -> str:
    """Returns a digest of all that decides how a tokenizer turns text and chats into ids."""
    if tokenizer.is_fast:
        rules = tokenizer.backend_tokenizer.to_str()
    else:
        rules = repr((sorted(tokenizer.get_vocab().items()), sorted(tokenizer.init_kwargs.items())))
    settings = (
        type(tokenizer).__name__,
        tokenizer.special_tokens_map,
        tokenizer.chat_template,
        framing(tokenizer),
        tokenizer.split_special_tokens,
    )
    return xxhash.xxh3_128_hexdigest((rules + repr(settings)).encode())


def _load(config: RunConfig) -> Tokenizer:
    name = os.path.expanduser(config.tokenizer_config or config.base_model)
    folder = Path(name)
    # Token ids need no tokenizer, but one that was asked for by name must be there.
    error_type = UserError if config.tokenizer_config else MissingTokenizer
    missing = f"{name} has no tokenizer. Set tokenizer_config to a folder or a hub id that has one."
    if folder.is_dir() and not any(any(folder.glob(pattern)) for pattern in VOCABULARY_FILES):
        raise error_type(missing)
    revision = None if config.tokenizer_config else config.revision_of_model

    import transformers

    try:
        # AutoTokenizer imports torch where that is installed, so it is used only to choose a class.
        is_generic = _is_generic(name, revision)
        loader = transformers.PreTrainedTokenizerFast if is_generic else transformers.AutoTokenizer
        tokenizer = loader.from_pretrained(
            name, revision=revision, trust_remote_code=config.trust_remote_code
        )
    except Exception as error:  # the tokenizers library raises plain Exception
        reason = " ".join(str(error).split())[:300]
        needs_trust = "trust_remote_code" in str(error)
        remedy = "set trust_remote_code: true" if needs_trust else "set tokenizer_config"
        raise UserError(
            f"The tokenizer of {name} cannot be loaded: {reason} Check the name, or {remedy}."
        ) from None
    # Given no files, transformers builds a tokenizer that holds only special tokens.
    if len(tokenizer) <= len(tokenizer.get_added_vocab()):
        raise error_type(missing)
    return tokenizer


def _is_generic(name: str, revision: str | None) -> bool:
    """Whether a tokenizer's files, if they are at hand, name no class of a particular model."""
    path = Path(name, "tokenizer_config.json")
    if not Path(name).is_dir():
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(name, path.name, revision=revision)
        if not isinstance(cached, str):
            return False
        path = Path(cached)
    if not path.is_file():
        return False
    settings = json.loads(path.read_bytes())
    return settings.get("tokenizer_class") in GENERIC_CLASSES and "auto_map" not in settings


def _add_tokens(tokenizer: Tokenizer, config: RunConfig) -> None:
    for key, value in config.special_tokens.items():
        if key in TOKEN_LISTS:
            tokenizer.add_tokens([value] if isinstance(value, str) else value, special_tokens=True)
        elif key not in NAMED_TOKENS:
            usual_keys = ", ".join(NAMED_TOKENS + TOKEN_LISTS[:1])
            hint = did_you_mean(key, NAMED_TOKENS + TOKEN_LISTS) or f" Use {usual_keys}."
            raise UserError(f"Unknown key special_tokens.{key}.{hint}")
        elif isinstance(value, str) and value:
            old_bos = tokenizer.bos_token_id
            adds_bos = key == "bos_token" and framing(tokenizer).opening == [old_bos]
            tokenizer.add_special_tokens({key: value})
            if adds_bos and tokenizer.bos_token_id != old_bos and tokenizer.is_fast:
                _open_with_bos(tokenizer)
        else:
            raise UserError(f"special_tokens.{key} is {value!r}: expected one token.")
    tokenizer.add_tokens(config.tokens)


def _open_with_bos(tokenizer: Tokenizer) -> None:
    """Makes a fast tokenizer add its new BOS, in place of the one that it was saved with."""
    from tokenizers.processors import TemplateProcessing

    closing = framing(tokenizer).closing
    ids = [tokenizer.bos_token_id, *closing]
    id_of_token = dict(zip(tokenizer.convert_ids_to_tokens(ids), ids, strict=True))
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single=[tokenizer.bos_token, "$A", *tokenizer.convert_ids_to_tokens(closing)],
        special_tokens=list(id_of_token.items()),
    )
