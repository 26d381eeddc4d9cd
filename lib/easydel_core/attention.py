"""Causal attention on a mesh, by any mechanism. All give the same numbers."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from easydel_core.errors import UserError
from easydel_core.kernels import blockwise, flash, ring, splash
from easydel_core.kernels.blockwise import HEAD_STRIDE, Options, Queries
from easydel_core.mesh import layout, mesh_axes_in, on_tpu, pad_axis, per_device, round_up, shards_of

MECHANISMS = ("vanilla", "flash", "splash", "ring")
NEVER = 2**30  # the index of a padding key


@dataclasses.dataclass(frozen=True)
class AttentionKernel:
    """How attention is computed. Without `pallas`, `flash`, `splash` and `ring` use the plain blockwise twin."""

    mechanism: str = "flash"
    pallas: bool = False
    block_q: int | None = None
    block_k: int | None = None
    block_k_major: int | None = None

    def __post_init__(self) -> None:
        if self.mechanism not in MECHANISMS:
            raise UserError(f"attn_mechanism is {self.mechanism!r}: expected auto or one of {', '.join(MECHANISMS)}.")
        for name in ("block_q", "block_k", "block_k_major"):
            if self.pallas and (getattr(self, name) or 0) % flash.LANES:
                raise UserError(f"{name} is {getattr(self, name)}: Pallas kernels need a multiple of {flash.LANES}.")
        if self.block_k and (self.block_k_major or 0) % self.block_k:
            raise UserError(f"block_k_major ({self.block_k_major}) must be a multiple of block_k ({self.block_k}).")

    @property
    def is_splash(self) -> bool:
        return self.pallas and self.mechanism == "splash"

    def block(self, chosen: int | None, length: int) -> int:
        """By default the largest block, up to 512, that wastes little on padding; a CPU's cache likes less."""
        unit = flash.LANES if self.pallas else 8
        if chosen:
            return min(chosen, round_up(length, unit))
        largest = 512 if self.pallas or length > 2048 else 128
        return round_up(math.ceil(length / math.ceil(length / largest)), unit)


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    index: jax.Array,
    position: jax.Array,
    kernel: AttentionKernel,
    *,
    window: int | None = None,
    windowed: jax.Array | bool = True,
    soft_cap: float | None = None,
    dropout: float = 0.0,
    seeds: jax.Array | None = None,
) -> jax.Array:
    """q: [batch, length, heads, depth], already scaled; k, v: [batch, length, kv_heads, depth].

    `index` [batch, length] is each token's place in its row, and `position` its place in its own example. A token sees
    its example up to itself; where `windowed`, only the last `window` tokens. Only `ring` may reorder a row.
    """
    length, heads, kv_heads = q.shape[1], q.shape[2], k.shape[2]
    index, dropout = jnp.asarray(index), 0.0 if seeds is None else dropout
    if dropout and kernel.is_splash:
        raise UserError("Splash attention has no dropout, and this model uses it. Set attn_mechanism: flash or auto.")
    if heads % shards_of("heads") == 0 and kv_heads % shards_of("heads"):
        k, v = (jnp.repeat(x, math.lcm(kv_heads, shards_of("heads")) // kv_heads, axis=2) for x in (k, v))
    queries = visible_range(index, position, window, windowed, seeds)
    inputs = _padded(q, k, v, queries, index, (index - position,) * 2, (shards_of("length"),) * 2, 1)
    spec = layout(inputs[1].shape, ("batch", "length", "heads", None))
    tokens = PartitionSpec(*spec[:2])

    def local(
        q: jax.Array, k: jax.Array, v: jax.Array, queries: Queries, keys: jax.Array, examples: tuple[jax.Array, ...]
    ) -> jax.Array:
        length, sequence_axis = q.shape[1], next(iter(mesh_axes_in(spec[1])), None)
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
        for axis in mesh_axes_in(spec[2]):
            queries = queries._replace(seeds=queries.seeds + lax.axis_index(axis) * q.shape[1] * HEAD_STRIDE)
        if sequence_axis and kernel.mechanism != "ring":
            k, v = lax.all_gather((k, v), sequence_axis, axis=2, tiled=True)
            keys, of_keys = lax.all_gather((keys, examples[1]), sequence_axis, axis=1, tiled=True)
            examples, sequence_axis = (examples[0], of_keys), None
        block_q, block_k = kernel.block(kernel.block_q, length), kernel.block(kernel.block_k, k.shape[2])
        fetched = round_up(kernel.block(kernel.block_k_major or block_k, k.shape[2]), block_k)
        options = Options(block_q, fetched if kernel.is_splash else block_k, soft_cap, dropout, not on_tpu())
        if kernel.mechanism == "vanilla":
            return checkpoint_name(blockwise.whole(q, k, v, queries, keys, options), ring.ATTENTION).swapaxes(1, 2)
        *inputs, examples = _padded(q, k, v, queries, keys, examples, (options.block_q, options.block_k), 2)
        if kernel.is_splash:
            out = splash.attend(*inputs, examples, window, options, block_k)  # type: ignore[call-arg]
        else:
            out = ring.attend(*inputs, options, flash if kernel.pallas else blockwise, sequence_axis)
        return out[:, :, :length].swapaxes(1, 2)

    return per_device(local, (spec, spec, spec, tokens, tokens, tokens), spec)(*inputs)[:, :length]


def visible_range(
    index: jax.Array,
    position: jax.Array,
    window: int | None,
    windowed: jax.Array | bool,
    seeds: jax.Array | None = None,
) -> Queries:
    reach = position if window is None else jnp.where(windowed, jnp.minimum(position, window - 1), position)
    return Queries(index - reach, index, jnp.zeros_like(index) if seeds is None else seeds)


def _padded(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    queries: Queries,
    keys: jax.Array,
    examples: tuple[jax.Array, ...],
    multiples: tuple[int, int],
    axis: int,
) -> tuple:
    """Adds queries that see nothing and keys that nothing sees."""
    per_q, per_k = multiples
    return (
        pad_axis(q, axis, per_q),
        pad_axis(k, axis, per_k),
        pad_axis(v, axis, per_k),
        Queries(*(pad_axis(field, 1, per_q, fill) for field, fill in zip(queries, (NEVER, -1, 0), strict=True))),
        pad_axis(keys, 1, per_k, NEVER),
        (pad_axis(examples[0], 1, per_q, -1), pad_axis(examples[1], 1, per_k, -2)),
    )
