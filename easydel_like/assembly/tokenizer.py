"""Which tokenizer a run uses, and whether it has tokens that the model has never seen."""

import contextlib
from typing import Any, NamedTuple

from easydel_like.config import RunConfig
from easydel_like.config.schema import TokenizerKeys
from easydel_like.data import MissingTokenizer, load_tokenizer
from easydel_like.data.images.imager import IMAGE_KEYS, Imager, set_imager
from easydel_like.data.tokenizer import Tokenizer
from easydel_like.hub.files import ModelFiles, tokenizer_copy
from easydel_like.hub.multimodal import image_settings
from easydel_like.io.paths import is_remote
from easydel_like.models.config import PretrainedConfig
from easydel_like.runtime.reuse import reused

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TEMPLATE_FILE = "chat_template.jinja"
KEYS_READ = {
    *TokenizerKeys.model_fields,
    *IMAGE_KEYS,
    *("base_model", "revision_of_model", "overrides_of_model_config", "lora_model_dir"),
    *("processor_kwargs", "data_version"),
}


class RunTokenizer(NamedTuple):
    tokenizer: Tokenizer | None
    grown_length: int | None  # its length, if the run adds tokens


def tokenizer_for(
    config: RunConfig, model: PretrainedConfig, given: Tokenizer | None = None
) -> RunTokenizer:
    """Loads the run's tokenizer, or copies the given one, with the run's tokens and chat template.

    A run that goes on from an adapter takes the tokenizer and template that were saved with it.
    """
    key = ("tokenizer", config.model_dump_json(include=KEYS_READ), model.vocab_size, id(given))
    return reused(key, lambda: _loaded(config, model, given))


def _loaded(config: RunConfig, model: PretrainedConfig, given: Tokenizer | None) -> RunTokenizer:
    starting = _starting_keys(config)
    if given is None:
        config = config.replace(**_unless_set(config, starting))
    tokenizer = _load_if_present(config, given)
    if tokenizer is not None and config.base_model and (fields := model.image_fields()):
        _add_imager(tokenizer, config, fields)
    is_replaced = given is not None or config.tokenizer_config != starting.get("tokenizer_config")
    if tokenizer is None or not (is_replaced or config.special_tokens or config.tokens):
        return RunTokenizer(tokenizer, None)

    original = _load_if_present(_unchanged(config))
    known = model.vocab_size if original is None else len(original)
    if (
        given is not None
        and original is not None
        and len(given) > known
        and type(given) is not type(original)
    ):
        # A family's class may bring default tokens that the files lack. The user did not add those.
        with contextlib.suppress(OSError, ValueError):
            reloaded = type(given).from_pretrained(
                original.name_or_path, revision=config.revision_of_model
            )
            known = max(known, len(reloaded))
    return RunTokenizer(tokenizer, len(tokenizer) if len(tokenizer) > known else None)


def _add_imager(tokenizer: Tokenizer, config: RunConfig, fields: dict[str, Any]) -> None:
    """Gives the tokenizer what the base's processor has beside it, if there is a processor."""
    files = ModelFiles(config.base_model, config.revision_of_model)
    of_adapter = config.lora_model_dir and image_settings(ModelFiles(config.lora_model_dir))
    if settings := of_adapter or image_settings(files):
        set_imager(tokenizer, Imager.of(settings, tokenizer, config, **fields))
    if not tokenizer.chat_template:
        stored = files.json("chat_template.json", optional=True)
        tokenizer.chat_template = stored.get("chat_template")


def tokenizer_source(config: RunConfig, given: Tokenizer | None = None) -> ModelFiles | None:
    """Returns the files that the run's vocabulary comes from. A given tokenizer may have none."""
    if given is not None:
        original = _load_if_present(_unchanged(config))
        if original is None or not original.get_vocab().items() <= given.get_vocab().items():
            return None
        config = _unchanged(config)
    if name := config.tokenizer_config or _starting_keys(config).get("tokenizer_config"):
        return ModelFiles(name)
    return ModelFiles(config.base_model, config.revision_of_model)


def _starting_keys(config: RunConfig) -> dict[str, str]:
    """Returns the keys that select what was saved beside `lora_model_dir`'s adapter."""
    if not config.lora_model_dir:
        return {}
    adapter = ModelFiles(config.lora_model_dir)
    if any(map(adapter.find, VOCABULARY_FILES)):
        return {"tokenizer_config": adapter.name}
    template = adapter.find(TEMPLATE_FILE)
    return {"chat_template_jinja": template.read_text(encoding="utf-8")} if template else {}


def _unless_set(config: RunConfig, keys: dict[str, str]) -> dict[str, str]:
    has_template = config.chat_template or config.chat_template_jinja
    is_set = {"tokenizer_config": config.tokenizer_config, "chat_template_jinja": has_template}
    return {key: value for key, value in keys.items() if not is_set[key]}


def _unchanged(config: RunConfig) -> RunConfig:
    """Returns the configuration that loads the tokenizer which the starting weights know."""
    keys = config.model_dump(include={"base_model", "revision_of_model", "trust_remote_code"})
    return RunConfig(**keys, tokenizer_config=_starting_keys(config).get("tokenizer_config"))


def _load_if_present(config: RunConfig, given: Tokenizer | None = None) -> Tokenizer | None:
    source = config.tokenizer_config or config.base_model
    if given is None and not source:
        return None
    if given is None and is_remote(source):
        config = config.replace(tokenizer_config=tokenizer_copy(source))
    try:
        return load_tokenizer(config, given)
    except MissingTokenizer:
        if config.special_tokens or config.tokens:
            raise
        return None
