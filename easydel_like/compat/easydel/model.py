"""`model, params`, from a checkpoint or from a config."""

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
from easydel_like.config.axolotl import note_no_effect
from easydel_like.hub.files import ModelFiles
from easydel_like.hub.loading import Form, load_weights
from easydel_like.hub.tensors import model_tensors
from easydel_like.hub.weights import StoredWeights, WeightSource
from easydel_like.models import execution
from easydel_like.models.config import WITHOUT_EFFECT, PretrainedConfig
from easydel_like.models.model import LanguageModel, ModelOutput
from easydel_like.runtime import hosts

# Weights go straight into their shards, their shapes come from the config, and the dtype sets the precision.
NO_EFFECT = (
    "device", "device_map", "precision", "input_shape", "shard_fns", "auto_shard_params", "partition_rules",
    "torch_dtype", "low_cpu_mem_usage", "trust_remote_code", "use_safetensors", "bit_targeted_params", "verbose_params",
)  # fmt: skip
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
        **ignored: Any,
    ) -> None:
        super().__init__(config, dtype, param_dtype)
        self._seed, self._do_init = seed, _do_init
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
        return super().__call__(input_ids, attention_mask, params=self.params if params is None else params)


class AutoEasyDelModelForCausalLM:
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
        **ignored: Any,
    ) -> tuple[EasyDelModelForCausalLM, dict[str, Any]]:
        """A model with no weights, and its weights. Each host reads only its own devices' shards."""
        hosts.start_runtime()
        require_backend(backend)
        if tuple(sharding_axis_names) != MESH_AXES:
            raise UserError(f"sharding_axis_names is {sharding_axis_names}, but the axes are {MESH_AXES}. Remove it.")
        _note_ignored(ignored, "from_pretrained")
        files = ModelFiles(pretrained_model_name_or_path, revision)
        config = configured(hosts.together(files.model_config).replace(axis_dims=sharding_axis_dims), config_kwargs)
        config.origin = files.location, revision
        source: WeightSource = hosts.together(lambda: StoredWeights(config, model_tensors(files), files.name))
        forms = dict.fromkeys(source.parameters, Form(jnp.dtype(param_dtype)))
        weights, _ = load_weights(source, forms, make_mesh(config.axis_dims))
        return EasyDelModelForCausalLM(config, dtype, param_dtype, _do_init=False), unflatten_dict(weights, sep="/")

    @staticmethod
    def from_config(config: PretrainedConfig, **options: Any) -> tuple[EasyDelModelForCausalLM, dict[str, Any]]:
        """The same with random weights. `options` are `dtype`, `param_dtype` and `seed`."""
        params = EasyDelModelForCausalLM(config, **options).params
        kept = {name: options[name] for name in ("dtype", "param_dtype") if name in options}
        return EasyDelModelForCausalLM(config, **kept, _do_init=False), params


def configured(config: PretrainedConfig, changes: Mapping[str, Any] | None) -> PretrainedConfig:
    """A copy with changes to its fields, or to how it runs."""
    fields = dict(changes or {})
    names = [name for name in fields if name in (*execution.FIELDS, "bits") or WITHOUT_EFFECT.fullmatch(name)]
    settings = {name: fields.pop(name) for name in names}
    config = config.replace(**fields)
    config.add_basic_configurations(**settings)
    return config


def require_backend(backend: str | None) -> None:
    if backend and backend != jax.default_backend():
        raise UserError(
            f"backend is {backend!r}, but JAX runs on {jax.default_backend()!r} here. Set backend=None, or choose "
            "the platform with JAX_PLATFORMS. A TPU needs `pip install 'jax[tpu]'`."
        )


def _note_ignored(keywords: Mapping[str, Any], owner: str) -> None:
    valid = [*NO_EFFECT, *UNSUPPORTED, "dtype", "param_dtype", "sharding_axis_dims", "config_kwargs", "revision"]
    valid += filter(WITHOUT_EFFECT.fullmatch, keywords)
    refuse_keywords(keywords, valid, UNSUPPORTED, owner)
    if names := [name for name in keywords if name not in UNSUPPORTED]:
        note_no_effect(names)
