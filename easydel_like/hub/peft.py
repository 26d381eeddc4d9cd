"""PEFT's adapter format, both ways."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from pydantic import ValidationError

from easydel_core.errors import UserError, some_of
from easydel_core.lora import LoraWeight
from easydel_core.token_rows import TrainableTokens
from easydel_like.config.schema import AdapterKeys
from easydel_like.hub.files import ModelFiles
from easydel_like.hub.tensors import StoredTensor, list_tensors
from easydel_like.hub.weights import TIED_HEAD, WeightSource, stored_shape
from easydel_like.models.adapter import Adaptation
from easydel_like.models.config import PretrainedConfig
from easydel_like.models.parameters import EMBEDDINGS, HEAD, Parameter

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
TOKEN_ROWS = "token_adapter.trainable_tokens_delta"  # despite the name, the rows themselves
# PEFT's name for each of our keys.
KEYS = {
    "r": "lora_r", "lora_alpha": "lora_alpha", "lora_dropout": "lora_dropout", "target_modules": "lora_target_modules",
    "exclude_modules": "lora_exclude_modules", "modules_to_save": "lora_modules_to_save",
    "rank_pattern": "lora_rank_pattern", "alpha_pattern": "lora_alpha_pattern", "use_rslora": "peft_use_rslora",
    "use_dora": "peft_use_dora", "layers_to_transform": "peft_layers_to_transform",
    "init_lora_weights": "peft_init_lora_weights", "ensure_weight_tying": "peft_ensure_weight_tying",
    "trainable_token_indices": "peft_trainable_token_indices",
}  # fmt: skip
# Fields that describe the adapter, or that matter only beside an option that is refused.
DESCRIPTIVE = {
    "base_model_name_or_path", "revision", "inference_mode", "peft_version", "auto_mapping", "fan_in_fan_out",
    "layers_pattern", "megatron_core", "qalora_group_size", "runtime_config", "eva_config",
}  # fmt: skip
FIXED = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "bias": "none"}


def keys_from_peft(fields: Mapping[str, Any], source: str) -> dict[str, Any]:
    """The run configuration's `lora_*` and `peft_*` keys, from the fields of a `LoraConfig`."""
    for name, value in fields.items():
        if value and name not in KEYS and name not in DESCRIPTIVE and value != FIXED.get(name):
            raise UserError(f"{source} sets {name} to {value!r}, which is not supported. Use an adapter without it.")
    given: dict[str, Any] = {"r": 8, "lora_alpha": 8} | {
        name: fields[name] for name in KEYS if fields.get(name) is not None
    }
    try:
        keys = AdapterKeys(**{KEYS[name]: value for name, value in given.items()})
    except ValidationError as error:
        name = next(name for name, key in KEYS.items() if key == error.errors()[0]["loc"][0])
        raise UserError(f"{source} sets {name} to {given[name]!r}, which is not supported.") from None
    return {key: getattr(keys, key) for key in (*KEYS.values(), "lora_target_linear")}


def peft_config(
    keys: AdapterKeys, adaptation: Adaptation, parameters: Mapping[str, Parameter], model: PretrainedConfig
) -> dict[str, Any]:
    fields = FIXED | {name: getattr(keys, key) for name, key in KEYS.items()}
    if keys.lora_target_linear or keys.lora_target_modules == "all-linear":
        endings = {parameters[path].module(0).rpartition(".")[2] for path in adaptation.ranks}
        listed = keys.lora_target_modules if isinstance(keys.lora_target_modules, list) else []
        fields["target_modules"] = sorted({*endings, *listed})
    if model.decoder_module != "model":  # the vision tower has modules of the same names
        adapted = [(parameters[path], layer) for path in adaptation.ranks for layer in parameters[path].layers]
        modules = [_in_peft(p.module(layer), model) for p, layer in adapted if adaptation.rank(p, layer)]
        fields |= {"target_modules": modules, "exclude_modules": None, "layers_to_transform": None}
    fields |= {"inference_mode": True, "fan_in_fan_out": model.stores_inputs_first}
    # Older versions of PEFT refuse fields that they do not know.
    return {name: value for name, value in fields.items() if value or name == "layers_to_transform"}


def _in_peft(name: str, model: PretrainedConfig) -> str:
    return model.decoder_module + name.removeprefix("model") if name.startswith("model.") else name


def _from_peft(name: str, model: PretrainedConfig) -> str | None:
    return name if model.decoder_module == "model" else model.standard_name(name)


def _factor_names(parameter: Parameter, layer: int | None) -> dict[str, str]:
    ending = "lora_embedding_{}" if parameter.kind == "embedding" else "lora_{}.weight"
    names = {"a": ending.format("A"), "b": ending.format("B"), "magnitude": "lora_magnitude_vector"}
    names["rows"] = TOKEN_ROWS
    return {field: f"{parameter.module(layer)}.{name}" for field, name in names.items()}


def tensor_name(parameter: Parameter, field: str, layer: int | None) -> str:
    """As transformers or PEFT calls a trained tensor; `field` is empty for a whole weight."""
    return _factor_names(parameter, layer)[field] if field else parameter.name(layer)


def _used(field: str, rank: int) -> tuple[Any, ...]:
    return {"a": np.s_[:, :rank], "b": np.s_[:rank, :], "magnitude": np.s_[:,]}[field]


class StoredAdapter:
    def __init__(self, files: ModelFiles) -> None:
        self.name, self.fields = files.name, files.json(CONFIG)
        # These initialisers leave the base as it is, and the weights exist already.
        started = (
            {"init_lora_weights": True} if self.fields.get("init_lora_weights") in (False, "eva", "orthogonal") else {}
        )
        self.keys = keys_from_peft(self.fields | started, f"{files.name}/{CONFIG}")
        self._files = files

    def keys_for(self, model: PretrainedConfig) -> dict[str, Any]:
        """With module names as our model has them: PEFT finds a multimodal checkpoint's decoder elsewhere."""
        targets = self.keys["lora_target_modules"]
        if not isinstance(targets, list):
            return self.keys
        return self.keys | {"lora_target_modules": list(filter(None, (_from_peft(name, model) for name in targets)))}

    def tensors(self, model: PretrainedConfig) -> dict[str, StoredTensor]:
        """By the names that the model gives its modules."""
        stored = list_tensors([self._files.require(WEIGHTS)])
        unwrapped = (re.sub(r"(\.token_adapter)?\.base_layer\.", ".", key.removeprefix(PREFIX)) for key in stored)
        names = map(model.standard_name, unwrapped)
        return {
            name.replace("lora_magnitude_vector.weight", "lora_magnitude_vector"): tensor
            for name, tensor in zip(names, stored.values(), strict=True)
            if name is not None
        }

    def vocab_size(self, model: PretrainedConfig) -> int:
        """More than the base's, if tokens were added."""
        if self._files.find(WEIGHTS) is None:
            return 0
        tables = ("embed_tokens.weight", "wte.weight", TIED_HEAD)
        return max((t.shape[0] for name, t in self.tensors(model).items() if name.endswith(tables)), default=0)

    def read(
        self, model: PretrainedConfig, parameters: Mapping[str, Parameter], adaptation: Adaptation
    ) -> tuple[dict[str, np.ndarray], dict[str, StoredTensor]]:
        """The stacked factors by path, and the tensors that replace the base's by name."""
        unread, factors = self.tensors(model), {}

        def take(name: str, shape: tuple[int, ...]) -> StoredTensor:
            if name not in unread:
                raise UserError(f"The adapter {self.name} lacks {name}. Check that it was made for this base model.")
            if unread[name].shape != shape:
                raise UserError(f"In the adapter {self.name}, {name} is {unread[name].shape}; this base needs {shape}.")
            return unread.pop(name)

        for path, ranks in adaptation.ranks.items():
            parameter, (*stack, inputs, outputs) = parameters[path], parameters[path].shape
            shapes = {"a": (inputs, ranks.max()), "b": (ranks.max(), outputs)}
            for field, shape in (shapes | ({"magnitude": (outputs,)} if self.keys["peft_use_dora"] else {})).items():
                factors[f"{path}/{field}"] = stacked = np.zeros((*stack, *shape), np.float32)
                for layer in parameter.layers:
                    if rank := adaptation.rank(parameter, layer):
                        part = (stacked if layer is None else stacked[layer])[_used(field, rank)]
                        part[...] = take(tensor_name(parameter, field, layer), part.T.shape).read().T
        width = parameters[EMBEDDINGS].shape[1]
        for path, ids in adaptation.tokens.items():
            factors[f"{path}/rows"] = take(tensor_name(parameters[path], "rows", None), (len(ids), width)).read()
        replaced = {}
        for path, parameter in parameters.items():
            for name in map(parameter.name, parameter.layers):
                if path in adaptation.whole or name in unread:
                    is_table = path in (EMBEDDINGS, HEAD) and name in unread and len(unread[name].shape) == 2
                    rows = unread[name].shape[:1] if is_table else stored_shape(parameter)[:1]
                    replaced[name] = take(name, rows + stored_shape(parameter)[1:])
        if HEAD not in parameters:
            unread.pop(TIED_HEAD, None)
            unread.pop(f"lm_head.{TOKEN_ROWS}", None)
        if unread:
            raise UserError(f"The adapter {self.name} has tensors that its config does not explain: {some_of(unread)}.")
        return factors, replaced


def adapter_tensors(
    weights: Mapping[str, Any], adaptation: Adaptation, parameters: Mapping[str, Parameter], model: PretrainedConfig
) -> Iterator[tuple[str, jax.Array]]:
    """Everything that `adapter_model.safetensors` holds."""
    for path, parameter in parameters.items():
        for layer in parameter.layers if adaptation.trains(path) else ():
            weight = weights[path]
            if isinstance(weight, TrainableTokens):
                yield PREFIX + _in_peft(tensor_name(parameter, "rows", layer), model), weight.rows.astype("float32")
            elif isinstance(weight, LoraWeight):
                rank = adaptation.rank(parameter, layer)
                for field in ("a", "b", "magnitude") if rank else ():
                    if (stack := getattr(weight, field)) is not None:
                        factor = (stack if layer is None else stack[layer])[_used(field, rank)]
                        yield PREFIX + _in_peft(tensor_name(parameter, field, layer), model), factor.T.astype("float32")
            else:
                piece = weight if layer is None else weight[layer]
                yield PREFIX + _in_peft(parameter.name(layer), model), piece.T if parameter.transposed else piece
                if path == EMBEDDINGS and HEAD not in parameters:
                    yield PREFIX + TIED_HEAD, piece


def carried_tensors(
    paths: Iterable[str], base: WeightSource, adaptation: Adaptation, model: PretrainedConfig, mesh: Mesh
) -> Iterator[tuple[str, jax.Array]]:
    """Yields frozen tensors that an earlier adapter brought in place of the base's, such as resized embeddings."""

    def wrapper_of(path: str) -> str:
        if path in adaptation.tokens:
            return ".token_adapter.base_layer"
        return ".base_layer" if path in adaptation.ranks else ""

    for path in paths:
        parameter = base.parameters[path]
        for layer in parameter.layers:
            piece = base.piece(path, layer, mesh)
            module, _, leaf = _in_peft(parameter.name(layer), model).rpartition(".")
            yield f"{PREFIX}{module}{wrapper_of(path)}.{leaf}", piece.T if parameter.transposed else piece
            if path == EMBEDDINGS and HEAD not in base.parameters:
                yield f"{PREFIX}lm_head{wrapper_of(path)}.weight", piece
