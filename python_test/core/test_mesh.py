import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from easydel_core import UserError, make_mesh
from easydel_core.checksum import checksum
from easydel_core.mesh import layout, resolve_mesh_shape

SIZES = {"dp": 2, "fsdp": 4, "tp": 2, "sp": 2}


def test_the_open_size_takes_what_is_left_and_dp_takes_the_slices():
    assert resolve_mesh_shape((1, -1, 2, 1), 16) == (1, 8, 2, 1)
    assert resolve_mesh_shape((1, -1, 1, 1), 32, slices=2) == (2, 16, 1, 1)


@pytest.mark.parametrize(
    "sizes", [(1, 3, 1, 1), (1, -1, 3, 1), (-1, -1, 1, 1), (0, 8, 1, 1), (1, -1, 16, 1)]
)
def test_sizes_that_do_not_fit_are_refused(sizes):
    with pytest.raises(UserError, match="sharding_array"):
        resolve_mesh_shape(sizes, 8)


def test_weights_are_stored_over_sp_too_and_what_does_not_divide_moves_or_is_replicated():
    def stored(shape, axes):
        return layout(shape, axes, stored=True, sizes=SIZES)

    assert stored((64, 32), ("embed", "mlp")) == PartitionSpec(("fsdp", "sp"), "tp")
    assert stored((64, 50257), ("embed", "vocab")) == PartitionSpec(("fsdp", "sp"), None)
    assert stored((9, 9), ("embed", "heads")) == PartitionSpec(None, None)


def test_a_checksum_is_the_same_on_any_mesh_and_sees_one_swap():
    x = np.random.default_rng(0).normal(size=(16, 8)).astype("float32")
    sharded = jax.device_put(x, NamedSharding(make_mesh((1, 4, 2, 1)), PartitionSpec("fsdp", "tp")))
    assert jax.jit(checksum)(sharded) == checksum(x) != checksum(x[[1, 0, *range(2, 16)]])
