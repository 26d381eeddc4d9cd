"""What a run computes, with no weights or data: all that `train` and `plan` share."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh

from easydel_core.errors import UserError
from easydel_core.lora import ABSENT, Adapter, Tensors, Tree, adapt, split
from easydel_core.loss import Objective
from easydel_core.mesh import make_mesh
from easydel_core.token_rows import train_tokens
from easydel_like.config import RunConfig
from easydel_like.console import log
from easydel_like.hub.files import ModelFiles
from easydel_like.hub.loading import Form, abstract_weight
from easydel_like.hub.peft import StoredAdapter
from easydel_like.models import execution
from easydel_like.models.adapter import Adaptation, choose_modules
from easydel_like.models.architecture import Architecture
from easydel_like.models.config import PretrainedConfig
from easydel_like.models.model import LanguageModel
from easydel_like.models.parameters import EMBEDDINGS, HEAD, Parameter, owner, parameters_of, shardings_of
from easydel_like.training.recipe import recipe_text, sparse_layers

SEARCHED_KEYS = ("sharding_array", "micro_batch_size", "gradient_accumulation_steps", "gradient_checkpointing")


@dataclasses.dataclass(frozen=True)
class Job:
    config: RunConfig  # resolved: no `auto` is left, and an adapter's own settings are filled in
    model: LanguageModel
    mesh: Mesh
    adaptation: Adaptation | None
    sparse: dict[str, np.ndarray]

    @cached_property
    def arch(self) -> Architecture:
        return self.model.config.architecture()

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        return parameters_of(self.model.config)

    @cached_property
    def forms(self) -> dict[str, Form]:
        def form(parameter: Parameter) -> Form:
            if self.adaptation is None or parameter.path in self.adaptation.whole:
                return Form(jnp.dtype(self.config.param_dtype), trained=True)
            return Form(self.model.dtype, self.config.quantization_bits if parameter.is_projection else None)

        return {path: form(parameter) for path, parameter in self.parameters.items()}

    @property
    def objective(self) -> Objective:
        config = self.config
        if config.label_smoothing_style == "t5x":
            return Objective.t5x(config.label_smoothing_factor, config.z_loss, self.arch.vocab_size)
        return Objective(config.label_smoothing_factor, config.z_loss)

    @property
    def aux_loss_coefficient(self) -> float:
        chosen = self.config.router_aux_loss_coef
        return 0.0 if self.arch.experts is None else self.arch.experts.aux_loss if chosen is None else chosen

    @property
    def data_shards(self) -> int:
        return self.mesh.shape["dp"] * self.mesh.shape["fsdp"]

    @property
    def rows_per_update(self) -> int:
        config: Any = self.config
        per_pass = (config.micro_batch_size or 1) * self.data_shards
        return config.global_batch_size or per_pass * config.gradient_accumulation_steps

    @property
    def rows_per_pass(self) -> int:
        return -(-self.rows_per_update // int(self.config.gradient_accumulation_steps))

    def adapters(self, weights: Mapping[str, Any]) -> dict[str, Adapter]:
        """Fresh adapters by path, without their `w`, which a jitted function would copy.

        Only DoRA and trainable tokens read `weights`.
        """
        config = self.config
        adapters: dict[str, Adapter] = {}
        for number, (path, ranks) in enumerate(sorted(self.adaptation.ranks.items()) if self.adaptation else ()):
            assert self.adaptation is not None
            parameter = self.parameters[path]
            adapter = adapt(
                weights[path] if path in weights else jnp.zeros(parameter.shape),
                jax.random.fold_in(jax.random.key(config.seed), number), ranks, self.adaptation.scales[path],
                embedding=parameter.kind == "embedding", gaussian=config.peft_init_lora_weights == "gaussian",
                dora=config.peft_use_dora, dropout=config.lora_dropout, dtype=config.param_dtype,
            )  # fmt: skip
            keep_zeros = jnp.asarray(self.sparse[path]) if path in self.sparse else None
            adapters[path] = dataclasses.replace(adapter, w=ABSENT, keep_zeros=keep_zeros)
        for path, ids in self.adaptation.tokens.items() if self.adaptation else ():
            table = weights[path] if path in weights else jnp.zeros(self.parameters[path].shape)
            tokens = train_tokens(table, ids, int(path == HEAD), config.param_dtype)
            adapters[path] = dataclasses.replace(tokens, w=ABSENT)
        return adapters

    def halves(self, weights: Mapping[str, Any], adapters: Mapping[str, Any]) -> tuple[Tensors, Tree]:
        """The trained tensors by name, and the frozen tree. A weight that is not given is None in it."""
        flat = {path: weights.get(path) for path in self.parameters}
        flat |= {path: adapter.replace(w=flat[path]) for path, adapter in adapters.items()}
        return split(unflatten_dict(flat, sep="/"), [path for path, form in self.forms.items() if form.trained])

    @cached_property
    def abstract(self) -> tuple[Tensors, Tree]:
        """The shapes, dtypes and shardings of the trained and the frozen half."""
        base = {path: abstract_weight(self.parameters[path], form) for path, form in self.forms.items()}
        trained, frozen = (
            jax.tree.map(
                lambda x, place: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place),
                half,
                shardings_of(half, self.parameters, self.mesh),
            )
            for half in self.halves(base, jax.eval_shape(self.adapters, base))
        )
        return trained, frozen

    @cached_property
    def stacked(self) -> dict[str, bool]:
        """For each trained tensor, whether its first axis numbers the layers."""
        return {name: owner(name, self.parameters)[0].stacked for name in self.abstract[0]}

    def adapter_size(self, path: str) -> int:
        if self.adaptation and path in self.adaptation.tokens:
            return len(self.adaptation.tokens[path]) * self.arch.hidden_size
        if self.adaptation is None or path not in self.adaptation.ranks:
            return 0
        ranks, (*_, inputs, outputs) = self.adaptation.ranks[path], self.parameters[path].shape
        return int(ranks.sum() * (inputs + outputs) + self.config.peft_use_dora * np.count_nonzero(ranks) * outputs)


def make_job(
    config: RunConfig,
    base: PretrainedConfig,
    devices: Sequence[Any] | None = None,
    *,
    grown_vocabulary: int | None = None,
) -> Job:
    """`grown_vocabulary` is the tokenizer's length, if the run adds tokens."""
    mesh = make_mesh(config.sharding_array, devices)  # type: ignore[arg-type]
    bf16 = mesh.devices.flat[0].platform != "cpu" if config.bf16 == "auto" else config.bf16
    config = config.replace(sharding_array=mesh.devices.shape, recipe=config.recipe and recipe_text(config.recipe))
    settings = {key: getattr(config, key) for key in execution.FIELDS if key != "axis_dims"}
    for key in config.overrides_of_model_config.keys() & settings.keys():
        raise UserError(f"{key} is a key of its own. Move it out of overrides_of_model_config.")
    model = base.replace(axis_dims=mesh.devices.shape, **settings)
    vocabulary = grown_vocabulary or 0
    if config.lora_model_dir:
        start = StoredAdapter(ModelFiles(config.lora_model_dir))
        config, vocabulary = config.replace(**start.keys_for(base)), max(vocabulary, start.vocab_size(base))
    if vocabulary > model.vocab_size:
        model.vocab_size = vocabulary
    adaptation = None
    if config.adapter:
        config = _train_new_tokens(config, model) if grown_vocabulary else config
        adaptation = _adaptation(config, model)
    arch = model.architecture()
    if arch.learned_positions and config.sequence_len > arch.learned_positions:
        raise UserError(f"sequence_len is {config.sequence_len}, but the model has {arch.learned_positions} positions.")
    if config.router_aux_loss_coef and not arch.experts:
        log.info("No effect here: router_aux_loss_coef (the model has no experts).")
    language_model = LanguageModel(model, jnp.bfloat16 if bf16 else jnp.float32, config.param_dtype)
    with jax.set_mesh(mesh):
        model.execution.attention_kernel(arch.attention_dropout > 0)
    sparse = sparse_layers(config.recipe, parameters_of(model)) if config.recipe else {}
    if adaptation and EMBEDDINGS in sparse and EMBEDDINGS in adaptation.ranks | adaptation.tokens:
        raise UserError("The recipe targets the embeddings, which have an adapter. Leave them out of one of the two.")
    return Job(config, language_model, mesh, adaptation, sparse)


def _train_new_tokens(config: RunConfig, model: PretrainedConfig) -> RunConfig:
    parameters = parameters_of(model.replace(tie_word_embeddings=False))
    chosen = choose_modules(config, parameters, strict=not config.lora_model_dir).whole
    absent = [parameters[path].module(None).rpartition(".")[2] for path in (EMBEDDINGS, HEAD) if path not in chosen]
    if config.peft_trainable_token_indices and not config.lora_model_dir:
        raise UserError("The run adds tokens, so it trains the whole embeddings. Remove peft_trainable_token_indices.")
    if not absent:
        return config
    if config.lora_model_dir:
        raise UserError(f"New tokens need {' and '.join(absent)} trained, which lora_model_dir's adapter does not do.")
    log.info("The run adds tokens, so it also trains and saves %s.", " and ".join(absent))
    return config.replace(
        lora_modules_to_save=[*config.lora_modules_to_save, *absent], peft_ensure_weight_tying=model.tie_word_embeddings
    )


def _adaptation(config: RunConfig, model: PretrainedConfig) -> Adaptation:
    """As in PEFT, an adapter that touches tied embeddings or their head parts them. This unties `model` if so."""
    separate = parameters_of(model.replace(tie_word_embeddings=False))
    adaptation, tables = choose_modules(config, separate, strict=not config.lora_model_dir), {EMBEDDINGS, HEAD}
    if model.architecture().experts and (config.lora_target_linear or config.lora_target_modules == "all-linear"):
        log.info("The experts and their router stay frozen: adapters go on the attention projections.")
    if model.tie_word_embeddings and adaptation.tokens:
        return _with_tied_tokens(adaptation)
    if not model.tie_word_embeddings or tables.isdisjoint({*adaptation.ranks, *adaptation.whole}):
        return adaptation
    if not config.peft_ensure_weight_tying:
        log.info("The adapter changes the tied embeddings or head, so the two are held apart, as in PEFT.")
        model.tie_word_embeddings = False
        return adaptation
    if not tables.isdisjoint(adaptation.ranks):
        raise UserError("ensure_weight_tying is not supported for LoRA on the embeddings or head. Use modules_to_save.")
    return dataclasses.replace(adaptation, whole=(adaptation.whole | {EMBEDDINGS}) - {HEAD})


def _with_tied_tokens(adaptation: Adaptation) -> Adaptation:
    """In tied embeddings, a token's trained vector serves the head too."""
    ids = adaptation.tokens.get(EMBEDDINGS)
    if ids is None or adaptation.tokens.get(HEAD, ids) != ids or HEAD in {*adaptation.ranks, *adaptation.whole}:
        raise UserError(
            "The model's head is tied to its embeddings. Give peft_trainable_token_indices as one list, and leave "
            "lm_head out of the adapter."
        )
    return dataclasses.replace(adaptation, tokens={EMBEDDINGS: ids})
