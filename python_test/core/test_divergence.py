"""The chunked Jensen-Shannon divergence against whole logits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from easydel_core.divergence import Factors, linear_divergence
from easydel_core.mesh import make_mesh

VOCABULARY = 21  # which no mesh here divides
CAP = 2.0


def plain(student, teacher, weights, beta):
    q = jax.nn.softmax(CAP * jnp.tanh(student.x @ student.table.T / CAP))
    p = jax.nn.softmax(teacher.x @ teacher.table.T)

    def kl(first, second):
        return (weights * (first * jnp.log(first / second)).sum(-1)).sum()

    if beta in (0, 1):
        return kl(q, p) if beta else kl(p, q)
    mixture = beta * p + (1 - beta) * q
    return beta * kl(p, mixture) + (1 - beta) * kl(q, mixture)


@pytest.mark.parametrize(
    ("beta", "mesh"), [(0, (1, 1, 1, 1)), (1, (1, 1, 2, 2)), (0.3, (2, 2, 2, 1))]
)
def test_the_value_and_the_gradients_are_those_of_whole_logits(beta, mesh):
    rng = np.random.default_rng(0)

    def factors(width):
        shapes = ((4, 12, width), (VOCABULARY, width))
        return Factors(*(rng.normal(0, 0.7, shape).astype(np.float32) for shape in shapes))

    student = factors(6)
    teacher = factors(10)
    weights = rng.choice(np.float32([0, 0, 1, 0.5]), (4, 12))

    def chunked(student):
        return linear_divergence(student, teacher, weights, beta, student_cap=CAP, chunk_tokens=8)

    with jax.set_mesh(make_mesh(mesh, jax.devices()[: np.prod(mesh)])):
        got = jax.jit(jax.value_and_grad(chunked))(student)
    expected = jax.jit(jax.value_and_grad(plain), static_argnums=3)(student, teacher, weights, beta)
    for ours, right in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, right, rtol=1e-4, atol=1e-5)
