"""The base of every family's config: Hugging Face's fields, and how the model runs here."""

import copy
import dataclasses
import difflib
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

from easydel_core.errors import UserError, did_you_mean
from easydel_like.console import note_no_effect
from easydel_like.models import execution
from easydel_like.models.architecture import Architecture
from easydel_like.models.released import release_format
from easydel_like.models.rope import Rope, make_rope
from easydel_like.models.weight_mapping import WeightMapping, fused_experts

FAMILIES: dict[str, type["PretrainedConfig"]] = {}
COMMON_DEFAULTS = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "attention_bias": False,
    "attention_dropout": 0.0,
    "initializer_range": 0.02,
    "pad_token_id": None,
    "eos_token_id": None,
    "layer_types": None,
}
# These are refused, unless a family has one among its `defaults`, and so reads it itself.
NEVER_SUPPORTED = ("use_bidirectional_attention", "add_cross_attention", "per_layer_config")
OPTIONAL = (
    "quantization_config",
    "rope_scaling",
    "rope_parameters",
    "original_max_position_embeddings",
    "num_local_experts",
    "bos_token_id",
    "use_cache",
)
# EasyDeL's switches for choices that are made for you here.
WITHOUT_EFFECT = re.compile(
    r"block_b|block_.*_(dkv|dq)|.*_partition_spec|scan_ring_attention|axis_names|backend"
)
OWN_ATTRIBUTES = ("fields", "execution", "origin", "layer_groups", "embedding_noise", "loads_tower")
SCALED_FROM_ORIGINAL = ("llama3", "yarn", "longrope")
SCORING_CLASS = "ForSequenceClassification"  # ends the name of a reward model's class


def register_family(family: type["PretrainedConfig"]) -> type["PretrainedConfig"]:
    """Makes checkpoints with the class's `model_type` load through it.

    Args:
        family: A subclass of `PretrainedConfig`.

    Returns:
        The class itself, so this serves as a decorator.

    Example:
        >>> @register_family
        ... class MyLlamaConfig(LlamaConfig):
        ...     model_type = "my_llama"
    """
    FAMILIES[family.model_type] = family
    return family


def as_id_list(ids: int | Iterable[int] | None) -> list[int]:
    """Returns a config's token id or ids as a list."""
    if ids is None:
        return []
    return [ids] if isinstance(ids, int) else list(ids)


def is_built_in(config: "PretrainedConfig") -> bool:
    """Says whether this library defines the family, and so transformers knows it too."""
    family = FAMILIES.get(config.model_type, type(config))
    return family.__module__.startswith("easydel_like.")


def config_from_dict(fields: Mapping[str, Any]) -> "PretrainedConfig":
    """Reads the contents of a `config.json`, as transformers 4 or 5 writes it."""
    model_type = str(fields.get("model_type"))
    if model_type not in FAMILIES:
        (nearest,) = difflib.get_close_matches(model_type, FAMILIES, n=1, cutoff=0)
        raise UserError(
            f"The model family {model_type!r} is not supported. The nearest by name is "
            f"{nearest!r}, and docs/reference/models.md lists them all. "
            "If it is your own, import its file first. docs/guides/adding-a-family.md shows how "
            "to add one."
        )
    # Old checkpoints have a torch switch named gradient_checkpointing.
    own = {name: value for name, value in fields.items() if name not in execution.FIELDS}
    return FAMILIES[model_type]._variant(own)(**own)


class PretrainedConfig:
    """A model's config, and the base class of every family.

    Args:
        **keywords: Fields of `config.json`, and settings of how the model runs, such as
            `attn_mechanism`. Both kinds read and write as attributes.

    Attributes:
        model_type: The family's name in `config.json`.
        torch_class: The transformers class that an export names.
        defaults: transformers' own, since a `config.json` may leave fields out.
        renames: From parts of our module names, which are Llama's, to the family's.
        stores_inputs_first: Whether matrices are stored [inputs, outputs], as GPT-2's are.
        decoder_module: Where PEFT finds the decoder.
        is_multimodal: Whether its checkpoints also have a tower for images or sound.
        has_several_layouts: Whether its checkpoints differ in their tensors' names. An export then
            follows its base's.
        is_in_transformers_4: Whether an export also needs that version's spellings of RoPE.
        origin: The folder or hub id, and the revision, that a user loaded it from.
        layer_groups: As in `Architecture`. A run sets it, and no export holds it.
        embedding_noise: Likewise.
        loads_tower: Whether the model has its vision tower. A run with images sets it.

    Example:
        >>> config = LlamaConfig(hidden_size=64, use_scan_mlp=True)
        >>> config.architecture().head_dim
        2
    """

    model_type: ClassVar[str]
    torch_class: ClassVar[str]
    defaults: ClassVar[Mapping[str, Any]] = {}
    renames: ClassVar[Mapping[str, str]] = {}
    stores_inputs_first: ClassVar[bool] = False
    decoder_module: ClassVar[str] = "model"
    is_multimodal: ClassVar[bool] = False
    has_several_layouts: ClassVar[bool] = False
    is_in_transformers_4: ClassVar[bool] = True

    fields: dict[str, Any]
    execution: execution.Execution
    origin: tuple[str, str | None] | None = None
    layer_groups: tuple[int, ...] = ()
    embedding_noise: float = 0.0
    loads_tower: bool = False

    def __new__(cls, *_: Any, **keywords: Any) -> Self:
        # Taken here, so that a subclass whose __init__ forgets to pass one on cannot lose it.
        self = super().__new__(cls)
        chosen = {name: keywords[name] for name in execution.FIELDS if name in keywords}
        self.__dict__.update(fields={}, execution=execution.Execution(**chosen))
        return self

    def __init__(self, **keywords: Any) -> None:
        for name, value in sorted(keywords.items(), key=lambda item: item[0] == "rope_parameters"):
            setattr(self, name, value)

    @classmethod
    def _variant(cls, fields: Mapping[str, Any]) -> type["PretrainedConfig"]:
        """Returns the class that reads these fields, where one `model_type` has several."""
        return cls

    def __getattr__(self, name: str) -> Any:
        if name in execution.FIELDS:
            return getattr(self.execution, name)
        for source in (self.__dict__.get("fields", {}), self.defaults, COMMON_DEFAULTS):
            if name in source:
                return source[name]
        raise AttributeError(f"{type(self).__name__} has no field {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in execution.FIELDS:
            self.__dict__["execution"] = dataclasses.replace(self.execution, **{name: value})
        elif name in OWN_ATTRIBUTES:
            self.__dict__[name] = value
        elif name != "model_type":
            self.fields[name] = value
            # In transformers 5's spelling, the nested value would win over the new one.
            if name == "rope_theta" and self.fields.get("rope_parameters"):
                nested = copy.deepcopy(self.fields["rope_parameters"])
                self.fields["rope_parameters"] = nested
                nested.get("full_attention", nested)[name] = value

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.fields}, {self.execution})"

    @property
    def is_reward_model(self) -> bool:
        """Whether the model gives a text one score, and predicts no tokens."""
        return any(name.endswith(SCORING_CLASS) for name in self.fields.get("architectures") or ())

    def knows(self, name: str) -> bool:
        """Returns whether the config has a field of this name, or its family reads one."""
        common = (*COMMON_DEFAULTS, *NEVER_SUPPORTED, *OPTIONAL, *execution.FIELDS)
        return name in (*common, *self.fields, *self.defaults)

    def get(self, name: str, default: Any = None) -> Any:
        """Returns a field, or `default` if neither the config nor its family has it."""
        return getattr(self, name, default)

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with some fields or settings changed."""
        other = copy.deepcopy(self)
        PretrainedConfig.__init__(other, **changes)
        return other

    def add_basic_configurations(self, **settings: Any) -> None:
        """Changes how the model runs, in place. Settings that are None keep their values."""
        settings = {name: value for name, value in settings.items() if value is not None}
        idle = [name for name in settings if WITHOUT_EFFECT.fullmatch(name)]
        changes = {name: value for name, value in settings.items() if name not in idle}
        if unknown := [name for name in changes if name not in execution.FIELDS]:
            raise UserError(
                f"{unknown[0]} is not a setting of add_basic_configurations."
                f"{did_you_mean(unknown[0], execution.FIELDS)}"
            )
        if idle:
            note_no_effect(idle)
        self.execution = dataclasses.replace(self.execution, **changes)

    def architecture(self) -> Architecture:
        """Returns Llama's reading of the fields. A family extends it, and replaces what differs."""
        self.refuse(*(name for name in NEVER_SUPPORTED if name not in self.defaults))
        release_format(self.get("quantization_config"))  # refuses what cannot be expanded
        head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        return Architecture(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            layers=self.num_hidden_layers,
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=head_dim,
            mlp_size=self.intermediate_size,
            tied=self.tie_word_embeddings,
            init_std=self.initializer_range,
            padding_id=self.pad_token_id,
            rope=self.rope(self.rope_fields()),
            norm_eps=self.rms_norm_eps,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            activation=self.hidden_act,
            attention_dropout=self.attention_dropout or 0.0,
        )

    def with_tower(self, arch: Architecture) -> Architecture:
        """Returns the architecture that also reads images. A family that can overrides it."""
        raise UserError(
            f"A {self.model_type} model cannot read images here. docs/guides/images.md lists those "
            "that can."
        )

    def image_fields(self) -> dict[str, Any] | None:
        """Returns what `Imager` needs of the config, or None if the family reads no images."""
        return None

    def is_in_tower(self, name: str) -> bool:
        """Returns whether a module or tensor lies in a tower, which text never reaches."""
        return False

    def refuse(self, *names: str) -> None:
        """Raises a `UserError` if the config sets any of these fields."""
        if found := [name for name in names if self.get(name)]:
            raise UserError(
                f"The model's config sets {found[0]}, which is not supported for "
                f"{self.model_type}. Use a checkpoint without it."
            )

    def layer_kinds(self, default: Sequence[str], known: Collection[str]) -> tuple[str, ...]:
        """Returns each layer's type, by `layer_types` or else by `default`. All must be `known`."""
        kinds = tuple(self.layer_types or default)
        if unknown := set(kinds) - set(known):
            raise UserError(
                f"layer_types has {min(unknown)!r}. Only {' and '.join(known)} are supported."
            )
        return kinds

    def sliding_layers(self, default: list[bool]) -> tuple[bool, ...]:
        """Returns which layers have a window, by `layer_types` or else by `default`."""
        if not self.layer_types:
            return tuple(default)
        kinds = self.layer_kinds((), known=("full_attention", "sliding_attention"))
        return tuple(kind == "sliding_attention" for kind in kinds)

    def rope_fields(self) -> dict[str, Any]:
        """Returns RoPE's settings in transformers 5's form, from either spelling."""
        given = dict(self.get("rope_scaling") or self.get("rope_parameters") or {})
        if any(isinstance(value, dict) for value in given.values()):
            raise UserError(
                f"rope_parameters by layer type is not supported for {self.model_type}."
            )
        theta = (self.get("rope_parameters") or {}).get("rope_theta", self.rope_theta)
        fields = {"rope_type": given.pop("type", "default"), "rope_theta": theta} | given
        original = self.get("original_max_position_embeddings")
        if fields["rope_type"] in SCALED_FROM_ORIGINAL and original:
            fields["original_max_position_embeddings"] = original
        return fields

    def sliding_rope_fields(self) -> dict[str, Any] | None:
        """Returns the settings of the layers with a window, if those have a RoPE of their own."""
        return None

    def rope(self, fields: Mapping[str, Any]) -> Rope:
        """Returns the RoPE for this model's heads, from settings like `rope_fields()`."""
        head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        return make_rope(fields, head_dim, self.max_position_embeddings)

    def standard_name(self, stored: str) -> str | None:
        """Returns a stored tensor's name as transformers gives it today.

        None means that the model does not use it. An export then copies it from the base.
        """
        return None if stored.endswith("rotary_emb.inv_freq") else stored

    def weight_mappings(self) -> Sequence[WeightMapping]:
        """Returns how checkpoints differ from the declared tensors, after `standard_name`.

        By default, experts may be stored fused or apart, and are exported apart.
        """
        return fused_experts(self.renames, exported=False)

    def exported_token_ids(self, token_ids: Mapping[str, int]) -> dict[str, Any]:
        """Returns the fields that an export sets, after a run has chosen these special tokens."""
        return dict(token_ids)

    def as_given(self) -> dict[str, Any]:
        """Returns what `config_from_dict` turns back into this config."""
        return self.fields | {"model_type": self.model_type}

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields for `config.json`, with the spellings that transformers 4 needs."""
        classes = self.fields["architectures"] if self.is_reward_model else [self.torch_class]
        fields = self.fields | {"model_type": self.model_type, "architectures": classes}
        fields.pop("quantization_config", None)  # an export is expanded
        if self.is_in_transformers_4 and self.architecture().rope is not None:
            scaling = self.rope_fields()
            fields["rope_theta"] = scaling.pop("rope_theta")
            fields["rope_scaling"] = None if scaling["rope_type"] == "default" else scaling
        return fields | {"tie_word_embeddings": self.tie_word_embeddings}
