import jax
import jax.numpy as jnp
import numpy as np
import pytest

from easydel_core import make_mesh
from easydel_like import LanguageModel, UserError
from easydel_like.models.model import run_module
from easydel_like.models.tokens import Tokens
from support import model_config

IDS = np.random.default_rng(0).integers(256, size=(2, 22))


def built(family="llama", sizes=(1, 1, 1, 1), **changes):
    model = LanguageModel(model_config(family, initializer_range=0.2, **changes))
    return model, model.init_params(mesh=make_mesh(sizes, jax.devices()[: np.prod(sizes)]))


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_packed_and_padded_examples_get_the_logits_that_they_have_alone(family):
    model, params = built(family)
    mask = np.array([[1] * 11 + [2] * 11, [0] * 5 + [1] * 11 + [0] * 6])
    together = model(IDS, mask, params=params).logits
    alone = model(np.stack([IDS[0, 11:], IDS[1, 5:16]]), params=params).logits
    np.testing.assert_allclose(np.stack([together[0, 11:], together[1, 5:16]]), alone, atol=2e-5)


def test_shapes_that_divide_nothing_work_on_a_mesh():
    odd = {"hidden_size": 36, "num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 257}
    logits = [
        model(IDS[:1, :21], params=params).logits
        for model, params in (built(**odd), built(sizes=(1, 2, 2, 2), **odd))
    ]
    np.testing.assert_allclose(*logits, atol=2e-5)


@pytest.mark.parametrize(
    ("family", "sizes", "chunk"), [("llama", (1, 1, 1, 1), 5), ("mixtral", (1, 2, 1, 2), 4)]
)
def test_a_scanned_mlp_gives_the_same_logits(family, sizes, chunk):
    model, params = built(family, sizes)
    whole = model(IDS, params=params).logits
    model.config.add_basic_configurations(use_scan_mlp=True, scan_mlp_chunk_size=chunk)
    np.testing.assert_allclose(model(IDS, params=params).logits, whole, atol=2e-5)


def test_a_scanned_mlp_needs_less_memory_on_long_rows():
    def temporary_bytes(**settings):
        model = LanguageModel(model_config(intermediate_size=2048).replace(**settings))
        ids = jnp.ones((1, 4096), jnp.int32)
        loss = jax.grad(
            lambda params: run_module(model.module, params, Tokens.of(ids, ids)).hidden.sum()
        )
        shapes = jax.eval_shape(
            lambda: model.init_params(mesh=make_mesh(devices=jax.devices()[:1]))
        )
        return jax.jit(loss).lower(shapes).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(use_scan_mlp=True, scan_mlp_chunk_size=256) < temporary_bytes() / 3


def test_dropout_follows_the_seeds_and_is_off_without_them():
    model, params = built("gpt2")
    hidden = jax.jit(
        lambda seeds: (
            run_module(model.module, params, Tokens.of(IDS, np.ones_like(IDS), seeds)).hidden
        )
    )
    seeds = jnp.arange(IDS.size).reshape(IDS.shape)
    np.testing.assert_array_equal(hidden(seeds), hidden(seeds))
    assert not np.allclose(hidden(seeds), hidden(seeds + 99), atol=0.01)
    assert not np.allclose(hidden(seeds), hidden(None), atol=0.01)


def test_input_that_would_give_wrong_logits_is_refused():
    model, params = built("gpt2", n_positions=8)
    for arguments, cause in [
        (([[999]],), "vocabulary"),
        (([[1, 2, 3]], [[1, 0, 1]]), "gap"),
        ((IDS,), "positions"),
    ]:
        with pytest.raises(UserError, match=cause):
            model(*arguments, params=params)
