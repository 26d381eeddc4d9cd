"""The reference of a finished run, made again from the keys that its result recorded."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from easydel_core.errors import UserError
from easydel_like.assembly.assembly import Assembly
from easydel_like.assembly.frozen_model import NOTHING_TRAINED, FrozenModel
from easydel_like.assembly.resolving import resolve
from easydel_like.assembly.source import ModelSource
from easydel_like.assembly.spec import ModelSpec
from easydel_like.assembly.stored_keys import QUANTISATION_KEYS
from easydel_like.assembly.weights import Weights
from easydel_like.console import log
from easydel_like.data.tokenizer import Tokenizer
from easydel_like.hub.files import ModelFiles
from easydel_like.models.model import LanguageModel

KEY = "ref_model"


class FirstWeights(FrozenModel):
    """The model that a run started from: its base, with any adapter that it went on from."""

    def load(self) -> Weights:
        loaded = super().load()
        return dataclasses.replace(loaded, trained={}, frozen=loaded.params)

    def check_tokenizer(self, tokenizer: Tokenizer | None) -> None:
        """It read the run's own tokens, added ones included."""


def stored_reference(keys: Mapping[str, Any], result: Assembly) -> FrozenModel:
    """Returns the model that `keys` describe, laid out as the `result` that it is compared with."""
    bits = 8 if keys.get("load_in_8bit") else 4 if keys.get("load_in_4bit") else None
    name = keys.get(KEY) or keys.get("lora_model_dir") or keys["base_model"]
    log.info("The reference is %s, as in the result's run.", name)
    try:
        if keys.get(KEY):
            return FrozenModel.named(KEY, keys[KEY], result.spec, bits)
        return _first_weights(keys, result, bits)
    except UserError as error:
        raise UserError(
            f"The run's reference {name} cannot be used. Put it back, or set ref_model. {error}"
        ) from None


def _first_weights(keys: Mapping[str, Any], result: Assembly, bits: int | None) -> FirstWeights:
    files = ModelFiles(keys["base_model"], keys.get("revision_of_model"))
    base = files.model_config().replace(**keys.get("overrides_of_model_config", {}))
    rows = result.spec.arch.vocab_size
    model = base.replace(vocab_size=rows)
    adapter = ModelFiles(keys["lora_model_dir"]) if keys.get("lora_model_dir") else None
    if adapter:
        held = {key: bool(keys.get(key)) for key in QUANTISATION_KEYS}
        start = {"adapter": "lora", "lora_model_dir": adapter.name, "recipe": keys.get("recipe")}
        spec = resolve(result.config.replace(**held, **start), model).spec
    else:
        model.execution = result.spec.model.config.execution
        spec = ModelSpec(
            LanguageModel(model, result.spec.model.dtype),
            result.spec.mesh,
            bits,
            adaptation=NOTHING_TRAINED,
            int8_matmul=bool(keys.get("int8_matmul")),
        )
    return FirstWeights(KEY, files, ModelSource(base, files, adapter=adapter), spec, rows)
