"""Multimodal checkpoints: a text model, and towers that are loaded only for a run with images."""

import re
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, ClassVar

from easydel_core.errors import UserError
from easydel_like.models import execution
from easydel_like.models.config import PretrainedConfig

# Fields for which the outer config wins over its `text_config`.
SHARED = ("eos_token_id", "dtype", "torch_dtype", "tie_word_embeddings", "quantization_config")
# transformers holds a decoder as `model.language_model`, and saves some as `language_model.model`.
DECODER_PREFIX = re.compile(r"^(model\.)?(language|text)_model\.(model\.)?")
NESTED_HEAD = "language_model.lm_head"


class MultimodalConfig(PretrainedConfig):
    """Makes a text family read the checkpoints that wrap it. It goes first among the bases.

    The fields are those of `text_config`, and modules have the text model's names. An export
    takes everything else from the base's files.

    Attributes:
        text_type: The `model_type` of the text model.
        towers: The modules that text never reaches, with or without `model.` before them.
        other_towers: Those of them that images do not reach either, such as one for sound.
        outer: The fields of `config.json` beside `text_config`.
        opens_as_text: Whether `AutoModelForCausalLM` builds the text class from such a checkpoint.

    Example:
        >>> from easydel_like import LlamaConfig
        >>> class SeeingConfig(MultimodalConfig, LlamaConfig):
        ...     model_type = "seeing"
        ...     text_type = "llama"
        ...     towers = ("vision_tower",)
        >>> SeeingConfig(text_config={"hidden_size": 64}).hidden_size
        64
    """

    text_type: ClassVar[str]
    towers: ClassVar[tuple[str, ...]]
    other_towers: ClassVar[tuple[str, ...]] = ()
    opens_as_text: ClassVar[bool] = False
    decoder_module = "model.language_model"
    is_multimodal = True
    outer: dict[str, Any]

    def __init__(self, text_config: Mapping[str, Any] | None = None, **outer: Any) -> None:
        text = dict(text_config or {})
        if text.get("model_type", self.text_type) != self.text_type:
            raise UserError(
                f"A {self.model_type} checkpoint whose text model is {text['model_type']!r} is "
                "not supported. docs/guides/adding-a-family.md shows how to add it."
            )
        text = {name: value for name, value in text.items() if name not in execution.FIELDS}
        shared = {name: outer[name] for name in (*SHARED, *execution.FIELDS) if name in outer}
        super().__init__(**text | shared, loads_tower=outer.get("loads_tower", False))
        self.__dict__["outer"] = {name: x for name, x in outer.items() if name not in shared}

    def is_in_tower(self, name: str) -> bool:
        return name.removeprefix("model.").partition(".")[0] in self.towers

    def vision_fields(self, **defaults: Any) -> SimpleNamespace:
        """Returns the fields of `vision_config`, with transformers' defaults."""
        return SimpleNamespace(**defaults | dict(self.outer.get("vision_config") or {}))

    def standard_name(self, stored: str) -> str | None:
        if not self.is_in_tower(stored):
            return super().standard_name(text_name(stored))
        name = self.own_name(stored)
        is_read = self.loads_tower and not name.startswith(self.other_towers)
        return name if is_read else None

    def own_name(self, name: str) -> str:
        """Returns our name for a module or tensor, from any of the multimodal ones."""
        if not self.is_in_tower(name):
            return text_name(name)
        return name.removeprefix("model.").replace("vision_tower.vision_model.", "vision_tower.")

    def wrapped_name(self, name: str) -> str:
        """Returns what the multimodal class, and so PEFT, calls one of our modules."""
        if self.is_in_tower(name):
            return f"model.{name}"
        return re.sub(r"^model(?=\.)", self.decoder_module, name)

    def as_given(self) -> dict[str, Any]:
        of_tower = self.outer | {"loads_tower": True} if self.loads_tower else {}
        return of_tower | {"model_type": self.model_type, "text_config": self.fields}

    def to_dict(self) -> dict[str, Any]:
        """Returns the config of the text model alone."""
        return super().to_dict() | {"model_type": self.text_type}

    def within(self, base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the base's whole `config.json`, with what a run changed in its text model.

        Args:
            base: The contents of that file.
            changes: Further fields, which the outer config and the text model's both get.
        """
        original = type(self)(**base)
        changed = {name: x for name, x in self.fields.items() if x != original.get(name)}
        of_outer = {name: x for name, x in changed.items() if name in (*SHARED, "vocab_size")}
        if "vocab_size" not in base:
            of_outer.pop("vocab_size", None)
        text = {**(base.get("text_config") or {}), **changed, **changes}
        fields = {**base, **of_outer, **changes, "text_config": text}
        text.pop("quantization_config", None)
        fields.pop("quantization_config", None)
        return fields


def text_name(name: str) -> str:
    """Returns the text class's name for a module or tensor, from any of the multimodal ones."""
    if name.startswith(NESTED_HEAD):
        return name.removeprefix("language_model.")
    return DECODER_PREFIX.sub("model.", name)


def named_like(name: str, example: str) -> str:
    """Undoes `text_name`, in the spelling of the stored decoder tensor `example`."""
    prefix = DECODER_PREFIX.match(example)
    if prefix is None:
        return name
    if name.startswith("model."):
        return prefix[0] + name.removeprefix("model.")
    return f"language_model.{name}" if example.startswith("language_model.") else name
