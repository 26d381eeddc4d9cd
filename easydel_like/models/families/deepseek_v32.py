"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3's layers, whose queries see only their best tokens."""

from dataclasses import replace
from typing import ClassVar

from easydel_core.errors import UserError
from easydel_like.models.architecture import Architecture
from easydel_like.models.config import register_family
from easydel_like.models.families.deepseek_v3 import DeepseekV3Config
from easydel_like.models.families.glm4_moe_lite import Glm4MoeLiteConfig
from easydel_like.models.mixers.indexers import IndexedLatentAttention

INDEX_DEFAULTS = {"index_topk": 2048, "index_head_dim": 128, "mlp_layer_types": None}


@register_family
class DeepseekV32Config(Glm4MoeLiteConfig):
    """The config of checkpoints whose `model_type` is `deepseek_v32`."""

    model_type = "deepseek_v32"
    torch_class = "DeepseekV32ForCausalLM"
    rotates_halves: ClassVar[bool] = True  # of the indexer
    defaults: ClassVar = (DeepseekV3Config.defaults | INDEX_DEFAULTS) | {
        "max_position_embeddings": 163840,
        "index_n_heads": 64,
    }

    def architecture(self) -> Architecture:
        if self.q_lora_rank is None or not self.rope_interleave:
            raise UserError(f"A {self.model_type} model needs q_lora_rank and rope_interleave.")
        arch = super().architecture()
        borrowing = self.borrowing_layers()
        own = IndexedLatentAttention(
            **vars(arch.blocks[0].mixer),
            index_heads=self.index_n_heads,
            index_dim=self.index_head_dim,
            budget=self.index_topk,
            rotates_halves=self.rotates_halves,
        )
        mixers = {True: replace(own, borrows=True), False: replace(own, lends=any(borrowing))}
        blocks = (replace(x, mixer=mixers[b]) for x, b in zip(arch.blocks, borrowing, strict=True))
        return replace(arch, blocks=tuple(blocks))

    def borrowing_layers(self) -> list[bool]:
        """Returns, for each layer, whether it uses an earlier one's choice of tokens."""
        return [False] * self.num_hidden_layers


@register_family
class GlmMoeDsaConfig(DeepseekV32Config):
    """The config of checkpoints whose `model_type` is `glm_moe_dsa`."""

    model_type = "glm_moe_dsa"
    torch_class = "GlmMoeDsaForCausalLM"
    rotates_halves = False
    defaults: ClassVar = (Glm4MoeLiteConfig.defaults | INDEX_DEFAULTS) | {
        "hidden_size": 6144,
        "intermediate_size": 12288,
        "num_hidden_layers": 78,
        "num_attention_heads": 64,
        "num_key_value_heads": 64,
        "q_lora_rank": 2048,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 3,
        "index_n_heads": 32,
        "indexer_types": None,
        "index_topk_pattern": None,
        "index_topk_freq": 1,
        "index_skip_topk_offset": 2,
    }

    def borrowing_layers(self) -> list[bool]:
        layers = range(self.num_hidden_layers)
        period = max(self.index_topk_freq, 1)
        usual = [
            "S" if max(n + 1 - self.index_skip_topk_offset, 0) % period else "F" for n in layers
        ]
        kinds = list(self.indexer_types or self.index_topk_pattern or usual)[: len(layers)]
        borrows = [kind in ("S", "shared") for kind in kinds]
        if len(kinds) < len(layers) or borrows[0] or not set(kinds) <= {"F", "full", "S", "shared"}:
            raise UserError(
                f"The model's indexer_types are {kinds}. Give 'full' or 'shared' for each of the "
                f"{len(layers)} layers, and 'full' for the first."
            )
        return borrows
