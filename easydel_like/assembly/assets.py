"""What a model needs beside its weights: its tokenizer, chat template and stop tokens."""

import dataclasses
from collections.abc import Iterable, Mapping
from datetime import date
from typing import Any, Self

from easydel_like.data.tokenizer import Tokenizer
from easydel_like.models.config import as_id_list

GENERATION_CONFIG = "generation_config.json"


@dataclasses.dataclass(frozen=True)
class ModelAssets:
    """How text becomes a model's input, and where its answers end."""

    tokenizer: Tokenizer | None  # it holds the chat template
    generation_config: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    is_chat: bool | None = None  # whether the model was trained in the template, if that is known
    chat_template_kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # The fields of config.json that `special_tokens` changed, such as `eos_token_id`.
    token_ids: Mapping[str, int] = dataclasses.field(default_factory=dict)
    today: date | None = None  # as the chat template writes it; unset, the present day

    @property
    def stop_ids(self) -> list[int]:
        return as_id_list(self.generation_config.get("eos_token_id"))

    def with_stop_ids(self, ids: Iterable[int]) -> Self:
        """Returns a copy whose generation also stops at `ids`."""
        generation = dict(self.generation_config)
        # With this flag, transformers would rebuild the file from config.json.
        generation.pop("_from_model_config", None)
        if stops := list(dict.fromkeys([*self.stop_ids, *map(int, ids)])):
            generation["eos_token_id"] = stops if len(stops) > 1 else stops[0]
        return dataclasses.replace(self, generation_config=generation)
