"""OLMo 3: OLMo 2 with a window on three layers in four, and RoPE scaling on the others only."""

from dataclasses import replace
from typing import Any, ClassVar

from easydel_like.models.architecture import Architecture
from easydel_like.models.config import register_family
from easydel_like.models.families.olmo2 import Olmo2Config
from easydel_like.models.rope import fields_of_layer_type

THETA = 5e5  # transformers applies a config's `rope_theta` to the full layers only


@register_family
class Olmo3Config(Olmo2Config):
    """The config of checkpoints whose `model_type` is `olmo3`."""

    model_type = "olmo3"
    torch_class = "Olmo3ForCausalLM"
    defaults: ClassVar = Olmo2Config.defaults | {"sliding_window": 4096, "rope_theta": THETA}

    def architecture(self) -> Architecture:
        return replace(
            super().architecture(),
            window=self.sliding_window,
            sliding=self.sliding_layers([n % 4 != 3 for n in range(self.num_hidden_layers)]),
            sliding_rope=self.rope(self.sliding_rope_fields()),
        )

    def rope_fields(self) -> dict[str, Any]:
        return fields_of_layer_type(self.fields, "full_attention", self.rope_theta)

    def sliding_rope_fields(self) -> dict[str, Any]:
        return fields_of_layer_type(self.fields, "sliding_attention", THETA)
