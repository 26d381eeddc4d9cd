"""In float32, every matmul asks for full precision. A CPU ignores that, so these read the jaxpr."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

from easydel_core import make_mesh
from easydel_core.linear_loss import linear_cross_entropy
from easydel_like import load_config
from easydel_like.assembly.resolving import resolve
from easydel_like.models.model import LanguageModel
from easydel_like.planning.plan import step_of
from easydel_like.step.job import make_job
from easydel_like.step.other_weights import OtherWeights
from support import LORA, model_config

HIGHEST = (jax.lax.Precision.HIGHEST,) * 2
RING = {"sharding_array": [1, 1, 1, 2]}


def equations(jaxpr):
    """Those inside loops, custom rules and Pallas kernels too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def precisions(function, *arguments):
    found = equations(jax.make_jaxpr(function)(*arguments).jaxpr)
    return {each.params["precision"] for each in found if each.primitive.name == "dot_general"}


def precisions_of_step(family, **keys):
    config = load_config({"base_model": "unused", "sequence_len": 128} | keys)
    job = make_job(*resolve(config, model_config(family), jax.devices()[:2]))
    step = step_of(job)
    with jax.set_mesh(job.mesh):
        batch = step.shape.abstract(job.mesh)
        return precisions(
            step.train_step, step.abstract_state, job.spec.abstract.frozen, OtherWeights(), batch
        )


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("mixtral", {"kernels": "pallas"}),
        ("llama", {"kernels": "pallas", "gradient_accumulation_steps": 2, **RING}),
        ("gemma2", {"kernels": "xla", "peft_use_dora": True, **LORA}),
    ],
)
def test_a_float32_step_rounds_no_matmul(family, keys):
    assert precisions_of_step(family, bf16=False, **keys) == {HIGHEST}


def test_a_bfloat16_step_pays_for_no_extra_precision():
    with jax.default_matmul_precision("highest"):
        assert precisions_of_step("mixtral", bf16=True, kernels="pallas") == {None}


@pytest.mark.parametrize(
    ("family", "execution"),
    [
        ("mixtral", {"kernels": "pallas"}),
        ("mixtral", {"kernels": "xla"}),
        ("llama", {"kernels": "pallas", "axis_dims": (1, 1, 1, 2)}),
    ],
)
def test_a_users_own_gradient_of_the_model_rounds_no_matmul(family, execution):
    model = LanguageModel(model_config(family).replace(**execution))
    ids = np.ones((2, 16), np.int32)
    mesh = make_mesh(model.config.axis_dims, jax.devices()[:2])
    params = jax.eval_shape(lambda: model.init_params(mesh=mesh))
    gradient = jax.grad(lambda params: model(ids, params=params).logits.sum())
    with jax.set_mesh(mesh):
        assert precisions(gradient, params) == {HIGHEST}


@pytest.mark.parametrize("pallas", [False, True])
def test_a_users_own_gradient_of_the_loss_rounds_no_matmul(pallas):
    targets = np.zeros((1, 8), np.int32)

    @jax.jit
    def loss(x, table):
        return linear_cross_entropy(x, table, targets, np.ones((1, 8)), pallas=pallas)[0]

    assert precisions(jax.grad(loss, (0, 1)), jnp.ones((1, 8, 4)), jnp.ones((5, 4))) == {HIGHEST}
