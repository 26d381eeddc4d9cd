"""A lookup in a table whose rows stay on their devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding

from easydel_core.mesh import layout, make_mesh
from easydel_core.sharded_table import AXES, sharded_rows
from easydel_like.models.stored_forms import take_rows
from easydel_like.planning.hlo import work_of

RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(2**15, 8)).astype(np.float32)
IDS = RNG.integers(len(TABLE), size=(8, 4, 3), dtype=np.int32)


def run_sharded(sizes, function):
    """Returns `function(TABLE)`, and the bytes that a device receives for it."""
    mesh = make_mesh(sizes)
    with jax.set_mesh(mesh):
        table = jax.device_put(TABLE, NamedSharding(mesh, layout(TABLE.shape, AXES)))
        assert table.addressable_shards[0].data.size < TABLE.size
        compiled = jax.jit(function).lower(table).compile()
        return compiled(table), work_of(compiled.as_text()).received_bytes


@pytest.mark.parametrize("sizes", [(1, 8, 1, 1), (1, 2, 2, 2), (2, 1, 4, 1)])
def test_rows_and_their_gradient_are_right_and_the_table_is_not_gathered(sizes):
    def rows_and_gradient(table):
        rows, pull_back = jax.vjp(lambda x: sharded_rows(x, jnp.asarray(IDS), jnp.float32), table)
        return rows, pull_back(rows)[0]

    (rows, gradient), received = run_sharded(sizes, rows_and_gradient)
    expected = np.zeros_like(TABLE)
    np.add.at(expected, IDS, TABLE[IDS])
    np.testing.assert_array_equal(rows, TABLE[IDS])
    np.testing.assert_allclose(gradient, expected, atol=1e-6)
    replicas = sizes[0] * sizes[3]  # they add up their gradients of one shard
    assert 0 < received < TABLE.nbytes / (3 if replicas > 1 else 50)


def test_an_exported_part_moves_only_its_own_rows():
    part, received = run_sharded((1, 8, 1, 1), lambda x: take_rows(x, jnp.arange(4000, 4200)))
    np.testing.assert_array_equal(part, TABLE[4000:4200])
    assert received < TABLE.nbytes / 50
