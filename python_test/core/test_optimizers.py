"""Each optimiser against its written-out formula, or PyTorch, over several steps."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import easydel_core as core

RATE, DECAY = 0.01, 0.1
SHAPES = {"matrices": (2, 8, 6), "vectors": (2, 8), "table": (8, 4)}
STACKED = {"matrices": True, "vectors": True, "table": False}
PLACES = {
    "matrices": PartitionSpec(None, "fsdp", "tp"),
    "vectors": PartitionSpec(),
    "table": PartitionSpec("fsdp"),
}


def tree(seed, sparse=False):
    rng = np.random.default_rng(seed)
    return {
        name: (rng.normal(size=shape) * (rng.random(shape) > 0.4 * sparse)).astype("float32")
        for name, shape in SHAPES.items()
    }


GRADS = [tree(seed, sparse=True) for seed in range(1, 6)]


def run(transform, on_mesh=False, grads=GRADS):
    def place(values):
        mesh = core.make_mesh((1, 4, 2, 1))
        return (
            {
                name: jax.device_put(x, NamedSharding(mesh, PLACES[name]))
                for name, x in values.items()
            }
            if on_mesh
            else values
        )

    params = place(tree(0))
    state, update = transform.init(params), jax.jit(transform.update)
    for grad in grads:
        updates, state = update(place(grad), state, params)
        params = optax.apply_updates(params, updates)
    return params, state


def optimizer(direction, **options):
    return core.decoupled_step(
        direction, lambda _: RATE, weight_decay=DECAY, stacked=STACKED, **options
    )


def by_formula(name, kind, selective=False, rate=RATE):
    """The final tensor, the last step without decay, and Lion's last blend."""
    p = tree(0)[name].astype("float64")
    m, v = np.zeros_like(p), np.zeros_like(p)
    for t, grad in enumerate(GRADS, start=1):
        g = grad[name]
        moves, blend = (g != 0) | (not selective), 0.9 * m + 0.1 * g
        if kind == "adamw":
            m, v = np.where(moves, blend, m), np.where(moves, 0.999 * v + 0.001 * g * g, v)
            step = -rate * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8) * moves
        elif kind == "lion":
            m, step = np.where(moves, 0.99 * m + 0.01 * g, m), -rate * np.sign(blend) * moves
        else:
            m = np.where(moves, 0.8 * m + g, m)
            step = -rate * m * moves
        p = p * (1 - rate * DECAY * moves * (name != "vectors")) + step
    return p, step, blend


DIRECTIONS = {
    "adamw": optax.scale_by_adam(),
    "lion": core.record_lion_cosine(),
    "sgd": optax.trace(0.8),
}


@pytest.mark.parametrize("on_mesh", [False, True])
@pytest.mark.parametrize("selective", [False, True])
@pytest.mark.parametrize("kind", DIRECTIONS)
def test_steps_and_their_records_follow_the_formula(kind, selective, on_mesh):
    rates = {"matrices": 1.0, "vectors": 1.0, "table": 4.0}
    params, state = run(
        optimizer(DIRECTIONS[kind], selective_updates=selective, record=True, rates=rates), on_mesh
    )
    recorded, blends = core.recorded_metrics(state), []
    for name in SHAPES:
        expected, step, blend = by_formula(name, kind, selective, RATE * rates[name])
        tensors = step.reshape(2 if STACKED[name] else 1, -1)
        np.testing.assert_allclose(params[name], expected, atol=2e-5)
        np.testing.assert_allclose(
            np.ravel(recorded["step_norm"][name]), np.linalg.norm(tensors, axis=1), rtol=1e-4
        )
        np.testing.assert_allclose(
            np.ravel(recorded["step_max"][name]), np.abs(tensors).max(1), rtol=1e-4
        )
        blends += blend.ravel().tolist()
    if kind == "lion":
        cosine = np.abs(blends).sum() / np.linalg.norm(blends) / np.linalg.norm(np.sign(blends))
        assert recorded["update_cos_sim"] == pytest.approx(cosine, rel=1e-5)


@pytest.mark.parametrize("on_mesh", [False, True])
def test_clipping_counts_replicated_and_sharded_tensors_once(on_mesh):
    norm = np.sqrt(sum(np.square(grad).sum() for grad in GRADS[0].values()))
    params, _ = run(core.clip_like_pytorch(0.5), on_mesh, GRADS[:1])
    for name in SHAPES:
        np.testing.assert_allclose(
            params[name], tree(0)[name] + GRADS[0][name] * 0.5 / norm, atol=1e-6
        )


def test_a_non_finite_step_is_counted_and_leaves_no_trace():
    bad = GRADS[0] | {"table": np.full((8, 4), np.inf, "float32")}
    guarded = core.skip_non_finite(optimizer(optax.scale_by_adam()))
    params, state = run(guarded, grads=[*GRADS[:2], bad, *GRADS[2:], bad, bad])
    clean_params, clean_state = run(guarded)
    jax.tree.map(
        np.testing.assert_array_equal, (params, state.inner), (clean_params, clean_state.inner)
    )
    assert (state.skipped, state.skipped_in_a_row) == (3, 2)


def test_zeros_are_kept_in_the_chosen_layers_only():
    start, targets = (
        tree(9, sparse=True),
        {"matrices": np.array([True, False])[:, None, None], "vectors": None, "table": True},
    )
    transform = optax.chain(optax.adam(0.1), core.keep_zeros(targets))
    updates, _ = transform.update(tree(3), transform.init(start), start)
    params = optax.apply_updates(start, updates)
    np.testing.assert_array_equal(params["table"] == 0, start["table"] == 0)
    np.testing.assert_array_equal(params["matrices"][0] == 0, start["matrices"][0] == 0)
    assert jnp.all(params["matrices"][1] != 0)
    assert jnp.all(params["vectors"] != 0)


@pytest.mark.reference
@pytest.mark.parametrize("on_mesh", [False, True])
@pytest.mark.parametrize("kind", ["adamw", "adafactor"])
def test_equal_to_pytorch(kind, on_mesh):
    import torch
    from transformers.optimization import Adafactor

    def pieces(values):
        return [
            torch.tensor(x)
            for name in SHAPES
            for x in (values[name] if STACKED[name] else [values[name]])
        ]

    tensors = [x.requires_grad_() for x in pieces(tree(0))]
    groups = [{"params": [x], "weight_decay": DECAY * (x.ndim > 1)} for x in tensors]
    adafactor = {"scale_parameter": False, "relative_step": False}
    theirs = (
        torch.optim.AdamW(groups, RATE) if kind == "adamw" else Adafactor(groups, RATE, **adafactor)
    )
    for grad in GRADS:
        for tensor, gradient in zip(tensors, pieces(grad), strict=True):
            tensor.grad = gradient
        theirs.step()
    params, _ = run(
        optimizer(optax.scale_by_adam() if kind == "adamw" else core.scale_by_adafactor(STACKED)),
        on_mesh,
    )
    for ours, expected in zip(pieces(jax.device_get(params)), tensors, strict=True):
        np.testing.assert_allclose(ours, expected.detach(), atol=1e-5)


@pytest.mark.reference
@pytest.mark.parametrize(
    ("name", "arguments", "decay", "ours"),
    [
        ("constant_with_warmup", {}, "constant", {}),
        ("linear", {}, "linear", {}),
        ("cosine", {}, "cosine", {}),
        ("cosine_with_min_lr", {"min_lr_rate": 0.1}, "cosine", {"floor": 0.1}),
        ("warmup_stable_decay", {"num_decay_steps": 6}, "cosine", {"decay_steps": 6}),
        (
            "warmup_stable_decay",
            {"num_decay_steps": 6, "decay_type": "1-sqrt"},
            "1-sqrt",
            {"decay_steps": 6},
        ),
    ],
)
def test_schedules_equal_transformers(name, arguments, decay, ours):
    import torch
    import transformers

    theirs = transformers.get_scheduler(
        name, torch.optim.SGD([torch.zeros(1)], 1.0), 3, 20, arguments
    ).lr_lambdas[0]
    schedule = core.make_schedule(2.0, 20, decay, warmup_steps=3, **ours)
    np.testing.assert_allclose(
        schedule(np.arange(20)), [2 * theirs(step) for step in range(20)], atol=1e-6
    )
