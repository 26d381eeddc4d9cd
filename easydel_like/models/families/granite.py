"""Granite: Llama with multipliers on the embeddings, the branches, the scores and the logits."""

from dataclasses import replace
from typing import ClassVar

from easydel_like.models.architecture import Architecture
from easydel_like.models.config import register_family
from easydel_like.models.families.llama import LlamaConfig


@register_family
class GraniteConfig(LlamaConfig):
    """The config of checkpoints whose `model_type` is `granite`."""

    model_type = "granite"
    torch_class = "GraniteForCausalLM"
    defaults: ClassVar = LlamaConfig.defaults | {
        "embedding_multiplier": 1.0,
        "residual_multiplier": 1.0,
        "attention_multiplier": 1.0,
        "logits_scaling": 1.0,
    }

    def architecture(self) -> Architecture:
        arch = replace(
            super().architecture(),
            embedding_scale=self.embedding_multiplier,
            attention_scale=self.attention_multiplier,
            logit_scale=1 / self.logits_scaling,
        )
        blocks = (replace(block, branch_scale=self.residual_multiplier) for block in arch.blocks)
        return replace(arch, blocks=tuple(blocks))
