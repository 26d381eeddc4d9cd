"""Each kind of router and expert, against a loop over the tokens."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict

from easydel_core import make_mesh
from easydel_core.errors import UserError
from easydel_like.models.execution import Execution
from easydel_like.models.feed_forward.clamped_mixture import ClampedMixture
from easydel_like.models.feed_forward.mixture import Latent, MixtureOfExperts, SharedExpert
from easydel_like.models.feed_forward.mlp import Mlp
from easydel_like.models.feed_forward.routers import Experts, SigmoidRouter, SoftmaxRouter
from easydel_like.models.scope import Scope
from easydel_like.models.tokens import Tokens

EXPERTS = Experts(count=12, per_token=3, normalize=True)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu_mlp(x, w, module, index=()):
    gate, up, down = (w[f"{module}/{name}_proj/kernel"][index] for name in ("gate", "up", "down"))
    return (x @ gate * sigmoid(x @ gate) * (x @ up)) @ down


def softmax_of_best(logits):
    best = np.argsort(-logits)[:3]
    return zip(best, np.exp(logits[best]) / np.exp(logits[best]).sum(), strict=True)


def with_gated_shared_expert(x, w):
    choices = softmax_of_best(x @ w["gate/kernel"])
    routed = sum(share * silu_mlp(x, w, "experts", expert) for expert, share in choices)
    return routed + sigmoid(x @ w["shared_gate/kernel"]) * silu_mlp(x, w, "shared")


def grouped_latent_squared_relu(x, w):
    scores = sigmoid(x @ w["gate/kernel"])
    corrected = scores + w["gate/e_score_correction_bias"]
    groups = np.argsort(-np.sort(corrected.reshape(4, 3))[:, 1:].sum(1))[:2]
    best = [expert for expert in np.argsort(-corrected) if expert // 3 in groups][:3]
    narrow = x @ w["fc1_latent_proj/kernel"]
    mixed = 0
    for expert in best:
        hidden = np.maximum(narrow @ w["experts/up_proj/kernel"][expert], 0) ** 2
        share = 2.5 * scores[expert] / scores[best].sum()
        mixed += share * hidden @ w["experts/down_proj/kernel"][expert]
    return mixed @ w["fc2_latent_proj/kernel"] + silu_mlp(x, w, "shared_experts")


def clamped(x, w):
    gate_up_biases = w["experts/gate_up_proj_bias"].reshape(12, 6, 2)
    down_biases = w["experts/down_proj_bias"].reshape(12, 8)
    y = 0
    for expert, share in softmax_of_best(x @ w["router/kernel"] + w["router/bias"]):
        gate = x @ w["experts/gate_proj/kernel"][expert] + gate_up_biases[expert, :, 0]
        up = x @ w["experts/up_proj/kernel"][expert] + gate_up_biases[expert, :, 1]
        gate = np.minimum(gate, 0.5)
        hidden = (np.clip(up, -0.5, 0.5) + 1) * gate * sigmoid(1.7 * gate)
        y += share * (hidden @ w["experts/down_proj/kernel"][expert] + down_biases[expert])
    return y


MIXTURES = {
    with_gated_shared_expert: MixtureOfExperts(
        6, EXPERTS, shared=SharedExpert(Mlp(10), "shared", gate="shared_gate")
    ),
    grouped_latent_squared_relu: MixtureOfExperts(
        6,
        EXPERTS,
        activation="relu2",
        gated=False,
        router=SigmoidRouter(groups=4, groups_per_token=2, scale=2.5),
        shared=SharedExpert(Mlp(10)),
        latent=Latent(4),
    ),
    clamped: ClampedMixture(
        6, EXPERTS, router=SoftmaxRouter("router", bias=True), limit=0.5, sharpness=1.7
    ),
}


@pytest.mark.parametrize("reference", MIXTURES, ids=lambda reference: reference.__name__)
def test_a_sharded_mixture_gives_what_a_loop_over_tokens_does(reference):
    mixture = MIXTURES[reference]
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, 9, 8)).astype(np.float32)

    def run(**state):
        ones = jnp.ones((2, 9), jnp.int32)
        return mixture(Scope(Tokens.of(ones, ones), Execution(kernels="xla"), **state), x)[0]

    declared = {}
    jax.eval_shape(lambda: run(_declared=declared))
    weights = {
        path: rng.normal(scale=0.4, size=parameter.shape).astype(np.float32)
        for path, parameter in declared.items()
    }
    with jax.set_mesh(make_mesh((1, 2, 2, 1), jax.devices()[:4])):
        got = jax.jit(lambda params: run(_params=params))(unflatten_dict(weights, sep="/"))
    expected = [[reference(token, weights) for token in row] for row in x]
    np.testing.assert_allclose(got, expected, atol=1e-5)


def test_only_a_softmax_router_has_a_balance_loss():
    experts = dataclasses.replace(EXPERTS, aux_loss=0.1)
    assert MixtureOfExperts(6, experts).aux_loss == 0.1
    assert MixtureOfExperts(6, experts, router=SigmoidRouter()).aux_loss is None


@pytest.mark.parametrize(("groups", "groups_per_token"), [(5, 2), (4, 5), (12, 6), (6, 1), (0, 0)])
def test_groups_that_cannot_supply_a_tokens_experts_are_refused(groups, groups_per_token):
    with pytest.raises(UserError, match="n_group"):
        MixtureOfExperts(6, EXPERTS, router=SigmoidRouter(groups, groups_per_token))


def test_kept_values_count_the_latent_width_and_the_shared_expert():
    kept = MIXTURES[grouped_latent_squared_relu].kept_values(8)
    widths = {name: value.width for name, value in kept.items()}
    assert widths == {"gate": 10, "up": 3 * 6 + 10, "down": 3 * 4}
