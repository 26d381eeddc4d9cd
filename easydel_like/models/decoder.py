"""The one decoder: embeddings, the layers, a norm and the head."""

import dataclasses
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from easydel_core.experts import RouterLoad
from easydel_core.kernels.common import capped
from easydel_core.lora import Weight
from easydel_core.noise import neftune
from easydel_core.projection import as_one_matmul, lookup
from easydel_core.token_rows import TrainableTokens
from easydel_like.models.architecture import Architecture, stacks_of
from easydel_like.models.cache import Cache, empty_cache
from easydel_like.models.declaration import Parameter, Role
from easydel_like.models.execution import Execution
from easydel_like.models.initialization import random_params
from easydel_like.models.layer_loop import run_layers
from easydel_like.models.scope import Hidden, Scope
from easydel_like.models.tokens import Tokens
from easydel_like.models.towers.tower import Seen


class Output(NamedTuple):
    """The decoder's result. The logits stay as two factors, for a loss that never forms them."""

    hidden: Hidden
    head: Float[Array, "vocabulary width"]
    load: RouterLoad | None
    cache: Cache | None

    def logits(self, soft_cap: float | None) -> Float[Array, "*tokens vocabulary"]:
        head = self.head.astype(self.hidden.dtype)
        logits = jnp.einsum("...d,vd->...v", self.hidden, head, preferred_element_type=jnp.float32)
        return capped(logits, soft_cap)


class CausalLM(nn.Module):
    """The decoder as a Flax module. It computes in `dtype`."""

    arch: Architecture
    execution: Execution
    dtype: DTypeLike

    @nn.compact
    def __call__(self, tokens: Tokens, cache: Cache | None = None) -> Output:
        if self.is_initializing():
            drawn = random_params(declared_parameters(self.arch), self.make_rng("params"))
            for name, subtree in drawn.items():
                self.put_variable("params", name, subtree)
        params = self.variables["params"]
        scope = Scope(tokens, self.execution, _params=params, _is_generating=cache is not None)
        return _decode(self.arch, scope, self.dtype, cache)

    @nn.nowrap
    def init_cache(self, batch: int, capacity: int) -> Cache:
        """Returns an empty cache for `batch` rows of up to `capacity` tokens."""
        return empty_cache(stacks_of(self.arch), batch, capacity, self.arch.hidden_size, self.dtype)


@cache
def declared_parameters(arch: Architecture) -> tuple[Parameter, ...]:
    """Returns what the decoder declares when it is traced on one token, in the tree's order."""
    declared: dict[str, Parameter] = {}

    def trace() -> None:
        one = jnp.ones((1, 1), jnp.int32)
        execution = Execution(kernels="xla", attn_mechanism="vanilla")
        tokens = Tokens.of(one, one)
        if arch.tower:
            tokens = arch.tower.with_blank_image(tokens)
        scope = Scope(tokens, execution, _declared=declared, _init_std=arch.init_std)
        _decode(arch, scope, jnp.float32, None)

    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jax.eval_shape(trace)
    return tuple(sorted(declared.values(), key=lambda parameter: parameter.path.split("/")))


def _decode(arch: Architecture, root: Scope, dtype: DTypeLike, cache: Cache | None) -> Output:
    images = None
    if arch.tower and root.tokens.patches is not None:
        images = arch.tower(root, arch.hidden_size, dtype)
        ids = jnp.where(images.is_image, arch.padding_id or 0, root.tokens.ids)
        root = dataclasses.replace(root, tokens=root.tokens._replace(ids=ids, patches=None))
    model = root.child("model", own_seeds=False)
    table = model.table("embed_tokens", arch.vocab_size, arch.hidden_size)
    x = _embed(arch, model, table, dtype, images)
    x, cache, load = run_layers(model, stacks_of(arch), x, cache)
    x = (arch.final_norm or arch.default_norm)(model, "norm", x)
    if arch.logit_scale != 1:
        x *= arch.logit_scale

    if arch.gives_score:
        score = root.kernel("score", (arch.hidden_size, 1), (None, None), role=Role.HEAD)
        return Output(x, score.T, load, cache)
    if not arch.tied:
        shape = (arch.hidden_size, arch.vocab_size)
        head = root.kernel("lm_head", shape, ("embed", "vocab"), role=Role.HEAD)
        x, head = as_one_matmul(x, head, root.seeds("lm_head"))
        return Output(x, head.T, load, cache)
    if isinstance(table, TrainableTokens):
        x, table = table.as_head(x)
    return Output(x, table, load, cache)


def _embed(
    arch: Architecture, model: Scope, table: Weight, dtype: DTypeLike, images: Seen | None
) -> Hidden:
    x = lookup(table, model.tokens.ids, dtype, arch.padding_id)
    x *= jnp.asarray(arch.embedding_scale, dtype)
    if arch.embedding_noise:
        x = neftune(x, model.seeds("neftune"), model.tokens.example_length, arch.embedding_noise)
    if images is not None:
        x = jnp.where(images.is_image[..., None], images.embeddings, x)
    if arch.learned_positions:
        positions = model.table("embed_positions", arch.learned_positions, arch.hidden_size)
        x += lookup(positions, model.tokens.position, dtype)
    x = model.dropout("embeddings", x, arch.embedding_dropout)
    return x if arch.after_embedding is None else arch.after_embedding(model, x)
