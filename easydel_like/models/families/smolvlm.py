"""SmolVLM and Idefics3: Llama behind SigLIP."""

from dataclasses import replace
from typing import Any

from easydel_like.models.architecture import Architecture
from easydel_like.models.config import register_family
from easydel_like.models.families.llama import LlamaConfig
from easydel_like.models.multimodal import MultimodalConfig
from easydel_like.models.towers import siglip

DEFAULTS = siglip.DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}


@register_family
class Idefics3Config(MultimodalConfig, LlamaConfig):
    """Idefics3 and the first SmolVLM."""

    model_type = "idefics3"
    text_type = "llama"
    towers = ("vision_model", "connector")
    decoder_module = "model.text_model"
    processor = "Idefics3"

    def with_tower(self, arch: Architecture) -> Architecture:
        merge = self.outer.get("scale_factor", 2)
        return replace(arch, tower=siglip.SmolVlmTower.of(self.vision_fields(**DEFAULTS), merge))

    def image_fields(self) -> dict[str, Any]:
        fields = self.vision_fields(**DEFAULTS)
        side = fields.image_size // fields.patch_size
        return {
            "kind": type(self).processor,
            "token_ids": [self.outer.get("image_token_id", 128257)],
            "patch": fields.patch_size,
            "side": side,
            "tokens_per_tile": (side // self.outer.get("scale_factor", 2)) ** 2,
        }


@register_family
class SmolVlmConfig(Idefics3Config):
    """SmolVLM2."""

    model_type = "smolvlm"
    processor = "SmolVLM"
