"""PEFT's adapter format, both ways."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from pydantic import ValidationError

from easydel_core.errors import UserError, some_of
from easydel_core.lora import LoraWeight, Weight
from easydel_core.token_rows import TrainableTokens
from easydel_like.config.schema import AdapterKeys
from easydel_like.hub import peft_experts
from easydel_like.hub.files import ModelFiles
from easydel_like.hub.tensors import StoredTensor, list_tensors
from easydel_like.hub.weights import TIED_HEAD, WeightSource
from easydel_like.models.adapter import (
    Adaptation,
    reaches_experts,
    targets_all_linear,
    untied_parameters,
)
from easydel_like.models.config import PretrainedConfig
from easydel_like.models.declaration import Parameter, Role
from easydel_like.models.parameters import EMBEDDINGS, HEAD, parameters_of
from easydel_like.models.peft_names import ExpertTensor, expert_tensor, in_peft, parameter_targets

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."
TOKEN_ROWS = "token_adapter.trainable_tokens_delta"  # despite the name, the rows themselves
# Around a whole weight. Before a factor, `base_layer` tells the experts' tensors apart.
WRAPPER = re.compile(r"(\.token_adapter)?\.base_layer\.(?!lora_)")
# PEFT's name for each of our keys.
KEYS = {
    "r": "lora_r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "target_modules": "lora_target_modules",
    "target_parameters": "lora_target_parameters",
    "exclude_modules": "lora_exclude_modules",
    "modules_to_save": "lora_modules_to_save",
    "rank_pattern": "lora_rank_pattern",
    "alpha_pattern": "lora_alpha_pattern",
    "use_rslora": "peft_use_rslora",
    "use_dora": "peft_use_dora",
    "layers_to_transform": "peft_layers_to_transform",
    "init_lora_weights": "peft_init_lora_weights",
    "ensure_weight_tying": "peft_ensure_weight_tying",
    "trainable_token_indices": "peft_trainable_token_indices",
}
# Fields that describe the adapter, or that matter only beside an option that is refused.
DESCRIPTIVE = {
    "base_model_name_or_path",
    "revision",
    "inference_mode",
    "peft_version",
    "auto_mapping",
    "fan_in_fan_out",
    "layers_pattern",
    "megatron_core",
    "qalora_group_size",
    "runtime_config",
    "eva_config",
}
FIXED = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "bias": "none"}
SCORING_TASK = "SEQ_CLS"  # the task_type of a reward model's adapter
# These initialisers leave the base as it is, so they do not matter once the weights exist.
HARMLESS_INITIALISERS = (False, "eva", "orthogonal")


def keys_from_peft(fields: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Returns the run configuration's `lora_*` and `peft_*` keys, from a `LoraConfig`'s fields."""
    for name, value in fields.items():
        if value and name not in KEYS and name not in DESCRIPTIVE and value != FIXED.get(name):
            raise UserError(
                f"{source} sets {name} to {value!r}, which is not supported. "
                "Use an adapter without it."
            )
    given: dict[str, Any] = {"r": 8, "lora_alpha": 8}
    given |= {name: fields[name] for name in KEYS if fields.get(name) is not None}
    try:
        keys = AdapterKeys(**{KEYS[name]: value for name, value in given.items()})
    except ValidationError as error:
        name = next(name for name, key in KEYS.items() if key == error.errors()[0]["loc"][0])
        raise UserError(
            f"{source} sets {name} to {given[name]!r}, which is not supported."
        ) from None
    return {key: getattr(keys, key) for key in (*KEYS.values(), "lora_target_linear")}


def peft_config(
    keys: AdapterKeys,
    adaptation: Adaptation,
    parameters: Mapping[str, Parameter],
    model: PretrainedConfig,
) -> dict[str, Any]:
    """Returns the fields of `adapter_config.json`."""
    fields = FIXED | {name: getattr(keys, key) for name, key in KEYS.items()}
    adapted = [
        parameters[path].module(layer)
        for path in adaptation.ranks
        if path not in adaptation.by_parameter
        for layer in parameters[path].layers
        if adaptation.rank(parameters[path], layer)
    ]
    if targets_all_linear(keys):
        endings = {module.rpartition(".")[2] for module in adapted}
        listed = keys.lora_target_modules if isinstance(keys.lora_target_modules, list) else []
        fields["target_modules"] = sorted({*endings, *listed})
    has_towers = model.decoder_module != "model"  # whose modules have the same names
    if has_towers or keys.unfrozen_parameters or _could_widen(fields["target_modules"], parameters):
        fields["target_modules"] = [in_peft(module, model) for module in adapted]
        fields["exclude_modules"] = None
        fields["layers_to_transform"] = None
    if has_towers or keys.unfrozen_parameters:  # so the text class matches nothing, and raises
        targets = parameter_targets(parameters, model)
        chosen = {
            name
            for path in adaptation.by_parameter
            for layer, name in targets[path].items()
            if adaptation.rank(parameters[path], layer)
        }
        fields["target_parameters"] = sorted(chosen)
    if model.is_reward_model:
        fields["task_type"] = SCORING_TASK
    fields["inference_mode"] = True
    fields["fan_in_fan_out"] = model.stores_inputs_first
    # Older versions of PEFT refuse fields that they do not know.
    kept = {name: value for name, value in fields.items() if value or name == "layers_to_transform"}
    return kept | {"target_modules": fields["target_modules"] or []}  # None would mean a default


def _could_widen(targets: list[str] | str | None, parameters: Mapping[str, Parameter]) -> bool:
    """Returns whether PEFT might adapt more than these targets did here.

    For some models with experts, it extends a name such as `gate_proj` to the experts, and cuts
    what a regular expression matches down to such names. It takes whole names as they are.
    """
    if isinstance(targets, str):
        return any(parameter.experts for parameter in parameters.values())
    return reaches_experts(targets, parameters.values())


def _from_peft(name: str, model: PretrainedConfig) -> str | None:
    return name if model.decoder_module == "model" else model.standard_name(name)


def tensor_name(parameter: Parameter, field: str, layer: int | None) -> str:
    """Returns what transformers or PEFT calls a trained tensor of the layer with this number.

    `field` is the adapter's, and is empty for a whole weight.
    """
    if not field:
        return parameter.name(layer)
    factor = "lora_embedding_{}" if parameter.role is Role.EMBEDDING else "lora_{}.weight"
    endings = {
        "a": factor.format("A"),
        "b": factor.format("B"),
        "magnitude": "lora_magnitude_vector",
        "rows": TOKEN_ROWS,
    }
    return f"{parameter.module(layer)}.{endings[field]}"


def _used(field: str, rank: int) -> tuple[slice, ...]:
    """Returns the part of a factor that a layer of this rank uses."""
    return {"a": np.s_[:, :rank], "b": np.s_[:rank, :], "magnitude": np.s_[:,]}[field]


class StoredAdapter:
    """A PEFT adapter's files."""

    def __init__(self, files: ModelFiles) -> None:
        self.name = files.name
        self.fields = files.json(CONFIG)
        fields = dict(self.fields)
        if fields.get("init_lora_weights") in HARMLESS_INITIALISERS:
            fields["init_lora_weights"] = True
        self.is_for_reward_model = fields.get("task_type") == SCORING_TASK
        if self.is_for_reward_model:
            del fields["task_type"]
        self.keys = keys_from_peft(fields, f"{files.name}/{CONFIG}")
        self._files = files

    def keys_for(self, model: PretrainedConfig) -> dict[str, Any]:
        """Returns its keys with our module names. PEFT's differ for a multimodal checkpoint."""
        targets = self.keys["lora_target_modules"]
        if model.loads_tower:  # to PEFT, `q_proj` also means the tower's, so its tensors decide
            return self.keys | {"lora_target_modules": self._adapted_modules(model)}
        if not isinstance(targets, list):
            return self.keys
        ours = (_from_peft(name, model) for name in targets)
        return self.keys | {"lora_target_modules": [name for name in ours if name]}

    def _adapted_modules(self, model: PretrainedConfig) -> list[str]:
        names = self.tensors(model)
        return [
            parameter.module(layer)
            for parameter in untied_parameters(model).values()
            if parameter.is_matrix and parameter.role not in (Role.EXPERT, Role.ROUTER)
            for layer in parameter.layers
            if tensor_name(parameter, "a", layer) in names
        ]

    def tensors(self, model: PretrainedConfig) -> dict[str, StoredTensor]:
        """Returns its tensors, by the names that the model gives its modules."""
        tensors = {}
        for key, tensor in list_tensors([self._files.require(WEIGHTS)]).items():
            unwrapped = WRAPPER.sub(".", key.removeprefix(PREFIX))
            if (name := model.standard_name(unwrapped)) is not None:
                name = name.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")
                tensors[name] = tensor
        return tensors

    def vocab_size(self, model: PretrainedConfig) -> int:
        """Returns the rows of its embeddings or head, or 0. Added tokens exceed the base's."""
        if self._files.find(WEIGHTS) is None:
            return 0
        tensors = self.tensors(model)
        tables = (parameters_of(model)[EMBEDDINGS].name(None), TIED_HEAD)
        return max((tensors[name].shape[0] for name in tables if name in tensors), default=0)

    def read(
        self, model: PretrainedConfig, parameters: Mapping[str, Parameter], adaptation: Adaptation
    ) -> tuple[dict[str, np.ndarray], dict[str, StoredTensor]]:
        """Returns the stacked factors by path, and the tensors that replace the base's by name."""
        unread = _UnreadTensors(self.name, self.tensors(model))
        factors: dict[str, np.ndarray] = {}
        for path in adaptation.ranks:
            if not parameters[path].experts:
                factors |= self._read_factors(unread, parameters[path], adaptation)
        for tensor in _adapted_experts(adaptation, parameters):
            factors |= peft_experts.read_factors(tensor, unread.read, adaptation, model)
        width = parameters[EMBEDDINGS].shape[1]
        for path, ids in adaptation.tokens.items():
            name = tensor_name(parameters[path], "rows", None)
            factors[f"{path}/rows"] = unread.read(name, (len(ids), width))

        replaced = {}
        for path, parameter in parameters.items():
            for name in map(parameter.name, parameter.layers):
                stored = unread.tensors.get(name)
                shape = parameter.stored_piece_shape
                if path in (EMBEDDINGS, HEAD) and stored and len(stored.shape) == 2:
                    shape = (stored.shape[0], width)  # the run may add more tokens
                if stored or path in adaptation.whole:
                    replaced[name] = unread.take(name, shape)
        if HEAD not in parameters:
            unread.tensors.pop(TIED_HEAD, None)
            unread.tensors.pop(f"lm_head.{TOKEN_ROWS}", None)
        if unread.tensors:
            raise UserError(
                f"The adapter {self.name} has tensors that its config does not explain: "
                f"{some_of(unread.tensors)}."
            )
        return factors, replaced

    def _read_factors(
        self, unread: "_UnreadTensors", parameter: Parameter, adaptation: Adaptation
    ) -> dict[str, np.ndarray]:
        *stack, inputs, outputs = parameter.shape
        widest = adaptation.ranks[parameter.path].max()
        shapes: dict[str, tuple[int, ...]] = {"a": (inputs, widest), "b": (widest, outputs)}
        if self.keys["peft_use_dora"]:
            shapes["magnitude"] = (outputs,)
        factors = {}
        for field, shape in shapes.items():
            stacked = np.zeros((*stack, *shape), np.float32)
            for layer in parameter.layers:
                if rank := adaptation.rank(parameter, layer):
                    part = parameter.piece_of(stacked, layer)[_used(field, rank)]
                    name = tensor_name(parameter, field, layer)
                    part[...] = unread.read(name, part.T.shape).T
            factors[f"{parameter.path}/{field}"] = stacked
        return factors


class _UnreadTensors(NamedTuple):
    """The tensors of an adapter that have not found their place yet."""

    adapter: str
    tensors: dict[str, StoredTensor]

    def take(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        if name not in self.tensors:
            raise UserError(
                f"The adapter {self.adapter} lacks {name}. "
                "Check that it was made for this base model."
            )
        if self.tensors[name].shape != shape:
            raise UserError(
                f"In the adapter {self.adapter}, {name} is {self.tensors[name].shape}; "
                f"this base needs {shape}."
            )
        return self.tensors.pop(name)

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        return self.take(name, shape).read()


def _adapted_experts(
    adaptation: Adaptation, parameters: Mapping[str, Parameter]
) -> list[ExpertTensor]:
    """Returns each of the experts' adapted tensors once."""
    adapted = (parameters[path] for path in adaptation.ranks)
    return list(dict.fromkeys(expert_tensor(x, parameters) for x in adapted if x.experts))


def adapter_tensors(
    weights: Mapping[str, Weight],
    adaptation: Adaptation,
    parameters: Mapping[str, Parameter],
    model: PretrainedConfig,
) -> Iterator[tuple[str, jax.Array]]:
    """Yields the trained tensors of `adapter_model.safetensors`."""
    for experts in _adapted_experts(adaptation, parameters):
        for name, tensor in peft_experts.stored_factors(experts, weights, adaptation, model):
            yield PREFIX + in_peft(name, model), tensor
    for path, parameter in parameters.items():
        if not adaptation.trains(path) or (parameter.experts and path in adaptation.ranks):
            continue
        for layer in parameter.layers:
            rank = adaptation.rank(parameter, layer)
            for field, tensor in _trained_fields(parameter, weights[path], layer, rank).items():
                yield PREFIX + in_peft(tensor_name(parameter, field, layer), model), tensor
                if not field and path == EMBEDDINGS and model.tie_word_embeddings:
                    yield PREFIX + TIED_HEAD, tensor


def _trained_fields(
    parameter: Parameter, weight: Weight, layer: int | None, rank: int
) -> dict[str, jax.Array]:
    """Returns one layer's trained tensors as PEFT orients them, by `tensor_name`'s field."""
    if isinstance(weight, TrainableTokens):
        return {"rows": weight.rows.astype("float32")}
    if isinstance(weight, LoraWeight):
        stacks = {"a": weight.a, "b": weight.b, "magnitude": weight.magnitude}
        return {
            field: parameter.piece_of(stack, layer)[_used(field, rank)].T.astype("float32")
            for field, stack in stacks.items()
            if rank and stack is not None
        }
    assert isinstance(weight, jax.Array)
    piece = parameter.piece_of(weight, layer)
    return {"": piece.mT if parameter.transposed else piece}


def carried_tensors(
    paths: Iterable[str],
    base: WeightSource,
    adaptation: Adaptation,
    model: PretrainedConfig,
    mesh: Mesh,
) -> Iterator[tuple[str, jax.Array]]:
    """Yields the frozen tensors that an earlier adapter brought, such as resized embeddings."""

    def wrapper_of(path: str) -> str:
        if path in adaptation.tokens:
            return ".token_adapter.base_layer"
        return ".base_layer" if path in adaptation.ranks else ""

    for path in paths:
        parameter = base.parameters[path]
        for layer in parameter.layers:
            piece = base.piece(path, layer, mesh)
            module = in_peft(parameter.module(layer), model)
            name = f"{PREFIX}{module}{wrapper_of(path)}.{parameter.stored_as}"
            yield name, piece.mT if parameter.transposed else piece
            if path == EMBEDDINGS and model.tie_word_embeddings:
                yield f"{PREFIX}lm_head{wrapper_of(path)}.weight", piece
