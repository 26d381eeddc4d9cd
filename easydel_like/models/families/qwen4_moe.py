"""Qwen4's text model with Qwen3.5's experts, and with n-gram embeddings before some layers."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, ClassVar

from easydel_core.errors import UserError
from easydel_like.models.architecture import Architecture
from easydel_like.models.config import as_id_list, register_family
from easydel_like.models.families.qwen3_5_moe_text import Qwen35MoeTextConfig, gated_mixture
from easydel_like.models.families.qwen4 import Qwen4TextConfig
from easydel_like.models.feed_forward.protocol import FeedForward
from easydel_like.models.mixers.delta_net import GatedDeltaNet
from easydel_like.models.ngrams import INTEGER_BUFFERS, NgramEmbedding, primes_from
from easydel_like.models.stored_forms import AsIntegers, InParts
from easydel_like.models.streams import StreamBlock
from easydel_like.models.weight_mapping import WeightMapping


@register_family
class Qwen4MoeTextConfig(Qwen4TextConfig):
    """The config of checkpoints whose `model_type` is `qwen4_moe_text`."""

    model_type = "qwen4_moe_text"
    torch_class = "Qwen4MoeForCausalLM"
    has_several_layouts = True
    defaults: ClassVar = (Qwen35MoeTextConfig.defaults | Qwen4TextConfig.defaults) | {
        "indexer_n_heads": 4,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
        "ple_layer_ids": None,
        "ple_embed_dim": None,
        "ple_conv_kernel_size": 4,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "ngram_vocab_size_base": 20_000_000,
        "make_ngram_vocab_size_divisible_by": 128,
        "split_ngram_parts": 512,
    }

    def architecture(self) -> Architecture:
        arch = super().architecture()
        blocks = list(arch.blocks)
        for number, layer in enumerate(sorted(set(self.ple_layer_ids or ()))):
            block = blocks[layer - 1] if 1 <= layer <= arch.layers else None
            if not isinstance(block, StreamBlock) or not isinstance(block.mixer, GatedDeltaNet):
                raise UserError(f"ple_layer_ids has {layer}. Name linear_attention layers, from 1.")
            blocks[layer - 1] = replace(block, ngrams=self._ngrams(number, block))
        return replace(arch, blocks=tuple(blocks))

    def _ngrams(self, number: int, block: StreamBlock) -> NgramEmbedding:
        if not (ends := as_id_list(self.eos_token_id)):
            raise UserError("The model's n-grams need an eos_token_id. Add it to its config.")
        heads = (self.ngram_size - 1) * self.heads_per_ngram
        return NgramEmbedding(
            longest=self.ngram_size,
            primes=_primes(self.ngram_vocab_size_base, (number + 1) * heads)[number * heads :],
            row_multiple=self.make_ngram_vocab_size_divisible_by,
            size=self.ple_embed_dim or self.hidden_size,
            width=self.hidden_size,
            norm=block.streams.norm,
            taps=self.ple_conv_kernel_size,
            end_token=ends[0],
        )

    def feed_forward(self, layer: int) -> FeedForward:
        return gated_mixture(self, normalize=self.norm_topk_prob)

    def weight_mappings(self) -> Sequence[WeightMapping]:
        parts = (f"ngram_embedding.shard_{n}.weight" for n in range(self.split_ngram_parts))
        table = InParts("ngram_embedding.weight", tuple(parts))
        return (*super().weight_mappings(), table, AsIntegers(INTEGER_BUFFERS))

    def exported_token_ids(self, token_ids: Mapping[str, int]) -> dict[str, Any]:
        """The hash reads the first end token, so a new one comes after it."""
        if "eos_token_id" not in token_ids or not self.ple_layer_ids:
            return dict(token_ids)
        ends = [*as_id_list(self.eos_token_id)[:1], token_ids["eos_token_id"]]
        return {**token_ids, "eos_token_id": list(dict.fromkeys(ends))}


@register_family
class Qwen4ExpTextConfig(Qwen4MoeTextConfig):
    """The config of checkpoints whose `model_type` is `qwen4_exp_text`. It is the same design."""

    model_type = "qwen4_exp_text"
    torch_class = "Qwen4ExpForCausalLM"


@cache
def _primes(start: int, count: int) -> tuple[int, ...]:
    return tuple(itertools.islice(primes_from(start), count))
