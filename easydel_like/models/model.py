"""The `model` of `model, params`: a config and a dtype, with no weights."""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax.core import unfreeze
from jax.sharding import Mesh, NamedSharding
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int, PyTree

from easydel_core.errors import UserError
from easydel_core.mesh import make_mesh
from easydel_core.precision import precision_for
from easydel_like.models.cache import Cache
from easydel_like.models.config import PretrainedConfig
from easydel_like.models.decoder import CausalLM, Output
from easydel_like.models.initialization import random_params
from easydel_like.models.parameters import parameters_of, shardings_of
from easydel_like.models.scoring import architecture_of
from easydel_like.models.tokens import Tokens


class ModelOutput(NamedTuple):
    """What calling a model returns."""

    logits: Float[Array, "batch length vocabulary"]


def without_root(params: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a plain nested dict, from one that may be frozen or under a "params" root."""
    return unfreeze(params.get("params", params))  # type: ignore[arg-type]


def run_module(
    module: CausalLM, params: PyTree, tokens: Tokens, cache: Cache | None = None
) -> Output:
    """Applies the decoder, with matmuls at the full precision of its dtype."""
    with precision_for(module.dtype):
        return cast(Output, module.apply({"params": params}, tokens, cache))


class LanguageModel:
    """A causal language model. It holds no weights: they are passed to each call.

    Args:
        config: The model's config, of any family.
        dtype: The dtype in which it computes.
        param_dtype: The dtype of the weights that `init_params` makes.

    Example:
        >>> model = LanguageModel(LlamaConfig(hidden_size=64, num_hidden_layers=2, vocab_size=99))
        >>> model([[1, 2, 3]], params=model.init_params()).logits.shape
        (1, 3, 99)
    """

    def __init__(
        self,
        config: PretrainedConfig,
        dtype: DTypeLike = jnp.float32,
        param_dtype: DTypeLike = jnp.float32,
    ) -> None:
        config.architecture()  # refuses what is not supported, before any weight is read
        self.config = config
        self.dtype = jnp.dtype(dtype)
        self.param_dtype = jnp.dtype(param_dtype)

    @property
    def module(self) -> CausalLM:
        """The Flax module for the config as it is now."""
        return CausalLM(architecture_of(self.config), self.config.execution, self.dtype)

    def mesh_of(self, params: PyTree) -> Mesh:
        """Returns the mesh that `params` are on, or else the config's."""
        for leaf in jax.tree.leaves(params):
            if isinstance(leaf, jax.core.Tracer):
                continue
            if isinstance(getattr(leaf, "sharding", None), NamedSharding):
                return leaf.sharding.mesh
        return make_mesh(self.config.axis_dims)

    def init_params(self, seed: int = 0, mesh: Mesh | None = None) -> dict[str, Any]:
        """Makes random weights, each in its shards.

        Args:
            seed: Decides their values, whatever the mesh.
            mesh: Where they go. By default it is the one that the config's `axis_dims` give.

        Returns:
            The parameter tree, as a nested dict.
        """
        parameters = parameters_of(self.config)

        def create() -> dict[str, Any]:
            return random_params(parameters.values(), jax.random.key(seed), self.param_dtype)

        shardings = shardings_of(jax.eval_shape(create), parameters, mesh or self.mesh_of(None))
        return jax.jit(create, out_shardings=shardings)()

    def __call__(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        *,
        params: Mapping[str, Any],
    ) -> ModelOutput:
        """Computes the logits.

        Args:
            input_ids: Token ids, [batch, length].
            attention_mask: 0 on padding, on either side. Other values number packed examples.
            params: The parameter tree.

        Returns:
            An output whose `logits` are float32, [batch, length, vocabulary].
        """
        ids = jnp.asarray(input_ids, jnp.int32)
        if attention_mask is None:
            segments = jnp.ones_like(ids)
        else:
            segments = jnp.asarray(attention_mask, jnp.int32)
        if ids.ndim != 2 or segments.shape != ids.shape:
            raise UserError(
                f"input_ids {ids.shape} and attention_mask {segments.shape} "
                "must both be [batch, length]."
            )
        params = without_root(params)
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((params, ids, segments))):
            return ModelOutput(_logits(self.module, params, ids, segments))
        on_host = (np.asarray(ids), np.asarray(segments))
        self.check_input(*on_host)
        with jax.set_mesh(self.mesh_of(params)):
            return ModelOutput(_jitted_logits(self.module, params, *on_host))

    def check_input(self, ids: np.ndarray, segments: np.ndarray, more_tokens: int = 0) -> None:
        """Refuses input that would give wrong logits in silence, since JAX clamps a bad index.

        Args:
            ids: Token ids, [batch, length].
            segments: The attention mask.
            more_tokens: How many tokens generation will add to each row.
        """
        arch = self.config.architecture()
        if ids.min() < 0 or ids.max() >= arch.vocab_size:
            raise UserError(
                f"Token ids run from {ids.min()} to {ids.max()}, "
                f"but the vocabulary has {arch.vocab_size}."
            )
        for row in segments:
            runs = row[np.r_[True, row[1:] != row[:-1]]]
            if len(set(runs[runs != 0])) != np.count_nonzero(runs):
                raise UserError(
                    "attention_mask has a gap inside an example. Pad only at the start or the end."
                )
            longest = np.bincount(row)[1:].max(initial=0) + more_tokens
            if arch.learned_positions and longest > arch.learned_positions:
                raise UserError(
                    f"{longest} tokens are more than the model's "
                    f"{arch.learned_positions} positions."
                )


def _logits(
    module: CausalLM,
    params: PyTree,
    ids: Int[Array, "batch length"],
    segments: Int[Array, "batch length"],
) -> Float[Array, "batch length vocabulary"]:
    output = run_module(module, params, Tokens.of(ids, segments))
    with precision_for(module.dtype):
        return output.logits(module.arch.logit_soft_cap)


_jitted_logits = jax.jit(_logits, static_argnums=0)
