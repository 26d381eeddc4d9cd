"""Tests that the hosts and their devices exchange data correctly."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from easydel_like.checking.environment import versions
from easydel_like.checking.outcome import Outcome, timed
from easydel_like.runtime.hosts import from_all_hosts

LANES = 128
ALL_REDUCE_MIB = 16  # on each device


def check_hosts() -> Outcome:
    """Whether every host answers, with the same versions."""
    (first, *others), seconds = timed(from_all_hosts, versions())
    differences = [
        f"{name} is {first[name]} on host 0 and {theirs.get(name)} on host {host}"
        for host, theirs in enumerate(others, start=1)
        for name in first
        if first[name] != theirs.get(name)
    ]
    name = f"versions on {jax.process_count()} host(s)"
    detail = "; ".join(differences)
    return Outcome(name, "failed" if differences else "ok", detail, {"exchange": seconds})


def check_collectives(mesh: Mesh) -> list[Outcome]:
    """Each kind of collective along each split axis of the mesh, then one large all-reduce."""
    split_axes = [axis for axis, size in mesh.shape.items() if size > 1]
    return [*(_check_axis(mesh, axis) for axis in split_axes), _check_all_reduce(mesh)]


def holds(array: jax.Array, expected: np.ndarray) -> bool:
    """Whether this host's shards of `array` equal their parts of `expected`."""
    shards = array.addressable_shards
    return all(np.array_equal(shard.data, expected[shard.index]) for shard in shards)


def _check_axis(mesh: Mesh, axis: str) -> Outcome:
    size = mesh.shape[axis]
    # Device i holds blocks[i]. The values are small integers, so their sums are exact.
    blocks = np.random.default_rng(0).integers(1000, size=(size, size, LANES)).astype(np.float32)
    split = PartitionSpec(axis)
    ring = [(source, (source + 1) % size) for source in range(size)]
    expected = {
        "all-reduce": blocks.sum(0, keepdims=True),
        "all-gather": blocks,
        "reduce-scatter": blocks.sum(0)[:, None],
        "all-to-all": blocks.swapaxes(0, 1),
        "permute": np.roll(blocks, 1, axis=0),
    }
    specs = dict.fromkeys(expected, split)
    specs |= dict.fromkeys(("all-reduce", "all-gather"), PartitionSpec())

    @jax.jit
    @partial(jax.shard_map, mesh=mesh, in_specs=split, out_specs=specs, check_vma=False)
    def exchange(own: jax.Array) -> dict[str, jax.Array]:
        return {
            "all-reduce": lax.psum(own, axis),
            "all-gather": lax.all_gather(own, axis, tiled=True),
            "reduce-scatter": lax.psum_scatter(own, axis, scatter_dimension=1, tiled=True),
            "all-to-all": lax.all_to_all(own, axis, 1, 1, tiled=True),
            "permute": lax.ppermute(own, axis, ring),
        }

    sharding = NamedSharding(mesh, split)
    placed = jax.make_array_from_callback(blocks.shape, sharding, lambda index: blocks[index])
    got = jax.block_until_ready(exchange(placed))
    _, seconds = timed(exchange, placed)
    wrong = [kind for kind in expected if not holds(got[kind], expected[kind])]
    return _outcome(f"collectives along {axis}, of {size} devices", wrong, seconds)


def _check_all_reduce(mesh: Mesh) -> Outcome:
    shape = (ALL_REDUCE_MIB * 2**20 // 4 // LANES, LANES)

    @jax.jit
    @partial(jax.shard_map, mesh=mesh, in_specs=(), out_specs=PartitionSpec(), check_vma=False)
    def add_up() -> jax.Array:
        own = lax.axis_index(mesh.axis_names) + lax.broadcasted_iota(jnp.float32, shape, 1)
        return lax.psum(own, mesh.axis_names)

    got = jax.block_until_ready(add_up())
    _, seconds = timed(add_up)
    row = sum(range(mesh.size)) + mesh.size * np.arange(LANES)
    wrong = [] if holds(got, np.broadcast_to(row, shape)) else ["all-reduce"]
    name = f"all-reduce of {ALL_REDUCE_MIB} MiB over {mesh.size} device(s)"
    return _outcome(name, wrong, seconds)


def _outcome(name: str, wrong_here: list[str], seconds: float) -> Outcome:
    problems = [
        f"{', '.join(wrong)} gave wrong values on host {host}"
        for host, wrong in enumerate(from_all_hosts(wrong_here))
        if wrong
    ]
    return Outcome(name, "failed" if problems else "ok", "; ".join(problems), {"run": seconds})
