"""Stock Flax modules on adapted weights, against the same modules on weights merged by hand."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from easydel_core import LoraWeight, UserError, merge, quantize, rapture, split, with_lora
from easydel_core.lora import is_special, map_weights

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
IDS = RNG.integers(11, size=(2, 5))
X = RNG.normal(size=(2, 5, 12)).astype("float32")


def random_like(tree):
    return jax.tree.map(lambda x: jnp.asarray(RNG.normal(0, 0.3, x.shape).astype("float32")), tree)


def params_of(model, *inputs):
    return random_like(jax.eval_shape(model.init, KEY, *inputs))


def by_hand(tree):
    def merged(_, weight):
        if not isinstance(weight, LoraWeight):
            return weight.materialize() if is_special(weight) else weight
        update = 2 * weight.a @ weight.b  # alpha / rank
        base = weight.w.materialize() if is_special(weight.w) else weight.w
        matrix = base.reshape(update.shape) + update
        if weight.magnitude is not None:
            norms = jax.lax.stop_gradient(jnp.linalg.norm(matrix, axis=-2))
            matrix *= (weight.magnitude / norms)[..., None, :]
        return matrix.reshape(base.shape)

    return map_weights(merged, tree)


def adapted(params, targets=("kernel",), **options):
    """Returns the trained and the frozen part, as if after some training."""
    wrap = jax.jit(lambda params: rapture(params, targets, KEY, rank=2, alpha=4, **options))
    trained, frozen = split(wrap(params))
    return random_like(trained), frozen


def assert_twins(ours, twin, trained):
    """Compares the values and gradients of two losses. Each returns a loss and anything else."""
    found, expected = (jax.jit(jax.value_and_grad(f, has_aux=True))(trained) for f in (ours, twin))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 2e-3, 2e-4), found, expected)
    assert all(np.any(gradient) for gradient in found[1].values())


def factor_shapes(trained, name):
    return trained[f"{name}/a"].shape, trained[f"{name}/b"].shape


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        x += linen.MultiHeadDotProductAttention(3, use_bias=False, name="attention")(x)
        init = linen.with_partitioning(linen.initializers.zeros, (None, "model"))
        return jnp.tanh(linen.Dense(12, kernel_init=init, name="dense")(x)), None


class LinenModel(linen.Module):
    @linen.compact
    def __call__(self, ids):
        embed = linen.Embed(11, 12, name="embed")
        x = linen.Conv(12, (3,), name="conv")(embed(ids))
        x, _ = linen.scan(
            linen.remat(LinenBlock),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=2,
            metadata_params={linen.PARTITION_NAME: None},
        )(name="blocks")(x, None)
        return embed.attend(x)


@pytest.mark.parametrize("dora", [False, True])
def test_a_linen_model_equals_its_merged_twin(dora):
    model = LinenModel()
    trained, frozen = adapted(params_of(model, IDS), ["embed", "conv", "blocks"], dora=dora)
    attention = "params/blocks/attention"
    assert factor_shapes(trained, f"{attention}/query/kernel") == ((2, 12, 2), (2, 2, 12))
    assert factor_shapes(trained, f"{attention}/out/kernel") == ((2, 12, 2), (2, 2, 12))
    assert factor_shapes(trained, "params/conv/kernel") == ((3 * 12, 2), (2, 12))

    def ours(trained):
        y = with_lora(model).apply(merge(trained, frozen), IDS)
        return jnp.square(y).mean(), y

    def twin(trained):
        y = model.apply(by_hand(merge(trained, frozen)), IDS)
        return jnp.square(y).mean(), y

    assert_twins(ours, twin, trained)


class NnxModel(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(3, 12, decode=False, rngs=rngs)
        self.conv = nnx.Conv(12, 12, 3, rngs=rngs)
        self.norm = nnx.BatchNorm(12, rngs=rngs)
        self.normalized = nnx.WeightNorm(nnx.Linear(12, 12, rngs=rngs), use_scale=False, rngs=rngs)
        self.stack = nnx.vmap(lambda key: nnx.Linear(12, 12, rngs=nnx.Rngs(key)))(
            jax.random.split(KEY, 2)
        )

    def __call__(self, x):
        x = self.normalized(self.norm(self.conv(self.attention(x))))
        layers = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return layers(x, self.stack)


def test_an_nnx_model_equals_its_merged_twin_and_keeps_its_statistics():
    graph, params, rest = nnx.split(nnx.eval_shape(lambda: NnxModel(nnx.Rngs(0))), nnx.Param, ...)
    rest = random_like(rest)
    trained, frozen = adapted(random_like(params), ["value", "out", "conv", "normalized", "stack"])
    assert len(trained) == 2 * 5  # `value` is a module here, and not the field of every variable
    assert factor_shapes(trained, "attention/value/kernel/value") == ((12, 2), (2, 12))

    def loss(prepare, wrap):
        def of(trained):
            model = nnx.merge(graph, prepare(merge(trained, frozen)), rest, copy=True)
            return jnp.square(wrap(model)(X)).mean(), model.norm.mean[...]

        return of

    assert_twins(loss(lambda tree: tree, with_lora), loss(by_hand, lambda model: model), trained)


@pytest.mark.parametrize("api", ["linen", "nnx"])
def test_a_dense_layer_forms_no_matrix_of_its_kernels_size(api):
    layer = linen.DenseGeneral((7, 3))
    params = params_of(layer, X)
    if api == "nnx":
        make = nnx.eval_shape(lambda: nnx.LinearGeneral(12, (7, 3), rngs=nnx.Rngs(0)))
        graph, params = nnx.split(make)
    trained, frozen = adapted(random_like(params))

    def loss(trained, frozen):
        params = merge(trained, frozen)
        if api == "nnx":
            return with_lora(nnx.merge(graph, params))(X).sum()
        return with_lora(layer).apply(params, X).sum()

    text = jax.jit(jax.value_and_grad(loss)).lower(trained, frozen).as_text()
    products = re.findall(r"dot_general.*-> tensor<(\w+)xf32>", text)
    sizes = [np.prod([int(size) for size in shape.split("x")]) for shape in products]
    assert sizes
    assert 12 * 21 not in sizes


def test_a_quantised_base_runs_with_or_without_an_adapter():
    model = linen.Sequential([linen.Dense(12, use_bias=False), linen.Dense(3, use_bias=False)])
    params = jax.jit(lambda tree: jax.tree.map(lambda w: quantize(w, 8), tree))(params_of(model, X))
    params = merge(*adapted(params, ["layers_0"]))
    found = jax.jit(with_lora(model).apply)(params, X)
    np.testing.assert_allclose(found, model.apply(by_hand(params), X), atol=1e-5)


def test_dropout_needs_a_key_spares_the_base_and_keeps_the_mean():
    layer, x = linen.Dense(4), jnp.ones((4000, 12))
    trained, frozen = adapted(params_of(layer, x), dropout=0.5)
    run = jax.jit(
        lambda trained, key: with_lora(layer, dropout_key=key).apply(merge(trained, frozen), x)
    )
    plain, dropped = run(trained, None), run(trained, KEY)
    assert np.ptp(plain, axis=0).max() < 1e-6
    assert np.std(dropped, axis=0).min() > 0.05
    np.testing.assert_allclose(np.mean(dropped, 0), plain[0], atol=0.07)
    untrained = {name: 0 * factor for name, factor in trained.items()}
    np.testing.assert_array_equal(run(untrained, KEY), run(untrained, None))


def traced(layer, x=X, dropout_key=None, **options):
    def run(params):
        params = rapture(params, ["kernel"], KEY, rank=2, alpha=4, **options)
        return split(params)[0], with_lora(layer, dropout_key=dropout_key).apply(params, x)

    return jax.eval_shape(run, jax.eval_shape(layer.init, KEY, x))[0]


@pytest.mark.parametrize(
    ("layer", "message", "axes", "outputs"),
    [
        (linen.DenseGeneral((8, 6), use_bias=False), r"axes=\{'params': \(1, 2\)\}", (1, 2), 48),
        (linen.DenseGeneral((12, 6)), r"\(1, 2\)", (1, 2), 72),  # its bias fits a stack too
        (linen.DenseGeneral((2, 3), use_bias=False), r"\(1, 2\)", (1, 2), 6),
        (linen.Conv(8, (3,), use_bias=False), r"\(inputs, outputs\)", (2, 1), 8),
    ],
)
@pytest.mark.filterwarnings("ignore:.*larger than itself")
def test_a_wrong_guess_is_refused_until_the_axes_are_given(layer, message, axes, outputs):
    with pytest.raises(UserError, match=message):
        traced(layer)
    assert traced(layer, axes={"params": axes})["params/kernel/b"].shape == (2, outputs)


def test_a_stack_of_narrow_matrices_is_adapted_with_a_warning():
    params = {"blocks": {"router": {"kernel": jnp.ones((3, 16, 2))}}}
    with pytest.warns(UserWarning, match="larger than itself"):
        trained, _ = split(rapture(params, ["router"], KEY, rank=2, alpha=4))
    assert [factor.shape for factor in trained.values()] == [(3, 16, 2), (3, 2, 2)]


def test_what_cannot_be_adapted_is_refused():
    conv = linen.Conv(8, (3,))
    with pytest.raises(UserError, match="only Flax's dense layers"):
        traced(conv, dropout=0.1, dropout_key=KEY)
    with pytest.raises(UserError, match="add up to 3 at most"):
        traced(conv, axes={"kernel": (3, 1)})
    with pytest.raises(UserError, match="'conv' matches no target"):
        traced(conv, axes={"conv": (2, 1)})
    with pytest.raises(UserError, match="under WeightNorm"):
        traced(linen.WeightNorm(linen.Dense(4), use_scale=False))
    with pytest.raises(UserError, match="linen or NNX module"):
        with_lora(conv.apply)
    layer = nnx.eval_shape(lambda: nnx.LinearGeneral(12, (8, 6), use_bias=False, rngs=nnx.Rngs(0)))
    with pytest.raises(UserError, match=r"\(1, 2\)"):
        jax.eval_shape(lambda x: with_lora(rapture(x, ["kernel"], KEY, rank=2, alpha=4)), layer)
