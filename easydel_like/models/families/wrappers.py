"""The multimodal checkpoints. Each wraps a text family, and names the towers beside it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from easydel_like.models.architecture import Architecture, with_each_attention
from easydel_like.models.config import PretrainedConfig, register_family
from easydel_like.models.families.gemma3 import Gemma3TextConfig
from easydel_like.models.families.gemma4 import Gemma4TextConfig, Gemma4UnifiedTextConfig
from easydel_like.models.families.ministral3 import Ministral3Config
from easydel_like.models.families.mistral import MistralConfig
from easydel_like.models.families.mistral4 import Mistral4Config
from easydel_like.models.families.muse_glimmer import MuseGlimmerTextConfig
from easydel_like.models.multimodal import MultimodalConfig
from easydel_like.models.towers import gemma4, siglip

LLAVA_TOWERS = ("vision_tower", "multi_modal_projector")


@register_family
class Gemma3Config(MultimodalConfig, Gemma3TextConfig):
    """Gemma 3 from 4B up."""

    model_type = "gemma3"
    text_type = "gemma3_text"
    towers = LLAVA_TOWERS
    other_towers = ("vision_tower.head",)

    def with_tower(self, arch: Architecture) -> Architecture:
        fields = self.vision_fields(**siglip.DEFAULTS)
        side = fields.image_size // fields.patch_size
        merge = side // math.isqrt(self.outer.get("mm_tokens_per_image", 256))
        arch = with_each_attention(arch, partial(replace, two_way="always"))
        return replace(arch, tower=siglip.Gemma3Tower.of(fields, merge))

    def image_fields(self) -> dict[str, Any]:
        names = {"image": 262144, "boi": 255999, "eoi": 256000}
        ids = [self.outer.get(f"{name}_token_index", usual) for name, usual in names.items()]
        fields = self.vision_fields(**siglip.DEFAULTS)
        return {
            "kind": "Gemma3",
            "token_ids": ids,
            "patch": fields.patch_size,
            "side": fields.image_size // fields.patch_size,
            "tokens_per_tile": self.outer.get("mm_tokens_per_image", 256),
        }


@register_family
class Gemma4Config(MultimodalConfig, Gemma4TextConfig):
    """Gemma 4, with its towers for images and sound."""

    model_type = "gemma4"
    text_type = "gemma4_text"
    towers = ("vision_tower", "embed_vision", "audio_tower", "embed_audio")
    other_towers = ("audio_tower", "embed_audio")

    def with_tower(self, arch: Architecture) -> Architecture:
        if self.use_bidirectional_attention == "vision":
            arch = with_each_attention(arch, partial(replace, two_way="if_windowed"))
        return replace(arch, tower=gemma4.Gemma4Tower.of(self.vision_fields(**gemma4.DEFAULTS)))

    def image_fields(self) -> dict[str, Any]:
        names = {"image": 258880, "boi": 255999, "eoi": 258882}
        ids = [self.outer.get(f"{name}_token_id", usual) for name, usual in names.items()]
        return {"kind": "Gemma4", "token_ids": ids}


@register_family
class Gemma4UnifiedConfig(MultimodalConfig, Gemma4UnifiedTextConfig):
    """The Gemma 4 that embeds images and sound with no encoder."""

    model_type = "gemma4_unified"
    text_type = "gemma4_unified_text"
    towers = ("vision_embedder", "embed_vision", "embed_audio")


@register_family
class Mistral3Config(MultimodalConfig, MistralConfig):
    """Mistral Small 3.1 and later, which wrap Mistral."""

    model_type = "mistral3"
    text_type = "mistral"
    towers = LLAVA_TOWERS

    @classmethod
    def _variant(cls, fields: Mapping[str, Any]) -> type[PretrainedConfig]:
        text_type = (fields.get("text_config") or {}).get("model_type")
        others = {"ministral3": WrappedMinistral3Config, "mistral4": WrappedMistral4Config}
        return others.get(str(text_type), cls)


class _InMistral3(MultimodalConfig):
    """Another text model that is released under the same `model_type`."""

    model_type = "mistral3"
    towers = LLAVA_TOWERS

    def as_given(self) -> dict[str, Any]:
        return super().as_given() | {"text_config": self.fields | {"model_type": self.text_type}}


class WrappedMinistral3Config(_InMistral3, Ministral3Config):
    text_type = "ministral3"


class WrappedMistral4Config(_InMistral3, Mistral4Config):
    text_type = "mistral4"


@register_family
class MuseGlimmerConfig(MultimodalConfig, MuseGlimmerTextConfig):
    """Muse Glimmer."""

    model_type = "muse_glimmer"
    text_type = "muse_glimmer_text"
    towers = ("vision_tower", "vision_adapter", "vision_projection")
