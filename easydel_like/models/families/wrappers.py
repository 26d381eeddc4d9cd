"""The multimodal checkpoints. Each wraps a text family, and names the towers beside it."""

from collections.abc import Mapping
from typing import Any

from easydel_like.models.config import PretrainedConfig, register_family
from easydel_like.models.families.gemma3 import Gemma3TextConfig
from easydel_like.models.families.gemma4 import Gemma4TextConfig, Gemma4UnifiedTextConfig
from easydel_like.models.families.ministral3 import Ministral3Config
from easydel_like.models.families.mistral import MistralConfig
from easydel_like.models.families.muse_glimmer import MuseGlimmerTextConfig
from easydel_like.models.families.qwen3_5_moe_text import Qwen35MoeTextConfig
from easydel_like.models.families.qwen3_5_text import Qwen35TextConfig
from easydel_like.models.multimodal import MultimodalConfig

LLAVA_TOWERS = ("vision_tower", "multi_modal_projector")


@register_family
class Gemma3Config(MultimodalConfig, Gemma3TextConfig):
    """Gemma 3 from 4B up."""

    model_type = "gemma3"
    text_type = "gemma3_text"
    towers = LLAVA_TOWERS


@register_family
class Gemma4Config(MultimodalConfig, Gemma4TextConfig):
    """Gemma 4, with its towers for images and sound."""

    model_type = "gemma4"
    text_type = "gemma4_text"
    towers = ("vision_tower", "embed_vision", "audio_tower", "embed_audio")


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
        return WrappedMinistral3Config if text_type == "ministral3" else cls


class WrappedMinistral3Config(MultimodalConfig, Ministral3Config):
    """Ministral 3, which is released under the same `model_type`."""

    model_type = "mistral3"
    text_type = "ministral3"
    towers = LLAVA_TOWERS

    def as_given(self) -> dict[str, Any]:
        return super().as_given() | {"text_config": self.fields | {"model_type": self.text_type}}


@register_family
class MuseGlimmerConfig(MultimodalConfig, MuseGlimmerTextConfig):
    """Muse Glimmer."""

    model_type = "muse_glimmer"
    text_type = "muse_glimmer_text"
    towers = ("vision_tower", "vision_adapter", "vision_projection")


@register_family
class Qwen35Config(MultimodalConfig, Qwen35TextConfig):
    """Qwen3.5."""

    model_type = "qwen3_5"
    text_type = "qwen3_5_text"
    towers = ("visual",)
    opens_as_text = True


@register_family
class Qwen35MoeConfig(MultimodalConfig, Qwen35MoeTextConfig):
    """Qwen3.5 with experts."""

    model_type = "qwen3_5_moe"
    text_type = "qwen3_5_moe_text"
    towers = ("visual",)
    opens_as_text = True
