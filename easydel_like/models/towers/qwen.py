"""The towers of Qwen2.5-VL and of Qwen3-VL, which Qwen3.5 has too."""

import dataclasses
from types import SimpleNamespace
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from easydel_core.token_ring import TokenRing
from easydel_like.models.block import Block
from easydel_like.models.feed_forward.mlp import Mlp
from easydel_like.models.mixers.attention import Attention, Heads, KeysAndValues
from easydel_like.models.norm import Norm
from easydel_like.models.scope import Hidden, Scope
from easydel_like.models.tokens import Patches, PerToken
from easydel_like.models.towers.tower import WINDOWS, Tower, axial_rope, convolved, module_at

RENAMES = {
    "layers": "blocks",
    "input_layernorm": "norm1",
    "post_attention_layernorm": "norm2",
    "self_attn": "attn",
    "qkv_proj": "qkv",
    "o_proj": "proj",
}
SHARED_DEFAULTS = {
    "num_heads": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "rope_parameters": None,
}
QWEN3_DEFAULTS = SHARED_DEFAULTS | {
    "depth": 27,
    "hidden_size": 1152,
    "hidden_act": "gelu_pytorch_tanh",
    "intermediate_size": 4304,
    "patch_size": 16,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": (8, 16, 24),
}
QWEN25_DEFAULTS = SHARED_DEFAULTS | {
    "depth": 32,
    "hidden_size": 3584,
    "hidden_act": "silu",
    "intermediate_size": 3420,
    "patch_size": 14,
    "window_size": 112,
    "fullatt_block_indexes": (7, 15, 23, 31),
}


@dataclasses.dataclass(frozen=True)
class WindowAttention(Attention):
    """Attention among the patches of one window."""

    def attend(self, scope: Scope, queries: Heads, visible: KeysAndValues | TokenRing) -> Heads:
        in_windows = scope.shared[WINDOWS]._replace(seeds=scope.tokens.seeds)
        return super().attend(dataclasses.replace(scope, tokens=in_windows), queries, visible)


def _block(fields: SimpleNamespace, kind: type[Attention], mlp: Mlp, norm: Norm) -> Block:
    heads = fields.num_heads
    head_dim = fields.hidden_size // heads
    theta = (fields.rope_parameters or {}).get("rope_theta", 1e4)
    attention = kind(
        heads,
        heads,
        head_dim,
        rope=axial_rope(head_dim, theta, axes=(1, 2)),
        fused_qkv=True,
        qkv_bias=True,
        output_bias=True,
        two_way="always",
    )
    return Block(attention, mlp, mixer_input_norm=norm, feed_forward_input_norm=norm)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _QwenTower(Tower):
    stack_module: str = "visual"
    frames: int  # that a patch spans; an image fills them all
    patch: int

    def convolve(self, scope: Scope, patches: Patches, dtype: DTypeLike, *, bias: bool) -> Hidden:
        module = module_at(scope, "visual.patch_embed.proj")
        shape = (self.width, 3, self.frames, self.patch, self.patch)
        return convolved(module, patches.pixels.astype(dtype), shape, bias=bias)

    def merged(self, scope: Scope, names: tuple[str, str], x: Hidden, width: int) -> Hidden:
        """Applies a merger's two linear modules."""
        x = scope.linear(names[0], x, x.shape[-1], axes=("embed", "mlp"), bias=True)
        x = jax.nn.gelu(x, approximate=False)
        return scope.linear(names[1], x, width, axes=("mlp", "embed"), bias=True)


def _sizes(fields: SimpleNamespace) -> dict[str, int]:
    return {
        "width": fields.hidden_size,
        "depth": 3 * fields.temporal_patch_size * fields.patch_size**2,
        "merge": fields.spatial_merge_size,
        "frames": fields.temporal_patch_size,
        "patch": fields.patch_size,
    }


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen25Tower(_QwenTower):
    """RMS norms and SwiGLU. Most layers see only a window."""

    renames: ClassVar = RENAMES

    @classmethod
    def of(cls, fields: SimpleNamespace) -> Self:
        mlp = Mlp(fields.intermediate_size, activation=fields.hidden_act, bias=True)
        full = fields.fullatt_block_indexes
        kinds = (Attention if layer in full else WindowAttention for layer in range(fields.depth))
        return cls(
            blocks=tuple(_block(fields, kind, mlp, Norm()) for kind in kinds),
            window=fields.window_size // (fields.patch_size * fields.spatial_merge_size),
            **_sizes(fields),  # type: ignore[arg-type]
        )

    def embed(self, scope: Scope, patches: Patches, dtype: DTypeLike) -> Hidden:
        return self.convolve(scope, patches, dtype, bias=False)

    def project(self, scope: Scope, x: Hidden, width: int) -> Hidden:
        merger = module_at(scope, "visual.merger")
        x = self.joined(Norm()(merger, "ln_q", x))
        return self.merged(merger.child("mlp"), ("0", "2"), x, width)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen3Tower(_QwenTower):
    """Layer norms and a plain MLP, after a square table of positions that is stretched to fit."""

    renames: ClassVar = RENAMES | {"up_proj": "linear_fc1", "down_proj": "linear_fc2"}
    merger_modules: ClassVar = ("linear_fc1", "linear_fc2")

    side: int  # of the table

    @classmethod
    def of(cls, fields: SimpleNamespace) -> Self:
        mlp = Mlp(fields.intermediate_size, activation=fields.hidden_act, form="plain", bias=True)
        return cls(
            blocks=(_block(fields, Attention, mlp, Norm("layer")),) * fields.depth,
            taps=tuple(fields.deepstack_visual_indexes),
            side=int(fields.num_position_embeddings**0.5),
            **_sizes(fields),  # type: ignore[arg-type]
        )

    def embed(self, scope: Scope, patches: Patches, dtype: DTypeLike) -> Hidden:
        x = self.convolve(scope, patches, dtype, bias=True)
        table = module_at(scope, "visual.pos_embed").weight("weight", (self.side**2, self.width))
        positions = sum(
            (row_share * column_share)[..., None] * table[row * self.side + column]
            for row, row_share in self._neighbours(patches.row, patches.rows)
            for column, column_share in self._neighbours(patches.column, patches.columns)
        )
        return x + jnp.asarray(positions, dtype)

    def _neighbours(self, place: PerToken, size: PerToken) -> list[tuple[PerToken, jax.Array]]:
        """Returns the two entries along one side of the table that a patch lies between."""
        steps = jnp.maximum(size - 1, 1)
        before, rest = jnp.divmod(place * (self.side - 1), steps)
        return [(before, 1 - rest / steps), (jnp.minimum(before + 1, self.side - 1), rest / steps)]

    def project(self, scope: Scope, x: Hidden, width: int) -> Hidden:
        merger = module_at(scope, "visual.merger")
        x = self.joined(Norm("layer")(merger, "norm", x))
        return self.merged(merger, self.merger_modules, x, width)

    def project_tap(self, scope: Scope, number: int, x: Hidden, width: int) -> Hidden:
        merger = module_at(scope, f"visual.deepstack_merger_list.{number}")
        x = Norm("layer")(merger, "norm", self.joined(x))
        return self.merged(merger, self.merger_modules, x, width)
