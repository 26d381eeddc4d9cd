"""Causal attention on a mesh, by any of four mechanisms that all give the same numbers."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from easydel_core.choosing import Choice
from easydel_core.errors import UserError
from easydel_core.kernels import blockwise, flash, ring, splash
from easydel_core.kernels.blocks import (
    HEAD_STRIDE,
    BlockKernel,
    Gap,
    KeyIndices,
    Options,
    Queries,
    QueryArray,
    Sinks,
    gaps_in,
)
from easydel_core.kernels.common import LANES
from easydel_core.kernels.splash import ExampleIds
from easydel_core.mesh import (
    device_kind,
    layout,
    mesh_axes_in,
    on_tpu,
    pad_axis,
    per_device,
    round_up,
    shards_of,
)

MECHANISMS = ("vanilla", "flash", "splash", "ring")
NEVER = 2**30  # the index of a padding key, which no query reaches
# The most that a block of one head may take. The backward kernels hold about 20 such blocks, and
# their tiles of scores, in a TPU's 16 MiB of scoped VMEM.
BLOCK_BYTES = 2**18


@dataclasses.dataclass(frozen=True)
class AttentionKernel:
    """How attention is computed.

    Attributes:
      mechanism: One of `MECHANISMS`.
      pallas: Whether to use a Pallas kernel. Otherwise all but "vanilla" use `blockwise`.
      block_q: The queries in a block. By default it follows the length.
      block_k: The keys in a block, likewise.
      block_k_major: The keys that splash fetches at a time. By default it is `block_k`.
    """

    mechanism: str = "flash"
    pallas: bool = False
    block_q: int | None = None
    block_k: int | None = None
    block_k_major: int | None = None

    def __post_init__(self) -> None:
        if self.mechanism not in MECHANISMS:
            raise UserError(
                f"attn_mechanism is {self.mechanism!r}: "
                f"expected auto or one of {', '.join(MECHANISMS)}."
            )
        for name in ("block_q", "block_k", "block_k_major"):
            size = getattr(self, name)
            if self.pallas and size and size % LANES:
                raise UserError(f"{name} is {size}: Pallas kernels need a multiple of {LANES}.")
        if self.block_k and self.block_k_major and self.block_k_major % self.block_k:
            raise UserError(
                f"block_k_major ({self.block_k_major}) must be a multiple of "
                f"block_k ({self.block_k})."
            )

    @property
    def is_splash(self) -> bool:
        """Whether JAX's splash kernel runs."""
        return self.pallas and self.mechanism == "splash"

    def block(self, chosen: int | None, length: int, head_bytes: int = 1) -> int:
        """Returns the block size for `length` tokens.

        That is `chosen`, or else the largest size that wastes little on padding. A Pallas kernel's
        block must also fit in fast memory, where each token takes `head_bytes`.
        """
        multiple = LANES if self.pallas else 8
        if chosen:
            return min(chosen, round_up(length, multiple))
        largest = 512 if self.pallas or length > 2048 else 128
        if not self.pallas and length <= 2048 and device_kind() == "cpu":
            largest = 64  # they suit its cache, and cover less that is masked
        if self.pallas:
            largest = min(largest, max(BLOCK_BYTES // head_bytes // LANES, 1) * LANES)
        blocks = math.ceil(length / largest)
        return round_up(math.ceil(length / blocks), multiple)


class _Operands(NamedTuple):
    """The arrays that a kernel takes.

    q, k and v start as [batch, length, heads, depth], and get their heads first on each device.
    """

    q: Array
    k: Array
    v: Array
    queries: Queries
    keys: KeyIndices
    examples: ExampleIds
    sinks: Sinks | None

    def padded(self, query_multiple: int, key_multiple: int, token_axis: int) -> "_Operands":
        """Adds queries that see nothing, and keys that nothing sees."""
        return self._replace(
            q=pad_axis(self.q, token_axis, query_multiple),
            k=pad_axis(self.k, token_axis, key_multiple),
            v=pad_axis(self.v, token_axis, key_multiple),
            queries=self.queries.map(lambda field: pad_axis(field, 1, query_multiple))._replace(
                first=pad_axis(self.queries.first, 1, query_multiple, NEVER),
                last=pad_axis(self.queries.last, 1, query_multiple, -1),
            ),
            keys=pad_axis(self.keys, 1, key_multiple, NEVER),
            examples=ExampleIds(
                of_queries=pad_axis(self.examples.of_queries, 1, query_multiple, -1),
                of_keys=pad_axis(self.examples.of_keys, 1, key_multiple, -2),
            ),
        )

    def with_heads_first(self) -> "_Operands":
        q, k, v = (x.swapaxes(1, 2) for x in (self.q, self.k, self.v))
        return self._replace(q=q, k=k, v=v)

    def with_seeds_offset(self, head_axis: str) -> "_Operands":
        """Gives a device's heads the dropout seeds that they have in the whole array."""
        first_head = lax.axis_index(head_axis) * self.q.shape[1]
        seeds = self.queries.seeds + first_head * HEAD_STRIDE
        return self._replace(queries=self.queries._replace(seeds=seeds))

    def with_all_keys(self, sequence_axis: str) -> "_Operands":
        """All-gathers the keys and values, whose heads come first."""
        k, v = lax.all_gather((self.k, self.v), sequence_axis, axis=2, tiled=True)
        keys = lax.all_gather(self.keys, sequence_axis, axis=1, tiled=True)
        of_keys = lax.all_gather(self.examples.of_keys, sequence_axis, axis=1, tiled=True)
        return self._replace(k=k, v=v, keys=keys, examples=self.examples._replace(of_keys=of_keys))


def attention(
    q: Float[Array, "batch length heads depth"],
    k: Float[Array, "batch length kv_heads depth"],
    v: Float[Array, "batch length kv_heads value_depth"],
    index: Int[Array, "batch length"],
    position: Int[Array, "batch length"],
    kernel: AttentionKernel,
    *,
    window: int | None = None,
    windowed: Bool[Array, "..."] | bool = True,
    soft_cap: float | None = None,
    dropout: float = 0.0,
    seeds: Int[Array, "batch length"] | None = None,
    sinks: Sinks | None = None,
    gap: Gap | None = None,
    ahead: Int[Array, "batch length"] | None = None,
    choice: Choice | None = None,
    unit: int = 1,
) -> Float[Array, "batch length heads value_depth"]:
    """Computes `softmax(q @ k.T) @ v`, where a token sees its own example up to itself.

    Args:
      q: The queries, already scaled.
      k: The keys. Each key head serves `heads // kv_heads` neighbouring query heads.
      v: The values.
      index: Each token's place in its row. Only for "ring" may a row be out of order.
      position: Each token's place in its own example.
      kernel: How to compute it.
      window: If given, a token sees only the last `window` tokens, itself included.
      windowed: Whether the window applies. It may be traced, so layers can share a program.
      soft_cap: If given, scores are `soft_cap * tanh(scores / soft_cap)`.
      dropout: The probability of dropping an attention weight.
      seeds: Each token's dropout seed. Without seeds there is no dropout.
      sinks: For each head, a logit that joins the softmax's denominator. It is not capped.
      gap: What each token does not see between its prompt and its own answer. `position` and
        `window` do not count it. Splash has no such mask, so the flash kernel serves for it.
      ahead: How many later tokens each token also sees, as those of one image do. The window does
        not limit them. The flash kernel serves for splash here too.
      choice: If given, a token sees only these units of its keys. `blockwise` then serves for
        every mechanism, and the row must be in order.
      unit: The keys in each of them.

    Returns:
      The weighted sums of the values, in the dtype of `q`.
    """
    _, length, heads, _ = q.shape
    index = jnp.asarray(index)
    if seeds is None:
        dropout = 0.0
    if (gap is not None or ahead is not None) and kernel.mechanism == "splash":
        kernel = dataclasses.replace(kernel, mechanism="flash")
    if choice is not None:
        kernel = AttentionKernel("flash", False, kernel.block_q, kernel.block_k)
    if dropout and kernel.is_splash:
        raise UserError(
            "Splash attention has no dropout, and this model uses it. "
            "Set attn_mechanism: flash or auto."
        )
    k = _repeated_for_mesh(k, heads)
    v = _repeated_for_mesh(v, heads)
    queries = visible_range(index, position, window, windowed, seeds, gap)._replace(choice=choice)
    if ahead is not None:
        queries = queries._replace(last=index + ahead)
    example_start = index - position
    examples = ExampleIds(example_start, example_start)
    operands = _Operands(q, k, v, queries, index, examples, sinks)
    operands = operands.padded(shards_of("length"), shards_of("length"), token_axis=1)

    spec = layout(operands.k.shape, ("batch", "length", "heads", None))
    batch_entry, length_entry, heads_entry, _ = spec
    per_token = PartitionSpec(batch_entry, length_entry)
    in_specs = (spec, spec, spec, per_token, per_token, per_token, PartitionSpec(heads_entry))

    def on_device(*arrays: Array) -> Array:
        shards = _Operands._make(arrays).with_heads_first()
        for axis in mesh_axes_in(heads_entry):
            shards = shards.with_seeds_offset(axis)
        ring_axis = next(iter(mesh_axes_in(length_entry)), None)
        if ring_axis and kernel.mechanism != "ring":
            shards = shards.with_all_keys(ring_axis)
            ring_axis = None
        out = _run_kernel(
            shards, kernel, ring_axis, window=window, soft_cap=soft_cap, dropout=dropout, unit=unit
        )
        return out.swapaxes(1, 2)

    return per_device(on_device, in_specs, spec)(*operands)[:, :length]


def visible_range(
    index: Int[Array, "batch length"],
    position: Int[Array, "batch length"],
    window: int | None,
    windowed: Bool[Array, "..."] | bool,
    seeds: Int[Array, "batch length"] | None = None,
    gap: Gap | None = None,
) -> Queries:
    """Returns the range of keys that each token sees. The arguments are those of `attention`."""
    reach = position
    if window is not None:
        reach = jnp.where(windowed, jnp.minimum(position, window - 1), position)
    first = index - reach
    for start, end, _ in gaps_in(gap):
        first = jnp.where(first < end, first - (end - start), first)
    return Queries(
        first=first,
        last=index,
        seeds=jnp.zeros_like(index) if seeds is None else seeds,
        gap=gap,
    )


def _repeated_for_mesh(
    x: Float[Array, "batch length kv_heads depth"], heads: int
) -> Float[Array, "batch length repeated_heads depth"]:
    """Repeats key or value heads until the mesh can split them as it splits the query heads."""
    kv_heads = x.shape[2]
    shards = shards_of("heads")
    if heads % shards or kv_heads % shards == 0:
        return x
    return jnp.repeat(x, math.lcm(kv_heads, shards) // kv_heads, axis=2)


def _run_kernel(
    operands: _Operands,
    kernel: AttentionKernel,
    ring_axis: str | None,
    *,
    window: int | None,
    soft_cap: float | None,
    dropout: float,
    unit: int,
) -> QueryArray:
    """Pads one device's operands to whole blocks, and runs the chosen kernel on them."""
    query_length = operands.q.shape[2]
    key_length = operands.k.shape[2]
    head_bytes = max(operands.k.shape[-1], operands.v.shape[-1]) * operands.q.dtype.itemsize
    block_k = kernel.block(kernel.block_k, key_length, head_bytes)
    block_k_major = round_up(kernel.block(kernel.block_k_major or block_k, key_length), block_k)
    options = Options(
        block_q=kernel.block(kernel.block_q, query_length, head_bytes),
        block_k=block_k_major if kernel.is_splash else block_k,
        soft_cap=soft_cap,
        dropout=dropout,
        interpret=not on_tpu(),
        unit=unit,
    )
    if kernel.mechanism == "vanilla":
        q, k, v, queries, keys, _, sinks = operands
        out = blockwise.whole(q, k, v, queries, keys, options, sinks)
        return checkpoint_name(out, ring.ATTENTION)

    q, k, v, queries, keys, examples, sinks = operands.padded(
        options.block_q, options.block_k, token_axis=2
    )
    if kernel.is_splash:
        out = splash.attend(
            q,
            k,
            v,
            queries,
            keys,
            sinks,
            options,
            examples=examples,
            window=window,
            block_k_compute=block_k,
        )
    else:
        block_kernel: BlockKernel = flash if kernel.pallas else blockwise
        out = ring.attend(q, k, v, queries, keys, sinks, options, block_kernel, ring_axis)
    return out[:, :, :query_length]
