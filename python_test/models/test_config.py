import copy
import pickle

import pytest

from easydel_like import LanguageModel, LlamaConfig, UserError
from easydel_like.models.config import FAMILIES, config_from_dict
from support import FAMILIES as SMALL_FAMILIES
from support import model_config

SETTINGS = {
    "axis_dims": (1, 2, 2, 2),
    "attn_mechanism": "ring",
    "block_q": 256,
    "block_k": 128,
    "block_k_major": 512,
    "use_scan_mlp": True,
    "scan_mlp_chunk_size": 7,
    "gradient_checkpointing": "save_attention",
    "kernels": "xla",
}


class Forgetful(LlamaConfig):
    def __init__(self, use_scan_mlp=False, block_q=None, **rest):
        super().__init__(hidden_size=64)


@pytest.mark.parametrize("family", [*FAMILIES.values(), Forgetful])
def test_no_subclass_can_lose_a_setting(family):
    config = family(**SETTINGS)
    for kept in (
        config,
        copy.deepcopy(config),
        pickle.loads(pickle.dumps(config)),
        config.replace(vocab_size=9),
    ):
        assert {name: getattr(kept, name) for name in SETTINGS} == SETTINGS


def test_basic_configurations_change_in_place_and_keep_the_rest(messages):
    config = LlamaConfig(use_scan_mlp=True)
    config.add_basic_configurations(attn_mechanism="normal", block_b=1)
    assert (config.attn_mechanism, config.use_scan_mlp) == ("vanilla", True)
    assert "block_b" in messages.text
    with pytest.raises(UserError, match="attn_mechanism"):
        config.add_basic_configurations(attn_mechansim="ring")


def test_both_spellings_of_rope_read_alike_and_the_older_is_always_written():
    scaling = {"rope_type": "linear", "factor": 2.0}
    new, old = (
        model_config(rope_parameters=scaling | {"rope_theta": 2.5e5}),
        model_config(rope_theta=2.5e5, rope_scaling=scaling),
    )
    assert new.architecture() == old.architecture() != model_config().architecture()
    assert new.architecture().rope.frequencies[1] == pytest.approx(2.5e5 ** (-2 / 8) / 2)
    assert (new.to_dict()["rope_theta"], new.to_dict()["rope_scaling"]) == (2.5e5, scaling)


@pytest.mark.parametrize("family", SMALL_FAMILIES)
def test_an_exported_config_describes_the_same_model(family):
    config = model_config(family)
    assert config_from_dict(config.to_dict()).architecture() == config.architecture()


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", {"model_type": "mamba"}, "mamba"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor"),
        ("llama", {"hidden_act": "xielu"}, "xielu"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("gemma2", {"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(family, changes, named):
    with pytest.raises(UserError, match=named):
        LanguageModel(model_config(family, **changes))
