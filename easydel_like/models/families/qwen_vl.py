"""Qwen's models for images, whose RoPE gives a token three positions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from easydel_like.models.architecture import Architecture, with_each_attention
from easydel_like.models.config import as_id_list, register_family
from easydel_like.models.families.qwen2 import Qwen2Config
from easydel_like.models.families.qwen3 import Qwen3Config
from easydel_like.models.families.qwen3_5_moe_text import Qwen35MoeTextConfig
from easydel_like.models.families.qwen3_5_text import Qwen35TextConfig
from easydel_like.models.families.qwen3_moe import Qwen3MoeConfig
from easydel_like.models.families.qwen4 import Qwen4TextConfig
from easydel_like.models.families.qwen4_moe import Qwen4ExpTextConfig, Qwen4MoeTextConfig
from easydel_like.models.mixers.attention import Attention
from easydel_like.models.multimodal import MultimodalConfig
from easydel_like.models.streams import StreamBlock
from easydel_like.models.towers import qwen
from easydel_like.models.towers.tower import TappedBlock, Tower
from easydel_like.models.weight_mapping import WeightMapping, fused_experts

QWEN3_VL_DEFAULTS = {"rope_theta": 5e5, "max_position_embeddings": 128000}


class _QwenVl(MultimodalConfig):
    """What they share. The class attributes are the defaults of their configs."""

    towers = ("visual",)
    usual_section: ClassVar = (24, 20, 20)
    image_token: ClassVar = 151655

    def tower(self) -> Tower:
        return qwen.Qwen3Tower.of(self.vision_fields(**qwen.QWEN3_DEFAULTS))

    def axis_of(self, pair: int, section: Sequence[int]) -> int:
        """Returns the position that turns a pair of features. The three take turns."""
        axis = pair % 3
        return axis if pair < 3 * section[axis] else 0

    def with_tower(self, arch: Architecture) -> Architecture:
        section = self.rope_fields().get("mrope_section", self.usual_section)

        def with_axes(attention: Attention) -> Attention:
            assert attention.rope is not None
            axes = (self.axis_of(pair, section) for pair in range(len(attention.rope.frequencies)))
            return replace(attention, rope=replace(attention.rope, axes=tuple(axes)))

        arch = replace(with_each_attention(arch, with_axes), tower=self.tower())
        if arch.tower and arch.tower.taps:
            return replace(arch, blocks=tuple(TappedBlock(**vars(x)) for x in arch.blocks))
        return arch

    def image_fields(self) -> dict[str, Any]:
        token = self.outer.get("image_token_id", self.image_token)
        return {"kind": "Qwen2VL", "token_ids": [token]}


@register_family
class Qwen25VlConfig(_QwenVl, Qwen2Config):
    """Qwen2.5-VL. Its released `config.json` has the text model's fields at the top."""

    model_type = "qwen2_5_vl"
    text_type = "qwen2_5_vl_text"
    usual_section: ClassVar = (16, 24, 24)
    defaults: ClassVar = Qwen2Config.defaults | {
        "vocab_size": 152064,
        "hidden_size": 8192,
        "intermediate_size": 29568,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "max_window_layers": 80,
    }

    def __init__(self, text_config: Mapping[str, Any] | None = None, **outer: Any) -> None:
        if text_config is None:
            of_outer = ("model_type", "vision_config", "loads_tower")
            text_config = {name: x for name, x in outer.items() if name not in of_outer}
        elif text_config.get("tie_word_embeddings"):
            outer["tie_word_embeddings"] = True
        super().__init__(text_config, **outer)

    def tower(self) -> Tower:
        return qwen.Qwen25Tower.of(self.vision_fields(**qwen.QWEN25_DEFAULTS))

    def axis_of(self, pair: int, section: Sequence[int]) -> int:
        """Each position has a run of pairs."""
        return (pair >= section[0]) + (pair >= section[0] + section[1])

    def rope_fields(self) -> dict[str, Any]:
        fields = super().rope_fields()
        return fields | {"rope_type": "default"} if fields["rope_type"] == "mrope" else fields

    def within(self, base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
        fields = super().within(base, changes)
        if not base.get("text_config"):
            fields |= fields.pop("text_config")
        return fields


@register_family
class Qwen3VlConfig(_QwenVl, Qwen3Config):
    """Qwen3-VL."""

    model_type = "qwen3_vl"
    text_type = "qwen3_vl_text"
    defaults: ClassVar = Qwen3Config.defaults | QWEN3_VL_DEFAULTS | {"num_key_value_heads": 32}


@register_family
class Qwen3VlMoeConfig(_QwenVl, Qwen3MoeConfig):
    """Qwen3-VL with experts."""

    model_type = "qwen3_vl_moe"
    text_type = "qwen3_vl_moe_text"
    defaults: ClassVar = (Qwen3MoeConfig.defaults | QWEN3_VL_DEFAULTS) | {
        "intermediate_size": 5632,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "moe_intermediate_size": 1408,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "norm_topk_prob": True,
    }

    def weight_mappings(self) -> Sequence[WeightMapping]:
        """The releases store experts with their inputs first, and transformers 5 does not."""
        inward, outward = fused_experts(self.renames, exported=True)
        inner = self.moe_intermediate_size
        return (
            replace(inward, usual_shape=(2 * inner, self.hidden_size)),
            replace(outward, usual_shape=(self.hidden_size, inner)),
        )


class _Qwen35(_QwenVl):
    opens_as_text = True
    usual_section: ClassVar = (11, 11, 10)
    image_token: ClassVar = 248056

    def tower(self) -> Tower:
        return replace(super().tower(), taps=())


@register_family
class Qwen35Config(_Qwen35, Qwen35TextConfig):
    """Qwen3.5."""

    model_type = "qwen3_5"
    text_type = "qwen3_5_text"


@register_family
class Qwen35MoeConfig(_Qwen35, Qwen35MoeTextConfig):
    """Qwen3.5 with experts."""

    model_type = "qwen3_5_moe"
    text_type = "qwen3_5_moe_text"


@register_family
class Qwen4Config(_Qwen35, Qwen4TextConfig):
    """Qwen4."""

    model_type = "qwen4"
    text_type = "qwen4_text"


class _WithNgrams(_Qwen35):
    def __init__(self, text_config: Mapping[str, Any] | None = None, **outer: Any) -> None:
        """The hash reads the text model's own first end token, whatever the outer config's are."""
        own = as_id_list((text_config or {}).get("eos_token_id"))[:1]
        if own and "eos_token_id" in outer:
            outer["eos_token_id"] = list(dict.fromkeys([*own, *as_id_list(outer["eos_token_id"])]))
        super().__init__(text_config, **outer)

    def with_tower(self, arch: Architecture) -> Architecture:
        (token,) = self.image_fields()["token_ids"]
        blocks = (
            replace(block, ngrams=replace(block.ngrams, image_token=token))
            if isinstance(block, StreamBlock) and block.ngrams
            else block
            for block in arch.blocks
        )
        return super().with_tower(replace(arch, blocks=tuple(blocks)))


@register_family
class Qwen4MoeConfig(_WithNgrams, Qwen4MoeTextConfig):
    """Qwen4 with experts."""

    model_type = "qwen4_moe"
    text_type = "qwen4_moe_text"


@register_family
class Qwen4ExpConfig(_WithNgrams, Qwen4ExpTextConfig):
    """Qwen3.8-Flash-Next."""

    model_type = "qwen4_exp"
    text_type = "qwen4_exp_text"
