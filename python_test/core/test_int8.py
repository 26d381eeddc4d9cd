import jax
import jax.numpy as jnp
import numpy as np

from easydel_core import LoraWeight, linear, make_mesh
from easydel_core.int8 import Int8Weight

RNG = np.random.default_rng(0)


def rounded(x, axis):
    step = np.abs(x).max(axis, keepdims=True) / 127
    return np.round(x / np.where(step, step, 1)) * step, step


def test_both_passes_round_by_token_and_the_adapter_stays_exact():
    x, w, a, b, d_y = (
        RNG.normal(size=shape).astype("float32")
        for shape in ((4, 6, 32), (32, 16), (32, 2), (2, 16), (4, 6, 16))
    )
    x[0, 0] = 0
    x[1] *= 1000  # one scale for all tokens would round the others to nothing
    weight = LoraWeight(Int8Weight.of(w), a, b, jnp.array(0.5))

    def both(x):
        y, pullback = jax.vjp(lambda x: linear(x, weight, ("embed", "mlp")), x)
        return y, *pullback(d_y)

    with jax.set_mesh(make_mesh((1, 2, 2, 1), jax.devices()[:4])):
        y, d_x = jax.jit(both)(x)
        text = jax.jit(both).lower(x).as_text()
    held, steps = rounded(w, 0)
    expected = rounded(x, -1)[0] @ held + 0.5 * x @ a @ b
    sizes = np.abs(expected).max(-1, keepdims=True) + 1
    np.testing.assert_allclose(y / sizes, expected / sizes, atol=1e-5)
    through_base = rounded(d_y * steps, -1)[0] @ (held / steps).T
    np.testing.assert_allclose(d_x, through_base + 0.5 * d_y @ b.T @ a.T, atol=1e-4)
    assert sum("dot_general" in line and "xi8>" in line for line in text.splitlines()) == 2
