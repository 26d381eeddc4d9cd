import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from easydel_core.kernels import decode
from easydel_core.token_ring import TokenRing


@pytest.mark.parametrize("pallas", [False, True])
@pytest.mark.parametrize(
    ("slots", "keys", "values"), [(256, (128, 256), (0, 128)), (200, (0, 160), (0, 136))]
)
def test_a_new_token_attends_to_the_tokens_within_its_reach(
    monkeypatch, pallas, slots, keys, values
):
    monkeypatch.setattr(decode, "BLOCK_BYTES", 1)  # so that there are two blocks
    rng = np.random.default_rng(0)
    position = np.array([0, 130, 450, 450])
    reach = np.array([0, 130, slots - 1, 20])
    tokens = rng.normal(size=(4, 451, 2, keys[1])).astype("float32")
    q = rng.normal(0, 0.2, (4, 1, 6, keys[1] - keys[0])).astype("float32")
    sinks = rng.normal(0, 2, 6).astype("float32")
    stack = rng.normal(size=(3, 4, 2, slots, keys[1])).astype("float32")
    for row, newest in enumerate(position):
        for earlier in range(newest):
            stack[1, row, :, earlier % slots] = tokens[row, earlier]

    @jax.jit
    def step(stack, new):
        ring = TokenRing(stack, jnp.int32(1)).with_token(new, jnp.array(position), pallas=pallas)
        options = {"keys": keys, "values": values, "soft_cap": 3.0, "sinks": sinks}
        return ring.attend(q, position, reach, pallas=pallas, **options), ring.array

    got, after = step(stack, tokens[range(4), position][:, None])
    assert np.count_nonzero((after != stack).any((2, 4))) == 4
    for row, head in np.ndindex(4, 6):
        seen = tokens[row, position[row] - reach[row] : position[row] + 1, head // 3]
        scores = 3 * np.tanh(seen[:, slice(*keys)] @ q[row, 0, head] / 3)
        expected = softmax([*scores, sinks[head]])[:-1] @ seen[:, slice(*values)]
        np.testing.assert_allclose(got[row, 0, head], expected, atol=1e-5)
