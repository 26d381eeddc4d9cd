"""A family whose layers differ, made of public parts, and a plain unrolled reference for it.

Each letter of its `pattern` is a layer:

    C  a causal convolution, and an MLP
    A  attention, and an MLP
    S  the same with a window and no RoPE, so in the same stack
    E  experts alone
    K  attention alone, which leaves its keys and values to later layers
    R  attention alone, with the keys and values of the last K
"""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from easydel_like import (
    Attention,
    Block,
    Experts,
    Fused,
    Mixer,
    MixtureOfExperts,
    Norm,
    PretrainedConfig,
    Role,
)
from easydel_like.models.mixers.shared_keys import SharedKeyAttention

TAPS = 3
WINDOW = 4


@dataclasses.dataclass(frozen=True)
class Convolution(Mixer):
    """It has a 3-D weight, a weight with a name of its own, and a buffer."""

    name: ClassVar[str] = "conv"

    def __call__(self, scope, x, cache):
        batch, length, width = x.shape
        gate, inner = scope.linears({"gate_proj": width, "in_proj": width}, x)
        taps = scope.child("conv1d").weight("weight", (width, 1, TAPS))
        earlier = self.init_cache(batch, length, width, x.dtype) if cache is None else cache
        padded = jnp.concatenate([earlier, inner], axis=1)
        y = scope.weight("offset", (width,), role=Role.BIAS, trained=False)
        for back in range(TAPS):
            is_own = scope.tokens.position[..., None] >= back
            y += is_own * padded[:, TAPS - 1 - back :][:, :length] * taps[:, 0, back]
        y *= jnp.exp(scope.weight("A_log", (width,))) * jax.nn.sigmoid(gate)
        y = scope.linear("out_proj", y.astype(x.dtype), width)
        return y, None if cache is None else padded[:, 1 - TAPS :]

    def init_cache(self, batch, capacity, width, dtype):
        return jnp.zeros((batch, TAPS - 1, width), dtype)

    def flops(self, context):
        return jnp.full_like(context, 100.0)


@dataclasses.dataclass(frozen=True)
class LayerGains:
    """Makes an input for each layer from the embeddings."""

    layers: int

    def __call__(self, scope, x):
        scope.shared["gains"] = scope.linear("layer_gains", x, self.layers)
        return x


@dataclasses.dataclass(frozen=True)
class GainedBlock(Block):
    def __call__(self, scope, x, cache):
        output = super().__call__(scope, x, cache)
        gain = scope.shared["gains"][..., scope.layer_number, None]
        return output._replace(x=output.x * (1 + 0.1 * jnp.tanh(gain)))


class HybridConfig(PretrainedConfig):
    model_type = "hybrid"
    torch_class = "HybridForCausalLM"
    defaults: ClassVar = {"pattern": "CA", "vocab_size": 264, "intermediate_size": 48}
    renames: ClassVar = {"conv": "mixer"}

    @property
    def num_hidden_layers(self):
        return len(self.pattern)

    def architecture(self):
        llama = super().architecture()
        attention = llama.blocks[0].mixer
        mlp = llama.blocks[0].feed_forward
        heads = (attention.heads, attention.kv_heads, attention.head_dim)
        parts = {
            "C": (Convolution(), mlp),
            "A": (attention, mlp),
            "S": (dataclasses.replace(attention, window=WINDOW, rope=None), mlp),
            "E": (None, MixtureOfExperts(16, Experts(count=4, per_token=2, normalize=True))),
            "K": (Attention(*heads, shared_as="keys"), None),
            "R": (SharedKeyAttention(*heads, source="keys"), None),
        }
        norms = {"mixer_input_norm": Norm(), "feed_forward_input_norm": Norm()}
        blocks = [GainedBlock(*parts[letter], **norms, branch_scale=0.5) for letter in self.pattern]
        gains = LayerGains(llama.layers)
        return dataclasses.replace(llama, blocks=blocks, after_embedding=gains, logit_scale=0.7)

    def weight_mappings(self):
        inward = ("experts.*.gate_proj.weight", "experts.*.up_proj.weight")
        return [
            Fused("mixer.both.weight", ("mixer.gate_proj.weight", "mixer.in_proj.weight")),
            Fused("experts.gate_up", inward, axis=1, interleaved=True, transposed=True),
        ]


def as_published(tensors):
    """Fuses tensors in place, as `HybridConfig.weight_mappings` expects them."""
    for name in list(tensors):
        if name.endswith("mixer.in_proj.weight"):
            parts = [tensors.pop(name.replace("in_proj", "gate_proj")), tensors.pop(name)]
            tensors[name.replace("in_proj", "both")] = np.concatenate(parts)
        if name.endswith("experts.0.up_proj.weight"):
            experts = name.removesuffix(".0.up_proj.weight")
            fused = np.zeros((4, 32, 32), tensors[name].dtype)
            for expert in range(4):
                fused[expert, :, 0::2] = tensors.pop(f"{experts}.{expert}.gate_proj.weight").T
                fused[expert, :, 1::2] = tensors.pop(f"{experts}.{expert}.up_proj.weight").T
            tensors[f"{experts}.gate_up"] = fused


def reference_logits(pattern, tensors, ids):
    """Runs one example a layer at a time, on tensors that are named as in an unfused checkpoint."""
    position = np.arange(len(ids))
    distance = position[:, None] - position

    def linear(name, x):
        return x @ tensors[f"{name}.weight"].T

    def norm(name, x):
        return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * tensors[f"{name}.weight"]

    def mlp(name, x):
        hidden = jax.nn.silu(linear(f"{name}.gate_proj", x)) * linear(f"{name}.up_proj", x)
        return linear(f"{name}.down_proj", hidden)

    def heads(name, x):
        split = linear(name, x).reshape(len(ids), -1, 8)
        return jnp.repeat(split, 4 // split.shape[1], axis=1)

    def rope(x):
        turn = np.exp(1j * position[:, None, None] * 1e4 ** (-np.arange(4) / 4))
        turned = (x[..., :4] + 1j * x[..., 4:]) * turn
        return jnp.concatenate([turned.real, turned.imag], axis=-1)

    def attend(name, q, k, v, window):
        scores = jnp.einsum("qhd,khd->hqk", q, k) / 8**0.5
        weights = jax.nn.softmax(scores, where=(distance >= 0) & (distance < window))
        return linear(f"{name}.o_proj", jnp.einsum("hqk,khd->qhd", weights, v).reshape(-1, 32))

    def convolve(name, x):
        inner = linear(f"{name}.in_proj", x)
        y = tensors[f"{name}.offset"]
        for back in range(TAPS):
            y = y + (distance == back) @ inner * tensors[f"{name}.conv1d.weight"][:, 0, back]
        gate = jax.nn.sigmoid(linear(f"{name}.gate_proj", x))
        return linear(f"{name}.out_proj", y * jnp.exp(tensors[f"{name}.A_log"]) * gate)

    def mixture(name, x):
        logits = linear(f"{name}.gate", x)
        shares = jax.nn.softmax(logits, where=logits >= jnp.sort(logits)[:, -2:-1])
        return sum(shares[:, [n]] * mlp(f"{name}.experts.{n}", x) for n in range(4))

    x = jnp.asarray(tensors["model.embed_tokens.weight"])[jnp.asarray(ids)]
    gains = linear("model.layer_gains", x)
    for number, letter in enumerate(pattern):
        layer = f"model.layers.{number}"
        if letter == "C":
            x += 0.5 * convolve(f"{layer}.mixer", norm(f"{layer}.input_layernorm", x))
        elif letter != "E":
            name = f"{layer}.self_attn"
            y = norm(f"{layer}.input_layernorm", x)
            q = heads(f"{name}.q_proj", y)
            if letter != "R":
                own = heads(f"{name}.k_proj", y), heads(f"{name}.v_proj", y)
            if letter == "K":
                lent = own
            k, v = lent if letter == "R" else own
            if letter == "A":
                q, k = rope(q), rope(k)
            x += 0.5 * attend(name, q, k, v, WINDOW if letter == "S" else len(ids))
        if letter not in "KR":
            feed_forward = mixture if letter == "E" else mlp
            x += 0.5 * feed_forward(f"{layer}.mlp", norm(f"{layer}.post_attention_layernorm", x))
        x *= 1 + 0.1 * jnp.tanh(gains[:, [number]])
    return 0.7 * linear("lm_head", norm("model.norm", x))
