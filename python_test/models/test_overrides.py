"""An override changes the field that it names, and no other."""

import json

import pytest

from easydel_like import UserError, load_config
from easydel_like.assembly.base import open_base
from easydel_like.models.config import config_from_dict
from families.store import keywords_of
from support import model_config

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
THETA = {"rope_theta": 5e5}
SPELLINGS = {
    "transformers 4": THETA | {"rope_scaling": LLAMA3},
    "transformers 5": {"rope_parameters": LLAMA3 | THETA},
    "both": THETA | {"rope_scaling": LLAMA3, "rope_parameters": LLAMA3 | THETA},
}


def overridden(model, **overrides):
    config = load_config({"base_model": "x", "overrides_of_model_config": overrides})
    base = open_base(config.replace(base_model=""), model)
    stored = json.loads(json.dumps(base.keys["overrides_of_model_config"]))
    assert model.replace(**stored).architecture() == base.model.architecture()
    assert config_from_dict(base.model.to_dict()).architecture() == base.model.architecture()
    return base.model.architecture()


@pytest.mark.parametrize("base", SPELLINGS.values(), ids=SPELLINGS)
@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"factor": 2.0}, LLAMA3 | THETA | {"factor": 2.0}),
        ({"rope_theta": 7.0}, LLAMA3 | {"rope_theta": 7.0}),
        ({"type": "linear", "factor": 3.0}, THETA | {"rope_type": "linear", "factor": 3.0}),
        (None, THETA),
    ],
)
def test_one_field_of_rope_leaves_the_others(base, key, change, expected):
    twin = model_config(rope_parameters=expected)
    assert overridden(model_config(**base), **{key: change}) == twin.architecture()


def test_a_field_beside_rope_wins_over_its_nested_copy():
    def phi(share):
        return model_config("phi3", rope_parameters=THETA | {"partial_rotary_factor": share})

    assert overridden(phi(0.5), partial_rotary_factor=0.25) == phi(0.25).architecture()


@pytest.mark.parametrize("case", ["gemma3", "gemma4", "olmo3"])
@pytest.mark.parametrize("kind", ["full_attention", "sliding_attention"])
def test_one_type_of_layer_leaves_the_other(case, kind):
    keywords = keywords_of(case)
    model = config_from_dict(keywords.get("text_config", keywords) | text_type(keywords))
    ropes = {
        "full_attention": model.rope_fields(),
        "sliding_attention": model.sliding_rope_fields(),
    }
    ropes[kind] |= {"rope_theta": 77.0}
    twin = model.replace(rope_parameters=ropes).architecture()
    assert twin != model.architecture()
    assert overridden(model, rope_parameters={kind: {"rope_theta": 77.0}}) == twin


def text_type(keywords):
    return {"model_type": keywords["model_type"] + "_text" * ("text_config" in keywords)}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rms_norm_epz": 0.1}, "Did you mean 'rms_norm_eps'"),
        ({"architecture": "x"}, "no such field"),
        ({"rope_parameters": {"rope_thetta": 1e6}}, "Did you mean 'rope_theta'"),
        ({"rope_scaling": {"factor": 4}}, "Set rope_type too"),
        ({"rope_scaling": "yarn"}, "expected a mapping"),
    ],
)
def test_a_field_that_would_do_nothing_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        overridden(model_config(), **overrides)


def test_a_run_of_an_earlier_release_keeps_its_literal_reading():
    overrides = {"rope_parameters": {"rope_type": "linear", "factor": 2.0}, "unread": 1}
    config = load_config(base_model="x", overrides_of_model_config=overrides, data_version=1)
    base = open_base(config.replace(base_model=""), model_config(**SPELLINGS["transformers 5"]))
    assert base.model.rope_fields()["rope_theta"] == 1e4
