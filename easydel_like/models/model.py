"""The `model` of `model, params`: a config and a dtype, with no weights."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax.core import unfreeze
from jax.sharding import Mesh, NamedSharding
from jax.typing import ArrayLike, DTypeLike

from easydel_core.errors import UserError
from easydel_core.mesh import make_mesh
from easydel_core.precision import precision_for
from easydel_like.models.config import PretrainedConfig
from easydel_like.models.decoder import CausalLM
from easydel_like.models.parameters import declare, parameters_of, shardings_of
from easydel_like.models.tokens import Tokens


class ModelOutput(NamedTuple):
    logits: jax.Array


def without_root(params: Mapping[str, Any]) -> dict[str, Any]:
    """A plain nested dict, from one that may be frozen or under a "params" root."""
    return unfreeze(params.get("params", params))  # type: ignore[arg-type]


def run_module(module: CausalLM, params: Any, tokens: Tokens, cache: Any = None) -> Any:
    with precision_for(module.dtype):
        return module.apply({"params": params}, tokens, cache)


class LanguageModel:
    def __init__(
        self, config: PretrainedConfig, dtype: DTypeLike = jnp.float32, param_dtype: DTypeLike = jnp.float32
    ) -> None:
        config.architecture()
        self.config, self.dtype, self.param_dtype = config, jnp.dtype(dtype), jnp.dtype(param_dtype)

    @property
    def module(self) -> CausalLM:
        """The Flax module for the config as it is now."""
        return CausalLM(self.config.architecture(), self.config.execution, self.dtype)

    def mesh_of(self, params: Any) -> Mesh:
        """The mesh that `params` are on, or else the config's."""
        for leaf in jax.tree.leaves(params):
            if not isinstance(leaf, jax.core.Tracer) and isinstance(getattr(leaf, "sharding", None), NamedSharding):
                return leaf.sharding.mesh
        return make_mesh(self.config.axis_dims)

    def init_params(self, seed: int = 0, mesh: Mesh | None = None) -> dict[str, Any]:
        """Random weights, made in their shards."""
        arch = self.config.architecture()

        def create() -> Any:
            return jax.tree.map(lambda x: x.astype(self.param_dtype), nn.unbox(declare(arch, jax.random.key(seed))))

        places = shardings_of(jax.eval_shape(create), parameters_of(self.config), mesh or self.mesh_of(None))
        return jax.jit(create, out_shardings=places)()

    def __call__(
        self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None, *, params: Mapping[str, Any]
    ) -> ModelOutput:
        """Logits, [batch, length, vocabulary]. The mask is 0 on padding, on either side, or numbers packed examples."""
        ids = jnp.asarray(input_ids, jnp.int32)
        segments = jnp.ones_like(ids) if attention_mask is None else jnp.asarray(attention_mask, jnp.int32)
        if ids.ndim != 2 or segments.shape != ids.shape:
            raise UserError(f"input_ids {ids.shape} and attention_mask {segments.shape} must both be [batch, length].")
        params = without_root(params)
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((params, ids, segments))):
            return ModelOutput(_logits(self.module, params, ids, segments))
        self.check_input(np.asarray(ids), np.asarray(segments))
        with jax.set_mesh(self.mesh_of(params)):
            return ModelOutput(_jitted_logits(self.module, params, np.asarray(ids), np.asarray(segments)))

    def check_input(self, ids: np.ndarray, segments: np.ndarray, more_tokens: int = 0) -> None:
        """JAX clamps an index that is out of range, which would give wrong logits in silence."""
        arch = self.config.architecture()
        if ids.min() < 0 or ids.max() >= arch.vocab_size:
            raise UserError(f"Token ids run from {ids.min()} to {ids.max()}, but the vocabulary has {arch.vocab_size}.")
        for row in segments:
            runs = row[np.r_[True, row[1:] != row[:-1]]]
            if len(set(runs[runs != 0])) != np.count_nonzero(runs):
                raise UserError("attention_mask has a gap inside an example. Pad only at the start or the end.")
            longest = np.bincount(row)[1:].max(initial=0) + more_tokens
            if arch.learned_positions and longest > arch.learned_positions:
                raise UserError(f"{longest} tokens are more than the model's {arch.learned_positions} positions.")


def _logits(module: CausalLM, params: Any, ids: jax.Array, segments: jax.Array) -> jax.Array:
    with precision_for(module.dtype):
        return run_module(module, params, Tokens.of(ids, segments)).logits(module.arch.logit_soft_cap)


_jitted_logits = jax.jit(_logits, static_argnums=0)
