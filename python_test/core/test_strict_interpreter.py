"""Every Pallas kernel under JAX's TPU interpreter, which models the chip's memory and its cores.

It raises on a read out of bounds, fills fresh memory with NaN, and runs the parallel axes of a
grid in a random order on two cores while it watches for races.
"""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from easydel_core import make_mesh
from easydel_core.attention import AttentionKernel, attention
from easydel_core.kernels import decode, fused_loss, grouped_matmul
from easydel_core.kernels.ring import balanced_order
from easydel_core.linear_loss import linear_cross_entropy
from easydel_core.loss import TokenLoss
from easydel_core.recurrence import linear_recurrence
from easydel_core.token_ring import TokenRing

pytestmark = pytest.mark.slow

STRICT = pltpu.InterpretParams(
    detect_races=True,
    out_of_bounds_reads="raise",
    uninitialized_memory="nan",
    num_cores_or_threads=2,
    random_seed=0,
)
RACE = re.compile(r"RACE DETECTED\n(.*)\n.*\n(.*)")  # it captures the two accesses
# Splash declares its accumulators as results that it then discards, so both cores write them back.
# They are its only results with two axes.
SPLASH_ACCUMULATOR = re.compile(r" *write of \('hbm'[^)]*\)\[\(slice\([^)]*\), slice\([^)]*\)\)\]")


@pytest.fixture
def strictly(capfd):
    """A context for the interpreter. Its only public sign of a race is what it prints."""

    @contextlib.contextmanager
    def context(sizes=(1, 1, 1, 1), harmless=None):
        mesh = make_mesh(sizes, jax.devices()[: np.prod(sizes)])
        try:
            with pltpu.force_tpu_interpret_mode(STRICT), jax.set_mesh(mesh):
                yield
        finally:
            pltpu.reset_tpu_interpret_mode_state()
        accesses = {access for race in RACE.findall(capfd.readouterr().out) for access in race}
        racing = [access for access in accesses if not (harmless and harmless.match(access))]
        assert not racing, "a race"

    return context


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype("float32") / 2 for shape in shapes]


def with_gradients(function, inputs, cotangent):
    def both(*inputs):
        out, pullback = jax.vjp(function, *inputs)
        return out, *pullback(cotangent)

    return jax.device_get(jax.jit(both)(*inputs))


def assert_close(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=1e-4, equal_nan=False)


@pytest.mark.parametrize(
    ("mechanism", "sizes", "options"),
    [
        pytest.param("flash", (1, 1, 1, 1), {}, marks=pytest.mark.exhaustive),
        ("flash", (1, 1, 1, 1), {"window": 37, "soft_cap": 2.0, "dropout": 0.2}),
        pytest.param("splash", (1, 1, 1, 1), {}, marks=pytest.mark.exhaustive),
        ("splash", (1, 1, 1, 1), {"window": 37, "soft_cap": 2.0}),
        pytest.param("splash", (1, 1, 1, 2), {}, marks=pytest.mark.exhaustive),
        ("ring", (1, 1, 1, 2), {"window": 37, "soft_cap": 2.0}),
    ],
    ids=str,
)
def test_attention(strictly, mechanism, sizes, options):
    rows = [[150, 1, 149], [4, 290, 6]]
    position = np.array([np.concatenate([np.arange(n) for n in lengths]) for lengths in rows])
    order = balanced_order(300, 2) if mechanism == "ring" else np.arange(300)
    index = np.tile(order, (2, 1))
    *inputs, cotangent = normal(*((2, 300, heads, 16) for heads in (2, 1, 1, 2)))

    def run(kernel):
        def attend(*qkv):
            return attention(*qkv, index, position[:, order], kernel, seeds=index, **options)

        return with_gradients(attend, inputs, cotangent)

    expected = run(AttentionKernel("vanilla"))
    with strictly(sizes, SPLASH_ACCUMULATOR if mechanism == "splash" else None):
        assert_close(run(AttentionKernel(mechanism, True, 128, 128)), expected)


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 1), pytest.param((1, 2, 1, 1), marks=pytest.mark.exhaustive)], ids=str
)
def test_the_fused_loss(strictly, monkeypatch, sizes):
    for name in ("PROJECTION_TILE", "GRADIENT_TILE"):  # several tiles along each axis
        monkeypatch.setattr(fused_loss, name, (128, 256, 256))
    inputs = normal((2, 200, 200), (601, 200))
    rng = np.random.default_rng(1)
    targets = rng.integers(601, size=(2, 200))
    weights = rng.choice([0.0, 1.0, 1.0, 2.0], size=(2, 200))

    def plain(x, table):
        log_probabilities = jax.nn.log_softmax(5 * jnp.tanh(x @ table.T / 5))
        return -(weights[..., None] * jax.nn.one_hot(targets, 601) * log_probabilities).sum()

    def fused(x, table):
        options = {"soft_cap": 5.0, "pallas": True, "chunk_tokens": 256}
        return linear_cross_entropy(x, table, targets, weights, TokenLoss(), **options)[0]

    expected = with_gradients(plain, inputs, 1.0)
    with strictly(sizes):
        assert_close(with_gradients(fused, inputs, 1.0), expected)


@pytest.mark.parametrize("group_sizes", [[130, 0, 1, 169], [0, 300, 0, 0]], ids=str)
def test_the_grouped_matmul(strictly, group_sizes):
    *inputs, cotangent = normal((300, 200), (4, 200, 72), (300, 72))
    experts = np.repeat(np.arange(4), group_sizes)
    sizes = np.array(group_sizes, np.int32)

    def plain(x, matrices):
        return jnp.einsum("ri,rio->ro", x, matrices[experts])

    expected = with_gradients(plain, inputs, cotangent)
    with strictly():
        got = with_gradients(lambda *pair: grouped_matmul.pallas(*pair, sizes), inputs, cotangent)
    assert_close(got, expected)


def test_the_delta_rule(strictly):
    keys = (1, 150, 2, 4)
    values = (1, 150, 4, 8)
    *inputs, cotangent = normal(keys, keys, values, values[:-1], values[:-1], values)
    position = np.concatenate([np.arange(20), np.arange(130)])[None]

    def run(pallas):
        def recur(q, k, v, decay, rate):
            options = {"rate": jax.nn.sigmoid(rate), "pallas": pallas}
            return linear_recurrence(q, k, v, -(decay**2), position, **options)[0]

        return with_gradients(recur, inputs, cotangent)

    expected = run(pallas=False)
    with strictly():
        assert_close(run(pallas=True), expected)


def run_kernel(kernel, semantics):
    call = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((8, 128), jnp.float32),
        grid=(2,),
        compiler_params=pltpu.CompilerParams(dimension_semantics=(semantics,)),
    )
    return np.asarray(call(np.ones((8, 128), np.float32)))


def test_the_interpreter_catches_a_race(strictly):
    def both_cores_write(x, out):
        out[...] = x[...]

    with pytest.raises(AssertionError, match="a race"), strictly():
        run_kernel(both_cores_write, "parallel")


def test_the_interpreter_catches_a_read_of_fresh_memory(strictly):
    def adds_to_nothing(x, out):
        out[...] += x[...]

    with strictly():
        assert np.isnan(run_kernel(adds_to_nothing, "arbitrary")).all()


def test_the_interpreter_catches_a_read_out_of_bounds(strictly):
    def reads_past_the_end(x, out):
        out[...] = x[pl.ds(pl.program_id(0), 8), :]

    with pytest.raises(Exception, match="Out-of-bounds read"), strictly():
        run_kernel(reads_past_the_end, "arbitrary")


def test_decoding_reads_and_writes_only_what_it_should(strictly, monkeypatch):
    monkeypatch.setattr(decode, "BLOCK_BYTES", 1)  # so that there are two blocks
    q, stack, new = normal((3, 1, 4, 64), (2, 3, 2, 256, 128), (3, 1, 2, 128))
    position = jnp.array([0, 130, 600])

    def step(pallas):
        ring = TokenRing(jnp.asarray(stack), jnp.int32(1)).with_token(new, position, pallas=pallas)
        columns = {"keys": (64, 128), "values": (0, 64)}
        return ring.attend(q, position, position.clip(max=255), pallas=pallas, **columns)

    with strictly():
        got = jax.jit(step, static_argnums=0)(True)
    np.testing.assert_allclose(got, jax.jit(step, static_argnums=0)(False), atol=1e-5)
