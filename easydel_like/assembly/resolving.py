"""From a run configuration and a base model's config to a `ModelSpec`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from easydel_core.errors import UserError
from easydel_core.mesh import make_mesh, round_up
from easydel_like.assembly.expert_traffic import expert_traffic
from easydel_like.assembly.recipe import recipe_text, sparse_layers
from easydel_like.assembly.spec import ModelSpec
from easydel_like.config import RunConfig
from easydel_like.config.resolved import ResolvedConfig
from easydel_like.config.schema import AdapterKeys
from easydel_like.console import log, note_no_effect
from easydel_like.hub.files import ModelFiles
from easydel_like.hub.multimodal import keys_in_text_names
from easydel_like.hub.peft import StoredAdapter
from easydel_like.models import execution
from easydel_like.models.adapter import (
    Adaptation,
    choose_modules,
    how_to_reach_experts,
    reaches_experts,
    targets_all_linear,
    untied_parameters,
)
from easydel_like.models.architecture import kernels_of
from easydel_like.models.config import PretrainedConfig
from easydel_like.models.declaration import Role
from easydel_like.models.freezing import limit_adapter, unfreeze
from easydel_like.models.model import LanguageModel
from easydel_like.models.parameters import EMBEDDINGS, HEAD, parameters_of
from easydel_like.models.peft_names import is_forbidden
from easydel_like.models.scoring import as_reward_model

TABLES = (EMBEDDINGS, HEAD)


class Resolution(NamedTuple):
    config: ResolvedConfig
    spec: ModelSpec


def resolve(
    config: RunConfig,
    base: PretrainedConfig,
    devices: Sequence[jax.Device] | None = None,
    *,
    grown_vocabulary: int | None = None,
) -> Resolution:
    """Lays a model out on the devices as a configuration asks.

    Args:
      config: It may leave a mesh axis at -1, but no key at `auto` that needs a search.
      base: The base model's config, with any overrides. It is not changed.
      devices: By default, all of them.
      grown_vocabulary: The tokenizer's length, if the run adds tokens.
    """
    assert config.sharding_array != "auto"
    mesh = make_mesh(config.sharding_array, devices)
    recipe = config.recipe and recipe_text(config.recipe)
    config = config.replace(sharding_array=mesh.devices.shape, recipe=recipe)
    is_bf16 = computes_in_bf16(config, mesh.devices.flat[0].platform)
    dtype = jnp.dtype(jnp.bfloat16 if is_bf16 else jnp.float32)
    model = _with_execution(base, config, dtype)
    model = model.replace(embedding_noise=config.neftune_noise_alpha, layer_groups=())

    model_rows = [model.vocab_size, grown_vocabulary or 0]
    gives_score = config.reward_model or base.is_reward_model
    if config.lora_model_dir:
        start = StoredAdapter(ModelFiles(config.lora_model_dir))
        keys = start.keys_for(base)
        if config.peft_trainable_token_indices == [] and not keys["peft_trainable_token_indices"]:
            keys = keys | {"peft_trainable_token_indices": []}  # the user's wish to train none
        config = config.replace(**keys, unfrozen_parameters=[])
        model_rows.append(start.vocab_size(base))
        if gives_score and not start.is_for_reward_model:
            raise UserError(
                f"{start.name} is an adapter for generation, and has no score head. Merge it with "
                "`easydel-like export --merge`, and use the result as base_model."
            )
        gives_score = start.is_for_reward_model
    if gives_score:
        model = as_reward_model(model)
        if config.adapter and "score" not in config.lora_modules_to_save:
            config = config.replace(lora_modules_to_save=[*config.lora_modules_to_save, "score"])
    config = config.replace(**keys_in_text_names(config, base))
    vocab_size = max(model_rows)
    if config.resize_token_embeddings_to_32x and vocab_size % 32:
        if config.adapter and (config.lora_model_dir or not grown_vocabulary):
            note_no_effect(["resize_token_embeddings_to_32x (the adapter adds no tokens)"])
        else:
            vocab_size = round_up(vocab_size, 32)
    if vocab_size > model.vocab_size:
        model = model.replace(vocab_size=vocab_size)

    adaptation = None
    unfrozen = None
    if config.adapter:
        if grown_vocabulary:
            config = _training_new_tokens(config, model)
        model, adaptation = _adapted(config, model)
    elif config.unfrozen_parameters:
        model, unfrozen = unfreeze(config.unfrozen_parameters, model)
        if grown_vocabulary and EMBEDDINGS not in unfrozen:
            log.warning(
                "The run adds tokens, but unfrozen_parameters leaves the embeddings frozen."
            )

    sparse = sparse_layers(recipe, parameters_of(model)) if recipe else {}
    spec = ModelSpec(
        LanguageModel(model, dtype, config.param_dtype),
        mesh,
        config.quantization_bits,
        _adapter_keys(config),
        adaptation,
        config.seed,
        sparse,
        config.int8_matmul,
        unfrozen,
        config.freeze_mm_modules,
    )
    _check(config, spec)
    return Resolution(ResolvedConfig.of(config), spec)


def with_tokens(spec: ModelSpec, config: RunConfig) -> ModelSpec:
    """Returns `spec` with the trainable tokens of `config`, which is otherwise its own."""
    assert spec.adaptation is not None
    model = spec.model.config
    tokens = choose_modules(config, model, strict=False).tokens
    adaptation = dataclasses.replace(spec.adaptation, tokens=tokens)
    if model.tie_word_embeddings and tokens:
        adaptation = _with_tied_tokens(adaptation)
    return dataclasses.replace(spec, adapter_keys=_adapter_keys(config), adaptation=adaptation)


def _adapter_keys(config: RunConfig) -> AdapterKeys:
    return AdapterKeys(**config.model_dump(include=set(AdapterKeys.model_fields)))


def computes_in_bf16(config: RunConfig, platform: str) -> bool:
    return platform != "cpu" if config.bf16 == "auto" else config.bf16


def without_master_weights(config: RunConfig) -> RunConfig:
    """Holds a whole model in bfloat16 where it computes in bfloat16 and nothing is trained."""
    if computes_in_bf16(config, jax.default_backend()) and not config.adapter:
        return config.replace(param_dtype="bfloat16")
    return config


def _with_execution(
    base: PretrainedConfig, config: RunConfig, dtype: jnp.dtype
) -> PretrainedConfig:
    settings = {key: getattr(config, key) for key in execution.FIELDS if key != "axis_dims"}
    if misplaced := sorted(config.overrides_of_model_config.keys() & settings.keys()):
        raise UserError(
            f"{misplaced[0]} is a key of its own. Move it out of overrides_of_model_config."
        )
    settings["expert_parallel"] = _is_expert_parallel(base, config, dtype)
    return base.replace(axis_dims=config.sharding_array, **settings)


def _is_expert_parallel(base: PretrainedConfig, config: RunConfig, dtype: jnp.dtype) -> bool:
    traffic = expert_traffic(config, parameters_of(base).values(), dtype.itemsize)
    if config.expert_parallel == "auto":
        return traffic.exchanged < traffic.gathered
    if config.expert_parallel and not 0 < traffic.exchanged < math.inf:
        note_no_effect(["expert_parallel (it needs experts that fsdp or sp divides)"])
        return False
    return config.expert_parallel


def _check(config: RunConfig, spec: ModelSpec) -> None:
    arch = spec.arch
    if arch.learned_positions and config.sequence_len > arch.learned_positions:
        raise UserError(
            f"sequence_len is {config.sequence_len}, but the model has {arch.learned_positions} "
            "positions."
        )
    with jax.set_mesh(spec.mesh):  # refuses block sizes that the mesh's kernels cannot take
        kernels_of(arch, spec.model.config.execution)
    adaptation = spec.adaptation
    in_tower = (path for path, parameter in spec.parameters.items() if parameter.is_in_tower)
    if config.freeze_mm_modules and adaptation and any(map(adaptation.trains, in_tower)):
        raise UserError("The adapter names the tower, which freeze_mm_modules freezes. Remove one.")
    if (
        adaptation
        and spec.sparse
        and any(spec.parameters[x].experts for x in adaptation.by_parameter)
    ):
        raise UserError(
            "A recipe does not go with an adapter on the experts, whose update cannot be masked. "
            "Remove one of recipe and lora_target_parameters."
        )
    adapts_embeddings = adaptation and EMBEDDINGS in {*adaptation.ranks, *adaptation.tokens}
    if adapts_embeddings and EMBEDDINGS in spec.sparse:
        raise UserError(
            "The recipe targets the embeddings, which have an adapter. Leave them out of one of "
            "the two."
        )


def _training_new_tokens(config: RunConfig, model: PretrainedConfig) -> RunConfig:
    """Adds the embeddings and the head to what an adapter trains whole."""
    if config.peft_trainable_token_indices and not config.lora_model_dir:
        raise UserError(
            "The run adds tokens, so it trains the whole embeddings. Remove "
            "peft_trainable_token_indices."
        )
    parameters = untied_parameters(model)
    whole = choose_modules(config, model, strict=not config.lora_model_dir).whole
    frozen = [parameters[path] for path in TABLES if path in parameters and path not in whole]
    absent = [table.module(None).rpartition(".")[2] for table in frozen]
    if not absent:
        return config
    names = " and ".join(absent)
    if config.lora_model_dir:
        raise UserError(
            f"New tokens need {names} trained, which lora_model_dir's adapter does not do."
        )
    log.info("The run adds tokens, so it also trains and saves %s.", names)
    return config.replace(
        lora_modules_to_save=[*config.lora_modules_to_save, *absent],
        peft_ensure_weight_tying=model.tie_word_embeddings,
    )


def _adapted(config: RunConfig, model: PretrainedConfig) -> tuple[PretrainedConfig, Adaptation]:
    """Chooses the adapter's modules. As in PEFT, one that changes a tied table unties the model."""
    adaptation = choose_modules(config, model, strict=not config.lora_model_dir)
    if config.unfrozen_parameters:
        adaptation = limit_adapter(config.unfrozen_parameters, model, adaptation)
    _say_what_is_left_out(config, model, adaptation)
    if not model.tie_word_embeddings or not any(map(adaptation.trains, TABLES)):
        return model, adaptation
    if adaptation.tokens:
        return model, _with_tied_tokens(adaptation)
    if not config.peft_ensure_weight_tying:
        log.info(
            "The adapter changes the tied embeddings or head, so the two are held apart, as in "
            "PEFT."
        )
        return model.replace(tie_word_embeddings=False), adaptation
    if any(path in adaptation.ranks for path in TABLES):
        raise UserError(
            "ensure_weight_tying is not supported for LoRA on the embeddings or head. Use "
            "modules_to_save."
        )
    return model, dataclasses.replace(adaptation, whole=(adaptation.whole | {EMBEDDINGS}) - {HEAD})


def _say_what_is_left_out(
    config: RunConfig, model: PretrainedConfig, adaptation: Adaptation
) -> None:
    """Logs where the adapter's targets mean less, or more, than they seem to."""
    parameters = parameters_of(model)
    experts = [parameter for parameter in parameters.values() if parameter.role is Role.EXPERT]
    seems_to_reach = targets_all_linear(config) or reaches_experts(
        config.lora_target_modules, experts
    )
    if experts and seems_to_reach and not any(adaptation.trains(x.path) for x in experts):
        log.info("The routed experts stay frozen. %s", how_to_reach_experts(parameters))
    has_limits = config.peft_layers_to_transform is not None or config.lora_exclude_modules
    if adaptation.by_parameter and has_limits:
        log.info(
            "As in PEFT, peft_layers_to_transform and lora_exclude_modules do not limit "
            "lora_target_parameters. To choose layers there, give whole names."
        )
    for parameter in parameters.values():
        module = parameter.module(parameter.layers[0])
        is_left_out = is_forbidden(module, model) and parameter.path not in adaptation.ranks
        if is_left_out and targets_all_linear(config):
            name = module.rpartition(".")[2]
            log.info("%s stays frozen, since PEFT would not load this model's adapter on it.", name)


def _with_tied_tokens(adaptation: Adaptation) -> Adaptation:
    """Keeps one list of trained tokens, whose vectors serve the embeddings and the tied head."""
    ids = adaptation.tokens.get(EMBEDDINGS)
    changes_head = HEAD in adaptation.ranks or HEAD in adaptation.whole
    if ids is None or adaptation.tokens.get(HEAD, ids) != ids or changes_head:
        raise UserError(
            "The model's head is tied to its embeddings. Give peft_trainable_token_indices as one "
            "list, and leave lm_head out of the adapter."
        )
    return dataclasses.replace(adaptation, tokens={EMBEDDINGS: ids})
