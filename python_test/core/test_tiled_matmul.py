"""The fused loss's tiles suit the chip."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from easydel_core.kernels.tiled_matmul import Sizes, choose_tile


@pytest.mark.parametrize(
    ("chip", "width"), [("TPU v4", 512), ("TPU v4 lite", 512), ("TPU v5 lite", 2048)]
)
def test_a_chip_with_16_mib_of_vmem_gets_narrow_tiles(chip, width):
    mesh = AbstractMesh((1,), ("fsdp",), abstract_device=AbstractDevice(chip, 1, "tpu"))
    with jax.sharding.use_abstract_mesh(mesh):
        tile = choose_tile(Sizes(4096, 8192, 4096), Sizes(512, 512, 2048), jnp.dtype("bfloat16"))
    assert tile == Sizes(512, 512, width)
