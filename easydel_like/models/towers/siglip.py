"""SigLIP, with Gemma 3's projector or with SmolVLM's."""

import dataclasses
from types import SimpleNamespace
from typing import ClassVar, Self

from jax.typing import DTypeLike

from easydel_like.models.block import Block
from easydel_like.models.feed_forward.mlp import Mlp
from easydel_like.models.mixers.attention import Attention
from easydel_like.models.norm import Norm
from easydel_like.models.scope import Hidden, Scope
from easydel_like.models.tokens import Patches
from easydel_like.models.towers.tower import Tower, convolved, module_at

DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
    "attention_dropout": 0.0,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Siglip(Tower):
    """A tower for square tiles, with a learnt position for each patch."""

    module: ClassVar[str]
    renames: ClassVar = {
        "input_layernorm": "layer_norm1",
        "post_attention_layernorm": "layer_norm2",
        "o_proj": "out_proj",
        "up_proj": "fc1",
        "down_proj": "fc2",
    }

    patch: int  # pixels along its side
    side: int  # patches along a tile's
    norm: Norm

    @classmethod
    def of(cls, fields: SimpleNamespace, merge: int) -> Self:
        heads = fields.num_attention_heads
        norm = Norm("layer", fields.layer_norm_eps)
        attention = Attention(
            heads,
            heads,
            fields.hidden_size // heads,
            dropout=fields.attention_dropout,
            qkv_bias=True,
            output_bias=True,
            two_way="always",
        )
        mlp = Mlp(fields.intermediate_size, activation=fields.hidden_act, form="plain", bias=True)
        block = Block(attention, mlp, mixer_input_norm=norm, feed_forward_input_norm=norm)
        return cls(
            stack_module=f"{cls.module}.encoder",
            width=fields.hidden_size,
            blocks=(block,) * fields.num_hidden_layers,
            depth=3 * fields.patch_size**2,
            merge=merge,
            patch=fields.patch_size,
            side=fields.image_size // fields.patch_size,
            norm=norm,
            patches_in_a_tile=(fields.image_size // fields.patch_size) ** 2,
        )

    def embed(self, scope: Scope, patches: Patches, dtype: DTypeLike) -> Hidden:
        module = module_at(scope, f"{self.module}.embeddings")
        shape = (self.width, 3, self.patch, self.patch)
        x = convolved(
            module.child("patch_embedding"), patches.pixels.astype(dtype), shape, bias=True
        )
        table = module.child("position_embedding").weight("weight", (self.side**2, self.width))
        return x + table[patches.row * self.side + patches.column].astype(dtype)

    def normed(self, scope: Scope, x: Hidden) -> Hidden:
        return self.norm(scope.child(self.module), "post_layernorm", x)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma3Tower(Siglip):
    """Averages the patches of a token."""

    module: ClassVar = "vision_tower"

    def project(self, scope: Scope, x: Hidden, width: int) -> Hidden:
        pooled = self.by_token(self.normed(scope, x)).mean(2)
        projector = scope.child("multi_modal_projector")
        pooled = Norm("rms", self.norm.eps, offset=1.0)(projector, "mm_soft_emb_norm", pooled)
        matrix = projector.weight("mm_input_projection_weight", (self.width, width))
        return pooled @ matrix.astype(x.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SmolVlmTower(Siglip):
    """Joins the patches of a token."""

    module: ClassVar = "vision_model"

    def project(self, scope: Scope, x: Hidden, width: int) -> Hidden:
        projector = module_at(scope, "connector.modality_projection")
        return projector.linear("proj", self.joined(self.normed(scope, x)), width)
