"""Command R7B and Command A: attention beside the MLP, and RoPE only in the windowed layers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from jaxtyping import PyTree

from easydel_like.models.architecture import Architecture, without_rope
from easydel_like.models.block import Block, BlockOutput
from easydel_like.models.config import PretrainedConfig, register_family
from easydel_like.models.rope import Rope
from easydel_like.models.scope import Hidden, Scope


@dataclass(frozen=True)
class ParallelBlock(Block):
    """A layer whose two branches read the same normed input."""

    def __call__(self, scope: Scope, x: Hidden, cache: PyTree) -> BlockOutput:
        assert self.mixer_input_norm is not None
        normed = self.mixer_input_norm(scope, "input_layernorm", x)
        mixed, cache = self.mixed(scope, normed, cache)
        fed_forward, load = self.fed_forward(scope, normed)
        return BlockOutput(x + mixed + fed_forward, cache, load)


@register_family
class Cohere2Config(PretrainedConfig):
    """The config of checkpoints whose `model_type` is `cohere2`."""

    model_type = "cohere2"
    torch_class = "Cohere2ForCausalLM"
    defaults: ClassVar = {
        "vocab_size": 256000,
        "hidden_size": 8192,
        "intermediate_size": 22528,
        "num_hidden_layers": 40,
        "num_attention_heads": 64,
        "max_position_embeddings": 8192,
        "layer_norm_eps": 1e-5,
        "logit_scale": 0.0625,
        "pad_token_id": 0,
        "eos_token_id": 255001,
        "tie_word_embeddings": True,
        "sliding_window": 4096,
        "sliding_window_pattern": 4,
    }

    def architecture(self) -> Architecture:
        layers = range(1, self.num_hidden_layers + 1)
        sliding = self.sliding_layers([n % self.sliding_window_pattern > 0 for n in layers])
        arch = replace(
            super().architecture(),
            norm="unbiased_layer",
            norm_eps=self.layer_norm_eps,
            logit_scale=self.logit_scale,
            window=self.sliding_window,
            sliding=sliding,
        )
        arch = without_rope(arch, "layer_types", [x and bool(self.sliding_window) for x in sliding])
        return replace(arch, blocks=tuple(ParallelBlock(**vars(block)) for block in arch.blocks))

    def rope(self, fields: Mapping[str, Any]) -> Rope:
        return replace(super().rope(fields), interleaved=True)
