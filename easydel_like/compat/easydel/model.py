"""EasyDeL's pair of a model and its weights, from a checkpoint or from a config."""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import unflatten_dict
from jax.typing import ArrayLike, DTypeLike

from easydel_core.errors import UserError
from easydel_core.mesh import MESH_AXES, make_mesh
from easydel_like.compat.arguments import refuse_keywords
from easydel_like.console import note_no_effect
from easydel_like.hub.files import ModelFiles
from easydel_like.hub.loading import Form, load_weights
from easydel_like.hub.tensors import model_tensors
from easydel_like.hub.weights import StoredWeights, WeightSource
from easydel_like.models import execution
from easydel_like.models.config import WITHOUT_EFFECT, PretrainedConfig
from easydel_like.models.model import LanguageModel, ModelOutput
from easydel_like.models.overrides import with_whole_rope
from easydel_like.runtime import hosts

# Weights go straight into their shards, their shapes come from the config, and the dtype sets the
# precision.
NO_EFFECT = (
    "device",
    "device_map",
    "precision",
    "input_shape",
    "shard_fns",
    "auto_shard_params",
    "partition_rules",
    "torch_dtype",
    "low_cpu_mem_usage",
    "trust_remote_code",
    "use_safetensors",
    "bit_targeted_params",
    "verbose_params",
)
# Offered in place of a misspelt keyword.
HONOURED = ("dtype", "param_dtype", "sharding_axis_dims", "config_kwargs", "revision")
UNSUPPORTED = {
    "load_in_8bit": "Give it to TrainArguments, with a rapture_config.",
    "token": "Set HF_TOKEN, or run `hf auth login`.",
    "cache_dir": "Set HF_HOME.",
}


class EasyDelModelForCausalLM(LanguageModel):
    """One class for every family, which is built and called as EasyDeL's classes are."""

    def __init__(
        self,
        config: PretrainedConfig,
        dtype: DTypeLike = jnp.float32,
        param_dtype: DTypeLike = jnp.float32,
        *,
        seed: int = 0,
        _do_init: bool = True,
        **ignored: object,
    ) -> None:
        super().__init__(config, dtype, param_dtype)
        self._seed = seed
        self._do_init = _do_init
        _note_ignored(ignored, "The model")

    @cached_property
    def params(self) -> dict[str, Any]:
        """Random weights, made when first asked for."""
        if not self._do_init:
            raise UserError("This model holds no weights. Pass the params that came with it.")
        hosts.start_runtime()
        return self.init_params(self._seed)

    def __call__(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        *,
        params: Mapping[str, Any] | None = None,
        return_dict: bool = True,  # the output is a tuple with names, so it serves both ways
    ) -> ModelOutput:
        if params is None:
            params = self.params
        return super().__call__(input_ids, attention_mask, params=params)


class AutoEasyDelModelForCausalLM:
    """Makes a model and its weights, for EasyDeL's trainers or to call.

    Example:
      >>> model, params = AutoEasyDelModelForCausalLM.from_pretrained("my-model")
      >>> logits = model([[1, 2, 3]], params=params).logits
    """

    @staticmethod
    def from_pretrained(
        pretrained_model_name_or_path: str | os.PathLike[str],
        *,
        dtype: DTypeLike = jnp.float32,
        param_dtype: DTypeLike = jnp.float32,
        sharding_axis_dims: tuple[int, ...] = (1, -1, 1, 1),
        sharding_axis_names: tuple[str, ...] = MESH_AXES,
        backend: str | None = None,
        config_kwargs: Mapping[str, Any] | None = None,
        revision: str | None = None,
        **ignored: object,
    ) -> tuple[EasyDelModelForCausalLM, dict[str, Any]]:
        """Loads a Hugging Face model. Each host reads only its own devices' shards.

        Args:
          pretrained_model_name_or_path: A hub id or a folder.
          dtype: The dtype to compute in.
          param_dtype: The dtype to hold the weights in.
          sharding_axis_dims: The sizes of the mesh axes `(dp, fsdp, tp, sp)`. One may be -1.
          sharding_axis_names: The axes' names, which cannot be changed.
          backend: A platform, such as "tpu". It is an error if JAX runs on another.
          config_kwargs: Fields that replace those of the model's config.
          revision: The hub branch, tag or commit.
          **ignored: EasyDeL's other keywords, which are noted as having no effect or refused.

        Returns:
          The model, which holds no weights, and the weights.

        Example:
          >>> load = AutoEasyDelModelForCausalLM.from_pretrained
          >>> model, params = load("my-model", dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)
        """
        hosts.start_runtime()
        require_backend(backend)
        if tuple(sharding_axis_names) != MESH_AXES:
            raise UserError(
                f"sharding_axis_names is {sharding_axis_names}, but the axes are {MESH_AXES}. "
                "Remove it, and give their sizes in that order as sharding_axis_dims."
            )
        _note_ignored(ignored, "from_pretrained")
        files = hosts.together(ModelFiles(pretrained_model_name_or_path, revision).pinned)
        config = hosts.together(files.model_config).replace(axis_dims=sharding_axis_dims)
        config = configured(config, config_kwargs)
        config.origin = files.location, revision
        source: WeightSource = hosts.together(
            lambda: StoredWeights(config, model_tensors(files), files.name)
        )
        forms = dict.fromkeys(source.parameters, Form(jnp.dtype(param_dtype)))
        weights, _ = load_weights(source, forms, make_mesh(config.axis_dims))
        model = EasyDelModelForCausalLM(config, dtype, param_dtype, _do_init=False)
        return model, unflatten_dict(weights, sep="/")

    @staticmethod
    def from_config(
        config: PretrainedConfig,
        *,
        dtype: DTypeLike = jnp.float32,
        param_dtype: DTypeLike = jnp.float32,
        seed: int = 0,
        **ignored: Any,
    ) -> tuple[EasyDelModelForCausalLM, dict[str, Any]]:
        """Makes a model with random weights.

        Args:
          config: The model's configuration.
          dtype: The dtype to compute in.
          param_dtype: The dtype to hold the weights in.
          seed: The seed of the weights.
          **ignored: EasyDeL's other keywords, which are noted as having no effect or refused.

        Returns:
          The model, which holds no weights, and the weights.

        Example:
          >>> config = LlamaConfig(hidden_size=64, num_hidden_layers=2, vocab_size=99)
          >>> model, params = AutoEasyDelModelForCausalLM.from_config(config)
        """
        params = EasyDelModelForCausalLM(config, dtype, param_dtype, seed=seed, **ignored).params
        return EasyDelModelForCausalLM(config, dtype, param_dtype, _do_init=False), params


def configured(config: PretrainedConfig, changes: Mapping[str, Any] | None) -> PretrainedConfig:
    """Returns a copy with changes to its fields, or to how it runs."""
    fields = dict(changes or {})
    names = [
        name
        for name in fields
        if name in (*execution.FIELDS, "bits") or WITHOUT_EFFECT.fullmatch(name)
    ]
    settings = {name: fields.pop(name) for name in names}
    config = config.replace(**with_whole_rope(config, fields))
    config.add_basic_configurations(**settings)
    return config


def require_backend(backend: str | None) -> None:
    """Refuses a backend that is not the one JAX runs on."""
    if backend and backend != jax.default_backend():
        raise UserError(
            f"backend is {backend!r}, but JAX runs on {jax.default_backend()!r} here. "
            "Set backend=None, or choose the platform with JAX_PLATFORMS. "
            "A TPU needs `pip install 'jax[tpu]'`."
        )


def _note_ignored(keywords: Mapping[str, object], owner: str) -> None:
    valid = [*NO_EFFECT, *UNSUPPORTED, *HONOURED]
    valid += filter(WITHOUT_EFFECT.fullmatch, keywords)
    refuse_keywords(keywords, valid, UNSUPPORTED, owner)
    note_no_effect(name for name in keywords if name not in UNSUPPORTED)
