"""A user's changes to a model's config: checked, and written so that no other field is lost."""

from collections.abc import Mapping
from typing import Any

from easydel_core.errors import UserError, did_you_mean
from easydel_like.models.config import COMMON_DEFAULTS, PretrainedConfig

FULL = "full_attention"
SLIDING = "sliding_attention"
ROPE_KEYS = ("rope_scaling", "rope_parameters")
SHARE = "partial_rotary_factor"
ORIGINAL = "original_max_position_embeddings"
BESIDE_ROPE = ("rope_theta", SHARE, ORIGINAL)  # a config may have these outside ROPE_KEYS too
OF_EVERY_TYPE = ("rope_type", "rope_theta", SHARE)
OF_TYPE = {
    "linear": {"factor"},
    "proportional": {"factor"},
    "llama3": {"factor", ORIGINAL, "low_freq_factor", "high_freq_factor"},
    "longrope": {"factor", ORIGINAL, "attention_factor", "short_factor", "long_factor"},
    "yarn": {"factor", ORIGINAL, "attention_factor", "beta_fast", "beta_slow", "truncate"}
    | {"mscale", "mscale_all_dim"},
}
OF_SOME_TYPE: set[str] = set().union(*OF_TYPE.values())


def refuse_unknown_fields(model: PretrainedConfig, overrides: Mapping[str, Any]) -> None:
    """Refuses a field that neither the model's config.json nor its family has."""
    for name in overrides:
        if not model.knows(name):
            hint = (
                did_you_mean(name, {*model.fields, *model.defaults, *COMMON_DEFAULTS})
                or " Remove it."
            )
            raise UserError(
                f"overrides_of_model_config has {name}, and {model.model_type} has no such "
                f"field.{hint}"
            )


def with_whole_rope(model: PretrainedConfig, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the overrides with all of RoPE's settings, in each spelling that the config uses.

    `model.replace` then changes only the settings that the user named.
    """
    if not overrides.keys() & {*ROPE_KEYS, *BESIDE_ROPE}:
        return dict(overrides)
    sliding = model.sliding_rope_fields()
    changes: dict[str, Any] = {}
    of_sliding: Mapping[str, Any] = {}
    for key in filter(overrides.__contains__, ROPE_KEYS):
        given = dict(_mapping(key, overrides[key] or {"rope_type": "default"}))
        if sliding is not None:  # settings for no type of layer are the full layers'
            of_sliding = _mapping(SLIDING, given.pop(SLIDING, of_sliding))
            given |= _mapping(FULL, given.pop(FULL, {}))
        changes |= given
    fields = model.rope_fields()
    changes |= {x: overrides[x] for x in BESIDE_ROPE if x in overrides and x in fields}
    full = _changed(fields, changes)

    whole = dict(overrides)
    whole["rope_parameters"] = full
    if sliding is not None:
        if "rope_local_base_freq" in overrides:
            of_sliding = {**of_sliding, "rope_theta": overrides["rope_local_base_freq"]}
        whole["rope_parameters"] = {FULL: full, SLIDING: _changed(sliding, of_sliding)}
    if "rope_scaling" in overrides or model.get("rope_scaling"):
        scaling = {name: value for name, value in full.items() if name != "rope_theta"}
        whole["rope_scaling"] = None if full["rope_type"] == "default" else scaling
    return whole | {name: full[name] for name in BESIDE_ROPE if name in full and model.get(name)}


def _mapping(key: str, value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise UserError(
            f"In overrides_of_model_config, {key} is {value!r:.80}: expected a mapping, such as "
            "{rope_type: yarn, factor: 4}."
        )
    return value


def _changed(fields: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns one RoPE's settings with the changes, less those that a new type does not have."""
    changes = {"rope_type" if name == "type" else name: x for name, x in changes.items()}
    kind = changes.get("rope_type", fields["rope_type"])
    foreign = OF_SOME_TYPE - OF_TYPE.get(kind, set())
    kept = {name: x for name, x in fields.items() if name not in foreign and name != "type"}
    known = {*OF_EVERY_TYPE, *OF_TYPE.get(kind, ()), ORIGINAL, *kept}
    is_supported = kind == "default" or kind in OF_TYPE  # another is refused by its name later
    for name in changes:
        if name not in known and is_supported:
            hint = " Set rope_type too." if name in foreign else did_you_mean(name, known)
            raise UserError(
                f"overrides_of_model_config has {name}, which RoPE of the type {kind!r} does not "
                f"have.{hint}"
            )
    return kept | changes
