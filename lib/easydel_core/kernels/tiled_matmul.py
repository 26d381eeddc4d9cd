"""Launches a Pallas kernel that is one tiled matmul over tokens, vocabulary rows and the width.

Those three axes are named t, v and d, as in an einsum. The grid, the block specs and the cost
estimate all follow from the axes that each operand names.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Int

from easydel_core.kernels.common import LANES, SMALL_VMEM_BYTES, vmem_bytes, vmem_limit
from easydel_core.mesh import on_tpu

SMALL_VMEM_WIDTH = 512
UNTILED = "."


class Sizes(NamedTuple):
    """A size along each axis, of a whole matmul or of one tile."""

    tokens: int
    rows: int
    width: int

    def along(self, axis: str) -> int:
        """Returns the size along the axis t, v or d."""
        return self["tvd".index(axis)]


class Operand(NamedTuple):
    """An input or a result, with a letter for each of its axes, or "." for an untiled one."""

    array: Array | jax.ShapeDtypeStruct
    axes: str


def choose_tile(whole: Sizes, largest: tuple[int, int, int], dtype: jnp.dtype) -> Sizes:
    """Fits a tile to a matmul and to the chip. `largest` is the limit for bfloat16 operands."""
    tokens, rows, width = largest
    if vmem_bytes() == SMALL_VMEM_BYTES:
        width = min(width, SMALL_VMEM_WIDTH)
    return Sizes(
        tokens=_largest_divisor(whole.tokens, tokens),
        rows=_largest_divisor(whole.rows, rows),
        width=_largest_divisor(whole.width, width * 2 // dtype.itemsize),
    )


def _largest_divisor(size: int, limit: int) -> int:
    """Returns the largest divisor within the limit that fills whole lanes, or else `size`."""
    return next((block for block in range(limit, 0, -LANES) if size % block == 0), size)


class TiledMatmul(NamedTuple):
    """A grid of tiles, whose loops are nested in `order` with the outermost first."""

    whole: Sizes
    tile: Sizes
    order: str

    def run(
        self,
        kernel: Callable[..., None],
        *,
        name: str,
        valid: Int[Array, ""],
        inputs: Sequence[Operand],
        outputs: Sequence[Operand],
        scratch_shapes: Sequence[tuple[int, int]] = (),
        aliases: Mapping[int, int] | None = None,
    ) -> Sequence[Array]:
        """Calls `kernel(valid, *inputs, *outputs, *scratch)` on each tile.

        Scratch buffers are float32. `aliases` maps an argument's position, in which `valid`
        counts, to the output that overwrites it.
        """
        grid_spec = pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=tuple(self._steps(axis) for axis in self.order),
            in_specs=[self._block_spec(operand) for operand in inputs],
            out_specs=[self._block_spec(operand) for operand in outputs],
            scratch_shapes=[pltpu.VMEM(shape, jnp.float32) for shape in scratch_shapes],
        )
        # An axis that some result lacks is reduced over, so its steps must run in order.
        semantics: list[Literal["parallel", "arbitrary"]] = [
            "parallel" if all(axis in output.axes for output in outputs) else "arbitrary"
            for axis in self.order
        ]
        compiler_params = pltpu.CompilerParams(
            dimension_semantics=semantics,
            vmem_limit_bytes=vmem_limit(),
        )
        call = pl.pallas_call(
            kernel,
            out_shape=[jax.ShapeDtypeStruct(array.shape, array.dtype) for array, _ in outputs],
            grid_spec=grid_spec,
            input_output_aliases=aliases or {},
            compiler_params=compiler_params,
            cost_estimate=self._cost([*inputs, *outputs]),
            interpret=not on_tpu(),
            name=name,
        )
        return call(valid.reshape(1), *(operand.array for operand in inputs))

    def _steps(self, axis: str) -> int:
        return self.whole.along(axis) // self.tile.along(axis)

    def _block_spec(self, operand: Operand) -> pl.BlockSpec:
        def block_at(*step: Array) -> tuple[Array | int, ...]:
            return tuple(
                0 if axis == UNTILED else step[self.order.index(axis)] for axis in operand.axes
            )

        shape = tuple(
            size if axis == UNTILED else self.tile.along(axis)
            for size, axis in zip(operand.array.shape, operand.axes, strict=True)
        )
        return pl.BlockSpec(shape, block_at)

    def _cost(self, operands: Sequence[Operand]) -> pl.CostEstimate:
        logits = self.whole.tokens * self.whole.rows
        # Unless the width is innermost, each of its steps takes the exponentials again.
        exponentials = 1 if self.order.endswith("d") else self._steps("d")
        return pl.CostEstimate(
            flops=2 * logits * self.whole.width,
            transcendentals=logits * exponentials,
            bytes_accessed=sum(self._bytes_moved(operand) for operand in operands),
        )

    def _bytes_moved(self, operand: Operand) -> int:
        """Counts an operand again for each step of an outer axis that it lacks."""
        innermost = max(self.order.index(axis) for axis in operand.axes if axis != UNTILED)
        lacking = [axis for axis in self.order[:innermost] if axis not in operand.axes]
        repeats = self._steps(lacking[0]) if lacking else 1
        return math.prod(operand.array.shape) * operand.array.dtype.itemsize * repeats
