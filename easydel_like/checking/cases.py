"""For each kernel that a job uses, a small problem that has the job's settings."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from easydel_core import noise
from easydel_core.attention import AttentionKernel, attention
from easydel_core.experts import mix_experts
from easydel_core.kernels.ring import balanced_order
from easydel_core.linear_loss import linear_cross_entropy
from easydel_core.loss import TokenLoss
from easydel_core.mesh import Axes, round_up, shards_of
from easydel_core.recurrence import linear_recurrence
from easydel_core.token_ring import TokenRing
from easydel_like.checking import references
from easydel_like.models.architecture import Architecture, feed_forwards_of, stacks_of
from easydel_like.models.execution import Execution
from easydel_like.models.feed_forward.mixture import MixtureOfExperts
from easydel_like.models.mixers.attention import Attention
from easydel_like.models.mixers.delta_net import GatedDeltaNet

HEADS = ("batch", "length", "heads", None)
TOKENS = ("batch", "length", None)
VOCABULARY_PER_DEVICE = 1100  # several tiles, the last of them partly padding
TOKEN_LOSS = TokenLoss(smoothing=0.1, z_loss=1e-3)  # every term of the gradient is in use
RECURRENCE_STARTS = (0, 37, 38, 300)  # of the examples in a row; one spans a whole chunk
RECURRENCE_LENGTH = 320
DECODING_SLOTS = 1024
DECODING_POSITIONS = (0, 601, 2500)  # in the last row, the ring has come round
SINK_STD = 4.0  # some sinks take a large share of the softmax, even among many keys


class Sizes(NamedTuple):
    """How large the problems are."""

    longest_window: int
    loss_tokens: int
    expert_tokens: int  # on each device
    expert_width: int


ON_ACCELERATOR = Sizes(longest_window=4096, loss_tokens=8192, expert_tokens=2048, expert_width=2048)
ON_CPU = Sizes(longest_window=512, loss_tokens=512, expert_tokens=128, expert_width=256)


class Operand(NamedTuple):
    """A random input of mean 0, whose gradient is compared."""

    shape: tuple[int, ...]
    axes: Axes
    std: float = 1.0


@dataclasses.dataclass(frozen=True)
class Case:
    """`kernel` and `reference` take `(constants(), *operands)` and return named results.

    Only the result named "output" is differentiated.
    """

    name: str
    settings: str
    pallas: bool
    mesh: Mesh
    dtype: np.dtype
    operands: dict[str, Operand]
    constants: Callable[[], Any]
    kernel: Callable[..., dict[str, jax.Array]]
    reference: Callable[..., dict[str, jax.Array]]
    has_gradient: bool = True

    def __str__(self) -> str:
        how = "XLA"
        if self.pallas:
            how = "Pallas" if self.mesh.devices.flat[0].platform == "tpu" else "Pallas, interpreted"
        mesh = "×".join(map(str, self.mesh.devices.shape))
        return f"{self.name} ({how}): {self.dtype}, mesh {mesh}, {self.settings}"


class Workload(NamedTuple):
    """All that decides which kernels a job uses, and how they are compiled."""

    architecture: Architecture
    execution: Execution
    dtype: np.dtype
    mesh: Mesh
    decodes: bool = False  # whether its figures rest on generation

    @property
    def sizes(self) -> Sizes:
        return ON_CPU if self.mesh.devices.flat[0].platform == "cpu" else ON_ACCELERATOR


def uniform(seed: int, shape: tuple[int, ...]) -> jax.Array:
    """Float32 in [0, 1). It is a hash of each index, which compiles sooner than `jax.random`."""
    seeds = noise.fold(jnp.int32(0), seed)
    for axis in range(len(shape)):
        seeds = noise.fold(seeds, jax.lax.broadcasted_iota(jnp.int32, shape, axis))
    return noise.uniform(seeds, jnp.int32(0))


def _integers(seed: int, shape: tuple[int, ...], end: int) -> jax.Array:
    return (uniform(seed, shape) * end).astype(jnp.int32) % end


def cases_of(workload: Workload) -> list[Case]:
    arch = workload.architecture
    mixers = dict.fromkeys(stack.block.mixer for stack in stacks_of(arch))
    sizes = {part.size for part in feed_forwards_of(arch) if isinstance(part, MixtureOfExperts)}
    with jax.set_mesh(workload.mesh):
        attentions = [_attention_case(workload, x) for x in mixers if isinstance(x, Attention)]
        # Layers that differ only around the kernel, as in sharing keys, need one case.
        if workload.decodes:
            attentions += [_decoding_case(workload, x) for x in mixers if isinstance(x, Attention)]
        cases = list({str(case): case for case in attentions}.values())
        cases.append(_loss_case(workload))
        cases += [_experts_case(workload, size) for size in sorted(sizes)]
        cases += [_delta_rule_case(workload, x) for x in mixers if isinstance(x, GatedDeltaNet)]
    return cases


def _settings(**values: Any) -> str:
    given = {name: value for name, value in values.items() if value}
    return ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in given.items())


def _score_std(soft_cap: float | None) -> float:
    """Wide enough that a few scores decide each softmax, and that a soft cap bends them."""
    return max(2.5, (soft_cap or 0) / 5)


def _attention_case(workload: Workload, mixer: Attention) -> Case:
    kernel = workload.execution.attention_kernel()
    window = None
    if mixer.window:
        window = min(mixer.window, workload.sizes.longest_window)
    length = _attention_length(kernel, window, workload.sizes)
    kv_heads = mixer.kv_heads
    if kv_heads % shards_of("heads") == 0:
        kv_heads = min(kv_heads, 2 * shards_of("heads"))
    heads = kv_heads * mixer.heads // mixer.kv_heads
    batch = 3 * shards_of("batch")
    options: dict[str, Any] = {
        "window": window,
        "soft_cap": mixer.soft_cap,
        "dropout": mixer.dropout,
    }

    def attend(
        rows: references.Rows,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        sinks: jax.Array | None = None,
    ) -> dict[str, jax.Array]:
        position = rows.place - rows.start
        output = attention(
            q,
            k,
            v,
            rows.place,
            position,
            kernel,
            windowed=rows.windowed,
            seeds=rows.seeds,
            sinks=sinks,
            **options,
        )
        return {"output": output}

    q_std = _score_std(mixer.soft_cap) / math.sqrt(mixer.head_dim)
    keys = Operand((batch, length, kv_heads, mixer.head_dim), HEADS)
    queries = Operand((batch, length, heads, mixer.head_dim), HEADS, q_std)
    values = Operand((batch, length, kv_heads, mixer.value_dim), HEADS)
    operands = {"q": queries, "k": keys, "v": values}
    if mixer.sinks:
        operands["sinks"] = Operand((heads,), ("heads",), SINK_STD)
    return Case(
        name=f"{kernel.mechanism} attention",
        settings=_settings(
            heads=f"{heads}/{kv_heads} of {mixer.head_dim}",
            value_width=None if mixer.value_dim == mixer.head_dim else mixer.value_dim,
            sinks=heads if mixer.sinks else None,
            length=length,
            block_q=kernel.block_q,
            block_k=kernel.block_k,
            block_k_major=kernel.block_k_major,
            **options,
        ),
        pallas=kernel.pallas and kernel.mechanism != "vanilla",
        mesh=workload.mesh,
        dtype=workload.dtype,
        operands=operands,
        constants=partial(_rows, length, kernel.mechanism == "ring"),
        kernel=attend,
        reference=partial(references.attention, **options),
    )


def _attention_length(kernel: AttentionKernel, window: int | None, sizes: Sizes) -> int:
    """Two blocks, on each device if it is an accelerator, and a block more than the window."""
    default = kernel.block(None, 1024)
    block = max(kernel.block_q or default, kernel.block_k or default, kernel.block_k_major or 0)
    shards = shards_of("length")
    blocks = 2 if sizes is ON_CPU else 2 * shards
    multiple = math.lcm(references.QUERIES_AT_ONCE, 2 * shards)
    if sizes is not ON_CPU:
        multiple = math.lcm(multiple, default * shards)  # or the kernel would choose smaller blocks
    return round_up(max(blocks * block, (window or 0) + block), multiple)


def _rows(length: int, is_ring: bool) -> references.Rows:
    """Three rows for each data shard: one example, packed examples, and one with no window."""
    place = balanced_order(length, shards_of("length")) if is_ring else np.arange(length)
    starts = np.array([0, 37, 38, length // 2, length - 21])
    packed = starts[np.searchsorted(starts, place, side="right") - 1]
    whole = np.zeros_like(place)
    repeats = (shards_of("batch"), 1)
    start = jnp.tile(np.stack([whole, packed, whole]), repeats)
    return references.Rows(
        place=jnp.broadcast_to(place, start.shape),
        start=start,
        windowed=jnp.tile(np.array([[True], [True], [False]]).repeat(length, 1), repeats),
        seeds=_integers(1, start.shape, 2**24),
    )


def _decoding_case(workload: Workload, mixer: Attention) -> Case:
    keys, values = mixer.cached_columns
    batch = len(DECODING_POSITIONS) * shards_of("batch")
    heads = mixer.cached_heads
    columns: dict[str, Any] = {"keys": keys, "values": values, "soft_cap": mixer.soft_cap}
    pallas = workload.execution.pallas

    def decode(
        position: jax.Array, q: jax.Array, stack: jax.Array, new: jax.Array
    ) -> dict[str, Any]:
        ring = TokenRing(stack, jnp.int32(1)).with_token(new, position, pallas=pallas)
        reach = jnp.minimum(position, DECODING_SLOTS - 1)
        return {"output": ring.attend(q, position, reach, pallas=pallas, **columns)}

    depth = keys[1] - keys[0]
    q_std = _score_std(mixer.soft_cap) / math.sqrt(depth)
    cache = (2, batch, heads, DECODING_SLOTS, keys[1])
    return Case(
        name="decoding attention",
        settings=_settings(heads=f"{mixer.heads}/{heads} of {depth}", soft_cap=mixer.soft_cap),
        pallas=pallas,
        mesh=workload.mesh,
        dtype=workload.dtype,
        operands={
            "q": Operand((batch, 1, mixer.heads, depth), HEADS, q_std),
            "cache": Operand(cache, (None, "batch", "heads", None, None)),
            "new": Operand((batch, 1, heads, keys[1]), HEADS),
        },
        constants=lambda: jnp.resize(jnp.array(DECODING_POSITIONS), (batch,)),
        kernel=decode,
        reference=partial(references.decoding, **columns),
        has_gradient=False,
    )


def _delta_rule_case(workload: Workload, mixer: GatedDeltaNet) -> Case:
    pallas = workload.execution.pallas
    groups = min(mixer.groups, max(2, shards_of("heads") * shards_of("length")))
    heads = groups * mixer.heads // mixer.groups
    tokens = (shards_of("batch"), RECURRENCE_LENGTH)

    def positions() -> jax.Array:
        lengths = np.diff(RECURRENCE_STARTS, append=RECURRENCE_LENGTH)
        return jnp.broadcast_to(np.concatenate([np.arange(n) for n in lengths]), tokens)

    def run(
        recurrence: Callable[..., tuple[jax.Array, jax.Array]],
        position: jax.Array,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        decay_logits: jax.Array,
        rate_logits: jax.Array,
    ) -> dict[str, jax.Array]:
        # A state that fades slowly is still there in the next chunk.
        log_decay = -0.02 * jax.nn.softplus(decay_logits.astype(jnp.float32))
        rate = jax.nn.sigmoid(rate_logits.astype(jnp.float32))
        output, _ = recurrence(q, k, v, log_decay, position, rate=rate)
        return {"output": output}

    keys = Operand((*tokens, groups, mixer.key_dim), HEADS, mixer.key_dim**-0.5)
    values = Operand((*tokens, heads, mixer.value_dim), HEADS)
    logits = Operand((*tokens, heads), HEADS[:-1])
    return Case(
        name="gated delta rule",
        settings=_settings(
            heads=f"{heads}/{groups} of {mixer.key_dim}×{mixer.value_dim}", length=RECURRENCE_LENGTH
        ),
        pallas=pallas,
        mesh=workload.mesh,
        dtype=workload.dtype,
        operands={"q": keys, "k": keys, "v": values, "decay": logits, "rate": logits},
        constants=positions,
        kernel=partial(run, partial(linear_recurrence, pallas=pallas)),
        reference=partial(run, references.delta_rule),
    )


def _loss_case(workload: Workload) -> Case:
    arch = workload.architecture
    pallas = workload.execution.pallas_loss
    vocabulary = min(arch.vocab_size, VOCABULARY_PER_DEVICE * shards_of("vocab"))
    batch = shards_of("batch")
    length = round_up(math.ceil(workload.sizes.loss_tokens / batch), shards_of("length"))

    def labels() -> tuple[jax.Array, jax.Array]:
        targets = _integers(1, (batch, length), vocabulary)
        weights = _integers(2, (batch, length), 5) // 2  # enough zeros that a chunk is skipped
        return targets, weights.astype(jnp.float32)

    def loss(labels: tuple[jax.Array, jax.Array], x: jax.Array, table: jax.Array) -> dict[str, Any]:
        total, scores = linear_cross_entropy(
            x,
            table,
            *labels,
            TOKEN_LOSS,
            soft_cap=arch.logit_soft_cap,
            pallas=pallas,
            chunk_tokens=workload.sizes.loss_tokens // 4,
        )
        return {"output": total, "token losses": scores.cross_entropy[..., None]}

    table_std = _score_std(arch.logit_soft_cap) / math.sqrt(arch.hidden_size)
    cap = arch.logit_soft_cap
    return Case(
        name="loss",
        settings=_settings(width=arch.hidden_size, vocabulary=vocabulary, soft_cap=cap),
        pallas=pallas,
        mesh=workload.mesh,
        dtype=workload.dtype,
        operands={
            "x": Operand((batch, length, arch.hidden_size), TOKENS),
            "table": Operand((vocabulary, arch.hidden_size), ("vocab", None), table_std),
        },
        constants=labels,
        kernel=loss,
        reference=partial(references.cross_entropy, token_loss=TOKEN_LOSS, soft_cap=cap),
    )


def _experts_case(workload: Workload, expert_size: int) -> Case:
    arch = workload.architecture
    sizes = workload.sizes
    pallas = workload.execution.pallas
    count = 4
    width = min(arch.hidden_size, sizes.expert_width)
    inner = min(expert_size, sizes.expert_width * shards_of("mlp"))
    tokens = (shards_of("batch"), sizes.expert_tokens * shards_of("length"))

    def routing() -> tuple[jax.Array, jax.Array]:
        """Two experts for each token, in groups of unequal size, one of them empty."""
        bias = jnp.array([1.0, -100.0, 0.0, -1.0])
        logits = 3 * uniform(1, (*tokens, count)) + bias
        best, chosen = jax.lax.top_k(logits, 2)
        return chosen, jax.nn.softmax(best / 4)  # no share so small that it would hide a fault

    def mix(routing: tuple[jax.Array, jax.Array], x: jax.Array, *matrices: Any) -> dict[str, Any]:
        return {"output": mix_experts(x, *routing, matrices, jax.nn.silu, pallas=pallas)}

    inward = Operand((count, width, inner), (None, None, "mlp"), width**-0.5)
    outward = Operand((count, inner, width), (None, "mlp", None), inner**-0.5)
    x = Operand((*tokens, width), TOKENS)
    return Case(
        name="experts",
        settings=_settings(matrices=f"{count} of {width}×{inner}"),
        pallas=pallas,
        mesh=workload.mesh,
        dtype=workload.dtype,
        operands={"x": x, "gate": inward, "up": inward, "down": outward},
        constants=routing,
        kernel=mix,
        reference=references.experts,
    )
