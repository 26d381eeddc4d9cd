"""Everything in which model families differ, as data for the one decoder."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array, Float

from easydel_core.errors import UserError
from easydel_like.models.block import Block
from easydel_like.models.execution import Execution
from easydel_like.models.feed_forward.mixture import Experts, MixtureOfExperts
from easydel_like.models.feed_forward.mlp import Mlp
from easydel_like.models.feed_forward.protocol import FeedForward
from easydel_like.models.mixers.attention import Attention
from easydel_like.models.mixers.protocol import Mixer
from easydel_like.models.norm import Norm
from easydel_like.models.rope import Rope
from easydel_like.models.scope import Hidden, Scope
from easydel_like.models.stacks import Stack, group_into_stacks
from easydel_like.models.towers.tower import Tower

SIZES = ("vocab_size", "hidden_size", "layers", "heads", "kv_heads", "head_dim", "mlp_size")


class _DerivedBlocks(tuple[Block, ...]):
    """Blocks that were made from the flat fields, and that `dataclasses.replace` makes again."""


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The description of a decoder. The defaults are Llama's.

    `blocks` describes each layer. Unless it is given, it is made from the flat fields, which say
    the same of every layer. Once it is given, changing a flat field no longer changes the layers.

    Args:
        vocab_size: The rows of the embedding table.
        hidden_size: The width of the residual stream.
        layers: The number of layers.
        heads: The query heads of attention. `Attention` explains this and the fields like it.
        kv_heads: Its key and value heads.
        head_dim: The width of a head.
        mlp_size: The inner width of the MLP, or of one expert.
        tied: Whether the head is the embedding table.
        init_std: The spread of random weights.
        embedding_scale: A factor on the embeddings.
        padding_id: The token whose embedding gets no gradient.
        learned_positions: The rows of a table of position embeddings, if there is one.
        rope: The rotary embedding, if there is one.
        sliding_rope: That of the sliding layers, if theirs differs.
        norm: The kind of every norm. See `Norm`.
        norm_eps: Their epsilon.
        norm_offset: What they add to their stored scales.
        norm_inputs: Whether attention and the MLP have a norm before them.
        norm_outputs: Whether they have one after them.
        window: How many tokens a query sees in a sliding layer.
        sliding: For each layer, whether it is a sliding one. Empty means all.
        mlp: The form of the MLP. See `Mlp`.
        experts: If given, each MLP is a mixture of experts.
        logit_soft_cap: Bounds the logits with a tanh.
        blocks: A `Block` for each layer.
        after_embedding: A function of the decoder's `Scope` and the embeddings, which returns the
            first layer's input. It may declare weights and set `scope.shared`. It must be hashable
            and compare by value, as a frozen dataclass does.
        final_norm: The norm before the head, if it differs from the others. Anything that is called
            as a `Norm` is may stand there.
        logit_scale: A factor on the logits, before any cap.
        gives_score: Whether the head gives each position one score, as a reward model's does.
        layer_groups: A number for each layer; only layers with the same one share a stack. A run
            sets it, to part frozen layers from trained ones.
        embedding_noise: NEFTune's alpha. A run sets it.
        tower: What turns images into embeddings, if the run has any.

    Example:
        >>> llama = LlamaConfig(num_hidden_layers=4).architecture()
        >>> wide = dataclasses.replace(llama.blocks[0], feed_forward=Mlp(4096))
        >>> hybrid = dataclasses.replace(llama, blocks=(wide, *llama.blocks[1:]))
    """

    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_size: int
    tied: bool = False
    init_std: float = 0.02

    embedding_scale: float = 1.0
    padding_id: int | None = None
    learned_positions: int | None = None
    rope: Rope | None = None
    sliding_rope: Rope | None = None

    norm: Literal["rms", "layer", "unbiased_layer", "bare_layer"] = "rms"
    norm_eps: float = 1e-6
    norm_offset: float = 0.0
    norm_inputs: bool = True
    norm_outputs: bool = False
    qk_norm: Literal["head", "projection"] | None = None

    fused_qkv: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    clip_qkv: float | None = None
    attention_scale: float | None = None
    scale_by_layer: bool = False
    attention_soft_cap: float | None = None
    window: int | None = None
    sliding: tuple[bool, ...] = ()

    mlp: Literal["gated", "fused_gated", "plain"] = "gated"
    activation: str = "silu"
    mlp_bias: bool = False
    experts: Experts | None = None
    logit_soft_cap: float | None = None

    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    residual_dropout: float = 0.0

    blocks: tuple[Block, ...] = dataclasses.field(default=(), repr=False)
    after_embedding: Callable[[Scope, Hidden], Hidden] | None = None
    final_norm: Callable[[Scope, str, Hidden], Hidden] | None = None
    logit_scale: float = 1.0
    gives_score: bool = False
    layer_groups: tuple[int, ...] = ()
    embedding_noise: float = 0.0
    tower: Tower | None = None

    def __post_init__(self) -> None:
        for name in SIZES:
            size = getattr(self, name)
            if not isinstance(size, int) or size < 1:
                raise UserError(
                    f"The model's config gives {name} = {size!r}: expected a positive integer."
                )
        if self.sliding:
            self._require_one_for_each_layer("layer_types", len(self.sliding))
        if not self.blocks or isinstance(self.blocks, _DerivedBlocks):
            blocks: tuple[Block, ...] = _DerivedBlocks(map(self._flat_block, range(self.layers)))
        else:
            blocks = tuple(self.blocks)
        object.__setattr__(self, "blocks", blocks)
        self._require_one_for_each_layer("blocks", len(blocks))
        for part in (part for block in blocks for part in (block.mixer, block.feed_forward)):
            _require_frozen_dataclass(part)

    def _require_one_for_each_layer(self, name: str, entries: int) -> None:
        if entries != self.layers:
            raise UserError(
                f"{name} has {entries} entries, but the model has {self.layers} layers."
            )

    @property
    def default_norm(self) -> Norm:
        """The norm that the flat fields describe."""
        return Norm(self.norm, self.norm_eps, self.norm_offset)

    def _flat_block(self, layer: int) -> Block:
        before = self.default_norm if self.norm_inputs else None
        after = self.default_norm if self.norm_outputs else None
        return Block(
            self._flat_attention(layer),
            self._flat_feed_forward(),
            mixer_input_norm=before,
            mixer_output_norm=after,
            feed_forward_input_norm=before,
            feed_forward_output_norm=after,
            dropout=self.residual_dropout,
        )

    def _flat_attention(self, layer: int) -> Attention:
        is_sliding = self.sliding[layer] if self.sliding else True
        rope = self.sliding_rope if is_sliding else self.rope
        return Attention(
            self.heads,
            self.kv_heads,
            self.head_dim,
            rope=rope or self.rope or self.sliding_rope,
            window=self.window if is_sliding else None,
            scale=self.attention_scale,
            scale_by_layer=self.scale_by_layer,
            soft_cap=self.attention_soft_cap,
            dropout=self.attention_dropout,
            qk_norm=self.qk_norm,
            norm=self.default_norm,
            fused_qkv=self.fused_qkv,
            qkv_bias=self.qkv_bias,
            output_bias=self.output_bias,
            clip_qkv=self.clip_qkv,
        )

    def _flat_feed_forward(self) -> FeedForward:
        if self.experts:
            return MixtureOfExperts(self.mlp_size, self.experts, activation=self.activation)
        return Mlp(self.mlp_size, activation=self.activation, form=self.mlp, bias=self.mlp_bias)

    @cached_property
    def _stacks(self) -> tuple[Stack, ...]:
        return group_into_stacks(self.blocks, self.layer_groups)


def _require_frozen_dataclass(part: Mixer | FeedForward | None) -> None:
    """Parts are compared to form stacks, and hashed to find compiled code."""
    if part is not None and not (dataclasses.is_dataclass(part) and isinstance(part, Hashable)):
        name = type(part).__name__
        raise UserError(f"{name} must be decorated with @dataclasses.dataclass(frozen=True).")


def without_rope(arch: Architecture, field: str, has_rope: Sequence[float]) -> Architecture:
    """Takes RoPE from each layer whose entry in `has_rope`, the config's `field`, is 0."""
    flags = has_rope[: arch.layers]
    arch._require_one_for_each_layer(field, len(flags))
    blocks = list(arch.blocks)
    for layer, block in enumerate(arch.blocks):
        if isinstance(block.mixer, Attention) and not flags[layer]:
            mixer = dataclasses.replace(block.mixer, rope=None)
            blocks[layer] = dataclasses.replace(block, mixer=mixer)
    return dataclasses.replace(arch, blocks=tuple(blocks))


def with_each_attention(
    arch: Architecture, changed: Callable[[Attention], Attention]
) -> Architecture:
    """Returns the architecture with a change to every layer's attention."""
    blocks = (
        dataclasses.replace(block, mixer=changed(block.mixer))
        if isinstance(block.mixer, Attention)
        else block
        for block in arch.blocks
    )
    return dataclasses.replace(arch, blocks=tuple(blocks))


def stacks_of(arch: Architecture) -> tuple[Stack, ...]:
    """Returns the stacks, in the order of their first layers."""
    return arch._stacks


def mixers_of(arch: Architecture) -> Counter[Mixer]:
    """Returns each distinct mixer, with the number of layers that have it."""
    return Counter(block.mixer for block in arch.blocks if block.mixer is not None)


def feed_forwards_of(arch: Architecture) -> Counter[FeedForward]:
    """Returns each distinct feed-forward, with the number of layers that have it."""
    return Counter(block.feed_forward for block in arch.blocks if block.feed_forward is not None)


def attentions_of(arch: Architecture) -> list[Attention]:
    """Returns the distinct mixers that run an attention kernel."""
    return [mixer for mixer in mixers_of(arch) if isinstance(mixer, Attention)]


def attention_heads(arch: Architecture) -> int:
    """Returns the largest number that divides every attention layer's heads, or 0 without any."""
    return math.gcd(*(attention.heads for attention in attentions_of(arch)))


def allows_reordering(arch: Architecture) -> bool:
    """Returns whether a row's tokens may come in any order, as ring attention would like."""
    return all(mixer.allows_reordering for mixer in mixers_of(arch))


def allows_shared_prompts(arch: Architecture, longest: int) -> bool:
    """Returns whether one copy of a prompt can serve several answers, up to `longest` tokens."""
    # Such a RoPE turns a prompt by the length of the whole sequence, which each answer changes.
    ropes = (attention.rope for attention in attentions_of(arch) if attention.rope)
    follows_length = any(rope.long_frequencies and longest > rope.long_after for rope in ropes)
    return not follows_length and all(mixer.allows_shared_prompts for mixer in mixers_of(arch))


def aux_loss_of(arch: Architecture) -> float | None:
    """Returns the config's weight for the routers' balance loss, or None if there is no router."""
    weights = (part.aux_loss for part in feed_forwards_of(arch) if part.aux_loss is not None)
    return max(weights, default=None)


def mixing_flops(arch: Architecture, context: Float[Array, "*tokens"]) -> Float[Array, "*tokens"]:
    """Returns each token's forward FLOPs in all mixers, apart from those of linear modules.

    `context` counts the tokens of its example up to and including itself, and is 0 for padding.
    """
    total = sum(layers * mixer.flops(context) for mixer, layers in mixers_of(arch).items())
    return jnp.where(context > 0, total, 0.0)


def kernels_of(arch: Architecture, execution: Execution) -> list[str]:
    """Returns the kernels that the layers use on the ambient mesh, in words."""
    parts: list[Mixer | FeedForward] = [*mixers_of(arch), *feed_forwards_of(arch)]
    kernels = (part.kernel(execution) for part in parts)
    return list(dict.fromkeys(kernel for kernel in kernels if kernel))
