"""Everything in which model families differ, as data for the one decoder."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Literal

import jax

from easydel_core.errors import UserError
from easydel_like.models.rope import Rope

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    **dict.fromkeys(("silu", "swish"), jax.nn.silu),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), partial(jax.nn.gelu, approximate=True)),
    "gelu": partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
}


@dataclasses.dataclass(frozen=True)
class Experts:
    count: int  # type: ignore[misc]
    per_token: int
    normalize: bool  # whether the chosen experts' weights are rescaled to sum to 1
    aux_loss: float = 0.0
    jitter: float = 0.0


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The defaults are Llama's."""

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
    padding_id: int | None = None  # its embedding gets no gradient
    learned_positions: int | None = None
    rope: Rope | None = None
    sliding_rope: Rope | None = None  # for the sliding layers, if theirs differs

    norm: Literal["rms", "layer", "bare_layer"] = "rms"  # `bare_layer` has no parameters
    norm_eps: float = 1e-6
    norm_offset: float = 0.0  # added to the stored scale
    norm_inputs: bool = True  # of attention and of the MLP
    norm_outputs: bool = False
    qk_norm: Literal["head", "projection"] | None = None

    fused_qkv: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    clip_qkv: float | None = None
    attention_scale: float | None = None  # by default, head_dim ** -0.5
    scale_by_layer: bool = False  # layer n, from 1, also divides its scores by n
    attention_soft_cap: float | None = None
    window: int | None = None
    sliding: tuple[bool, ...] = ()  # for each layer, whether it uses the window; empty means all

    mlp: Literal["gated", "fused_gated", "plain"] = "gated"
    activation: str = "silu"
    mlp_bias: bool = False
    experts: Experts | None = None
    logit_soft_cap: float | None = None

    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    residual_dropout: float = 0.0

    @property
    def windowed_layers(self) -> int:
        return 0 if self.window is None else sum(self.sliding) if self.sliding else self.layers

    def __post_init__(self) -> None:
        for name in ("vocab_size", "hidden_size", "layers", "heads", "kv_heads", "head_dim", "mlp_size"):
            if not isinstance(getattr(self, name), int) or getattr(self, name) < 1:
                raise UserError(
                    f"The model's config gives {name} = {getattr(self, name)!r}: expected a positive integer."
                )
        if self.activation not in ACTIVATIONS:
            raise UserError(
                f"The activation (hidden_act) {self.activation!r} is not supported. Known: {', '.join(ACTIVATIONS)}."
            )
        if self.heads % self.kv_heads:
            raise UserError(f"num_key_value_heads ({self.kv_heads}) must divide num_attention_heads ({self.heads}).")
        if self.sliding and len(self.sliding) != self.layers:
            raise UserError(f"layer_types has {len(self.sliding)} entries, but the model has {self.layers} layers.")
