"""The check's own programs compile for TPUs that are not there, and are small."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest

from easydel_core import make_mesh
from easydel_core.attention import AttentionKernel, attention
from easydel_like.checking.cases import Workload, cases_of
from easydel_like.checking.comparison import QUICK_COMPILE, make_inputs, measure_errors, run_kernel
from easydel_like.models.execution import Execution
from easydel_like.planning.slices import slice_devices
from support import model_config

pytestmark = pytest.mark.tpu_compiler

GIB = 2**30
LARGE = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 32000, "head_dim": 128}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "sliding_window": 4096}


def compile_and_place(function, *arguments, options=None):
    """The compiled program, and its results' shapes with their shardings."""
    lowered = jax.jit(function, compiler_options=options).lower(*arguments)
    compiled = lowered.compile()

    def placed(x, sharding):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return compiled, jax.tree.map(placed, lowered.out_info, compiled.output_shardings)


@pytest.mark.parametrize(
    ("family", "tpu", "sizes", "dtype"),
    [
        pytest.param("mixtral", "v5e-4", (1, 4, 1, 1), "float32", marks=pytest.mark.exhaustive),
        ("gemma2", "v4-8", (1, 2, 1, 2), "bfloat16"),
    ],
)
def test_each_comparison_compiles_and_fits_beside_a_model(family, tpu, sizes, dtype):
    mesh = make_mesh(sizes, slice_devices(tpu))
    architecture = model_config(family, **LARGE, **HEADS).architecture()
    for case in cases_of(Workload(architecture, Execution(), jnp.dtype(dtype), mesh, decodes=True)):
        with jax.set_mesh(mesh):
            _, inputs = compile_and_place(partial(make_inputs, case), options=QUICK_COMPILE)
            kernel, results = compile_and_place(partial(run_kernel, case), *inputs)
            reference, _ = compile_and_place(
                partial(measure_errors, case), results, *inputs, options=QUICK_COMPILE
            )
        assert ("tpu_custom_call" in kernel.as_text()) == case.pallas
        assert "tpu_custom_call" not in reference.as_text()
        for program in (kernel, reference):
            assert program.memory_analysis().peak_memory_in_bytes < 2 * GIB, str(case)


@pytest.mark.parametrize(
    ("tpu", "mechanism", "dtype", "depth", "value_depth"),
    [
        ("v4-8", "flash", "float32", 512, 512),
        pytest.param("v5e-4", "splash", "bfloat16", 512, 512, marks=pytest.mark.exhaustive),
        ("v4-8", "flash", "bfloat16", 192, 128),
    ],
)
def test_wide_heads_with_sinks_fit_in_fast_memory(tpu, mechanism, dtype, depth, value_depth):
    length = 2048
    kernel = AttentionKernel(mechanism, pallas=True)

    def loss(q, k, v, sinks):
        index = jnp.arange(length)[None]
        return attention(q, k, v, index, index, kernel, sinks=sinks).sum()

    shapes = [(1, length, 8, depth), (1, length, 2, depth), (1, length, 2, value_depth)]
    operands = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    sinks = jax.ShapeDtypeStruct((8,), jnp.float32)
    with jax.set_mesh(make_mesh((1, 1, 1, 1), slice_devices(tpu)[:1])):
        compiled, _ = compile_and_place(jax.grad(loss, (0, 1, 2, 3)), *operands, sinks)
    assert compiled.as_text().count('"tpu_custom_call"') == (3 if mechanism == "splash" else 2)
