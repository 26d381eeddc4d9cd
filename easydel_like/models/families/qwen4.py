"""Qwen4's text model: Qwen3.5's layers on several residual streams, with indexed attention."""

from dataclasses import replace
from typing import Any, ClassVar

from easydel_like.models.architecture import Architecture
from easydel_like.models.block import Block
from easydel_like.models.config import register_family
from easydel_like.models.families.qwen3_5_text import Qwen35TextConfig
from easydel_like.models.mixers.attention import Attention
from easydel_like.models.mixers.delta_net import GatedDeltaNet
from easydel_like.models.mixers.indexers import BlockIndexedAttention
from easydel_like.models.mixers.protocol import Mixer
from easydel_like.models.streams import IntoStreams, OutOfStreams, StreamBlock, Streams


@register_family
class Qwen4TextConfig(Qwen35TextConfig):
    """The config of checkpoints whose `model_type` is `qwen4_text`."""

    model_type = "qwen4_text"
    torch_class = "Qwen4ForCausalLM"
    attending: ClassVar = ("full_attention", "indexed_attention")
    defaults: ClassVar[dict[str, Any]] = Qwen35TextConfig.defaults | {
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "partial_rotary_factor": 1.0,
        "output_gate_type": None,
        "hc_count": 4,
        "hc_lowrank": 320,
        "indexer_n_heads": 16,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    }

    def architecture(self) -> Architecture:
        arch = super().architecture()
        streams = Streams(replace(arch.default_norm, groups=self.hc_count), self.hc_lowrank)
        blocks = (StreamBlock(self._mixer(x), x.feed_forward, streams=streams) for x in arch.blocks)
        return replace(
            arch,
            blocks=tuple(blocks),
            after_embedding=IntoStreams(streams),
            final_norm=OutOfStreams(streams),
        )

    def _mixer(self, block: Block) -> Mixer:
        if isinstance(block.mixer, GatedDeltaNet):
            return replace(block.mixer, gate_activation=self.output_gate_type or self.hidden_act)
        assert isinstance(block.mixer, Attention)
        return BlockIndexedAttention(
            **vars(block.mixer),
            index_heads=self.indexer_n_heads,
            index_dim=self.indexer_head_dim,
            budget=self.indexer_budget,
            unit=self.indexer_compress_ratio,
        )
