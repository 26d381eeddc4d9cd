"""SmolLM3: Llama with no RoPE in some layers."""

from dataclasses import replace
from typing import ClassVar

from easydel_like.models.architecture import Architecture, without_rope
from easydel_like.models.config import register_family
from easydel_like.models.families.llama import LlamaConfig


@register_family
class SmolLM3Config(LlamaConfig):
    """The config of checkpoints whose `model_type` is `smollm3`."""

    model_type = "smollm3"
    torch_class = "SmolLM3ForCausalLM"
    defaults: ClassVar = LlamaConfig.defaults | {
        "vocab_size": 128256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "pad_token_id": 128004,
        "tie_word_embeddings": True,
        "use_sliding_window": False,
        "sliding_window": None,
        "no_rope_layers": None,
        "no_rope_layer_interval": 4,
    }

    def architecture(self) -> Architecture:
        layers = range(1, self.num_hidden_layers + 1)
        # Despite its name, `no_rope_layers` has a 1 for each layer that has RoPE.
        has_rope = self.no_rope_layers or [n % self.no_rope_layer_interval for n in layers]
        sliding = [self.use_sliding_window and not flag for flag in has_rope[: len(layers)]]
        arch = replace(
            super().architecture(),
            window=self.sliding_window,
            sliding=self.sliding_layers(sliding),
        )
        return without_rope(arch, "no_rope_layers", has_rope)
