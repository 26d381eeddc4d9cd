"""The fused loss's tiles suit the chip."""

import jax.numpy as jnp
import pytest

from easydel_core.kernels import tiled_matmul
from easydel_core.kernels.tiled_matmul import Sizes, choose_tile


@pytest.mark.parametrize(
    ("chip", "width"), [("TPU v4", 512), ("TPU v4 lite", 512), ("TPU v5 lite", 2048)]
)
def test_a_chip_with_16_mib_of_vmem_gets_narrow_tiles(monkeypatch, chip, width):
    monkeypatch.setattr(tiled_matmul, "device_kind", lambda: chip)
    tile = choose_tile(Sizes(4096, 8192, 4096), Sizes(512, 512, 2048), jnp.dtype("bfloat16"))
    assert tile == Sizes(512, 512, width)
