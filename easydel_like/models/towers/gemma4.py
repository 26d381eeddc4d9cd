"""Gemma 4's tower, whose layers are the text model's kind."""

import dataclasses
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from einops import rearrange
from jax.typing import DTypeLike

from easydel_core.mesh import Axes
from easydel_like.models.block import Block
from easydel_like.models.feed_forward.mlp import Mlp
from easydel_like.models.mixers.attention import Attention, Heads
from easydel_like.models.norm import Norm
from easydel_like.models.rope import Scale
from easydel_like.models.scope import Hidden, Scope
from easydel_like.models.tokens import Patches
from easydel_like.models.towers.tower import Tower, axial_rope, module_at

DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "attention_dropout": 0.0,
    "rope_parameters": None,
    "pooling_kernel_size": 3,
    "patch_size": 16,
    "position_embedding_size": 10240,
    "use_clipped_linears": False,
    "standardize": False,
}


@dataclasses.dataclass(frozen=True)
class _AxialAttention(Attention):
    """Each half of a head is turned by one axis, and pairs its features within itself."""

    def rotated(self, scope: Scope, x: Heads, scale: Scale = 1.0) -> Heads:
        # Queries and keys are reordered alike, so their products stay as they are.
        paired = rearrange(x, "b l h (half partner n) -> b l h (partner half n)", half=2, partner=2)
        return super().rotated(scope, paired, scale)


@dataclasses.dataclass(frozen=True)
class _WrappingScope(Scope):
    """Holds each matrix in a module `linear`, whose input and output it may clamp."""

    clamps: bool = False

    def kernel(self, name: str, shape: tuple[int, ...], axes: Axes, **options: Any) -> Any:
        return Scope.kernel(self.child(name, own_seeds=False), "linear", shape, axes, **options)

    def linears(self, outputs: Mapping[str, int], x: Hidden, **options: Any) -> list[Hidden]:
        if not self.clamps:
            return super().linears(outputs, x, **options)
        results = []
        for name, size in outputs.items():
            [y] = super().linears({name: size}, self._clamped(name, "input", x), **options)
            results.append(self._clamped(name, "output", y))
        return results

    def _clamped(self, name: str, side: str, x: Hidden) -> Hidden:
        def bound(end: str, default: float) -> jax.Array:
            init = jax.nn.initializers.constant(default)
            return self.child(name).weight(f"{side}_{end}", (), init=init, trained=False)

        return jnp.clip(x, bound("min", -jnp.inf), bound("max", jnp.inf)).astype(x.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma4Tower(Tower):
    """A learnt position for each row and each column, and the average of a token's patches."""

    renames: ClassVar = {
        "attention_output_norm": "post_attention_layernorm",
        "post_attention_layernorm": "pre_feedforward_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    }

    stack_module: str = "vision_tower.encoder"
    positions: int
    eps: float
    clamps: bool
    standardises: bool

    @classmethod
    def of(cls, fields: SimpleNamespace) -> Self:
        norm = Norm("rms", fields.rms_norm_eps)
        theta = (fields.rope_parameters or {}).get("rope_theta", 100.0)
        attention = _AxialAttention(
            fields.num_attention_heads,
            fields.num_key_value_heads,
            fields.head_dim,
            rope=axial_rope(fields.head_dim, theta, axes=(2, 1)),
            scale=1.0,
            dropout=fields.attention_dropout or 0.0,
            qk_norm="head",
            norm=norm,
            value_norm=Norm("bare_rms", norm.eps),
            two_way="always",
        )
        block = Block(
            attention,
            Mlp(fields.intermediate_size, activation=fields.hidden_activation),
            mixer_input_norm=norm,
            mixer_output_norm=norm,
            feed_forward_input_norm=norm,
            feed_forward_output_norm=norm,
        )
        return cls(
            width=fields.hidden_size,
            blocks=(block,) * fields.num_hidden_layers,
            depth=3 * fields.patch_size**2,
            merge=fields.pooling_kernel_size,
            positions=fields.position_embedding_size,
            eps=norm.eps,
            clamps=fields.use_clipped_linears,
            standardises=fields.standardize,
        )

    def layers_scope(self, scope: Scope) -> Scope:
        return _WrappingScope(**vars(super().layers_scope(scope)), clamps=self.clamps)

    def embed(self, scope: Scope, patches: Patches, dtype: DTypeLike) -> Hidden:
        module = module_at(scope, "vision_tower.patch_embedder")
        x = module.linear("input_proj", (2 * (patches.pixels - 0.5)).astype(dtype), self.width)
        tables = module.weight("position_embedding_table", (2, self.positions, self.width))
        return x + (tables[0, patches.column] + tables[1, patches.row]).astype(dtype)

    def project(self, scope: Scope, x: Hidden, width: int) -> Hidden:
        pooled = self.by_token(x).mean(2).astype(jnp.float32) * self.width**0.5
        if self.standardises:
            tower = scope.child("vision_tower")
            ones = jax.nn.initializers.ones
            pooled -= tower.weight("std_bias", (self.width,), trained=False)
            pooled *= tower.weight("std_scale", (self.width,), init=ones, trained=False)
        projector = scope.child("embed_vision")
        normed = Norm("bare_rms", self.eps)(projector, "", pooled.astype(x.dtype))
        return projector.linear("embedding_projection", normed, width)
