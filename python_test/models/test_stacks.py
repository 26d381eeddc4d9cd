"""How layers are described, grouped and looped over. Nothing here compiles a model."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict
from hypothesis import given
from hypothesis import strategies as st

from easydel_like import (
    Architecture,
    Attention,
    Block,
    FeedForward,
    LanguageModel,
    Mlp,
    Role,
    UserError,
)
from easydel_like.models.architecture import allows_reordering, mixing_flops, stacks_of
from easydel_like.models.decoder import declared_parameters
from easydel_like.models.model import run_module
from easydel_like.models.parameters import parameters_of
from easydel_like.models.stacks import Repeat, group_into_stacks, schedule_of
from easydel_like.models.tokens import Tokens
from models.hybrid import WINDOW, HybridConfig
from support import FAMILIES, SMALL, model_config

LLAMA = Architecture(99, 16, layers=2, heads=2, kv_heads=2, head_dim=8, mlp_size=24)


def hybrid(pattern):
    return HybridConfig(**SMALL, pattern=pattern)


def scheduled(pattern):
    """Returns the letters that the schedule compiles, and those that it runs."""
    stacks = group_into_stacks([Block(None, Mlp(ord(letter))) for letter in pattern])
    letters = {stack.name: chr(stack.block.feed_forward.size) for stack in stacks}

    def spelt(step, unrolled):
        if not isinstance(step, Repeat):
            return letters[step]
        body = "".join(spelt(inner, unrolled) for inner in step.body)
        return body * step.times if unrolled else body

    whole = Repeat(1, schedule_of(stacks))
    return spelt(whole, unrolled=False), spelt(whole, unrolled=True)


@given(st.text("abc", min_size=1, max_size=30))
def test_a_schedule_runs_every_layer_in_order(pattern):
    assert scheduled(pattern)[1] == pattern


@pytest.mark.parametrize(
    ("pattern", "most"),
    [
        ("a" * 126, 1),
        ("aaab" * 16, 2),
        ("aaaaab" * 10 + "aa", 3),
        ("aaa" + "b" * 58, 2),
        ("MEMEM*E" * 5 + "MEMEMEM*E" + "ME" * 4, 12),
    ],
)
def test_few_layers_are_compiled(pattern, most):
    compiled, run = scheduled(pattern)
    assert run == pattern
    assert len(compiled) <= most


@pytest.mark.parametrize("family", FAMILIES)
def test_layers_that_differ_only_in_values_are_one_stack(family):
    assert [stack.name for stack in stacks_of(model_config(family).architecture())] == ["layers"]


def test_replacing_a_flat_field_changes_the_blocks_unless_they_were_given():
    deeper = dataclasses.replace(LLAMA, layers=3, window=5, sliding=(True, False, True))
    assert [block.mixer.window for block in deeper.blocks] == [5, None, 5]
    own = dataclasses.replace(LLAMA, blocks=[LLAMA.blocks[0], Block(None, Mlp(7))])
    assert dataclasses.replace(own, vocab_size=5).blocks[1] == Block(None, Mlp(7))


def test_a_weight_declares_its_layers_role_and_stored_name():
    parameters = parameters_of(hybrid("CAESCE"))
    query = parameters["model/layers_1/self_attn/q_proj/kernel"]
    assert (query.layers, query.place(3), query.role) == ([1, 3], 1, Role.PROJECTION)
    assert parameters["model/layers_2/mlp/gate/kernel"].role is Role.ROUTER
    assert parameters["model/layers/conv/A_log"].name(4) == "model.layers.4.mixer.A_log"
    assert parameters["model/layers/conv/conv1d/weight"].stored_piece_shape == (32, 1, 3)
    assert [path for path, p in parameters.items() if not p.trained] == ["model/layers/conv/offset"]


def test_each_mixer_counts_its_own_flops_and_says_whether_tokens_may_move():
    per_key = 4 * 4 * 8
    flops = mixing_flops(hybrid("CASE").architecture(), jnp.array([0.0, 2.0, 10.0]))
    np.testing.assert_array_equal(flops, [0, 100 + 4 * per_key, 100 + (10 + WINDOW) * per_key])
    assert allows_reordering(hybrid("ASE").architecture())
    assert not allows_reordering(hybrid("AC").architecture())


class Unfrozen(FeedForward):
    def __call__(self, scope, x):
        return x, None


@dataclasses.dataclass(frozen=True)
class Secretive(Attention):
    shares = ()


@dataclasses.dataclass(frozen=True)
class Unpaired(FeedForward):
    def __call__(self, scope, x):
        return x


@dataclasses.dataclass(frozen=True)
class OddAxis(FeedForward):
    def __call__(self, scope, x):
        return scope.linear("up_proj", x, x.shape[-1], axes=("embed", "hidden")), None


@dataclasses.dataclass(frozen=True)
class KeylessInit(FeedForward):
    def __call__(self, scope, x):
        return x * scope.weight("gain", x.shape[-1:], init=np.ones), None


@pytest.mark.parametrize(
    ("blocks", "cause"),
    [
        (LLAMA.blocks[:1], "blocks has 1 entries"),
        ([Block(None, Unfrozen())] * 2, "Unfrozen must be .*frozen=True"),
        ([Block(Secretive(2, 2, 8, shared_as="keys"), None)] * 2, "keys.*shares"),
        ([Block(None, Unpaired())] * 2, "Unpaired must return a pair"),
        ([Block(None, OddAxis())] * 2, "up_proj/kernel has the axis 'hidden'. Use None or"),
        ([Block(None, KeylessInit())] * 2, "gain has an init that.*initializers.ones"),
    ],
)
def test_a_description_that_cannot_work_is_refused(blocks, cause):
    with pytest.raises(UserError, match=cause):
        declared_parameters(dataclasses.replace(LLAMA, blocks=blocks))


def backward_pass(pattern):
    """Returns the program for the gradient of every weight but the embeddings and MLPs."""
    model = LanguageModel(hybrid(pattern).replace(attn_mechanism="vanilla"))
    ids = jnp.ones((1, 6), jnp.int32)
    shapes = {p.path: jnp.zeros(p.shape) for p in parameters_of(model.config).values()}

    def loss(trained, frozen):
        params = unflatten_dict(trained | frozen, sep="/")
        return run_module(model.module, params, Tokens.of(ids, ids)).hidden.sum()

    frozen = {path: x for path, x in shapes.items() if "mlp" in path or "embed" in path}
    trained = {path: x for path, x in shapes.items() if path not in frozen}
    return jax.jit(jax.grad(loss)).lower(trained, frozen).as_text()


def test_the_program_is_flat_in_depth_and_copies_no_stack():
    shallow = backward_pass("CCCA" * 2 + "C")
    deep = backward_pass("CCCA" * 7 + "C")
    assert len(deep.splitlines()) == len(shallow.splitlines())
    # Of the 22 convolution layers, `out_proj` is trained and `up_proj` is frozen.
    for matrix in ("32x32", "32x48"):
        assert f"<22x{matrix}xf32>" in deep
        assert not re.search(rf"stablehlo\.(add|slice|concatenate) .*<22x{matrix}xf32>", deep)
        assert not re.search(rf"<(7x3x|[37]x22x|7x3x22x){matrix}xf32>", deep)
