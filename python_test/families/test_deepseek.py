"""What DeepSeek's and GLM's releases hold beyond that which transformers saves."""

import pytest

from easydel_like import UserError
from easydel_like.models.config import config_from_dict
from families.store import keywords_of


@pytest.mark.parametrize("name", ["deepseek_v3", "glm4_moe", "glm4_moe_lite"])
def test_only_the_layer_for_multi_token_prediction_is_skipped(name):
    config = config_from_dict(keywords_of(name))  # it has two layers
    kept = [n for n in (1, 2, 3, 20) if config.standard_name(f"model.layers.{n}.enorm.weight")]
    assert kept == [1, 3, 20]


@pytest.mark.parametrize(
    "field", [{"scoring_func": "softmax"}, {"moe_layer_freq": 2}, {"mlp_layer_types": ["dense"]}]
)
def test_routing_that_we_do_not_compute_is_refused(field):
    with pytest.raises(UserError, match=next(iter(field))):
        config_from_dict(keywords_of("glm4_moe_lite") | field).architecture()
