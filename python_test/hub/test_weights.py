import json

import jax
import numpy as np
import pytest

import easydel_like
from easydel_like import UserError
from easydel_like.outputs.opening import open_model
from support import FAMILIES, tensors_in, write_model

QUERY = "model.layers.1.self_attn.q_proj.weight"


@pytest.mark.parametrize("family", FAMILIES)
def test_load_then_export_is_bit_exact(tmp_path, family):
    base = write_model(tmp_path / "base", family, dtype="bfloat16")
    easydel_like.export(base, tmp_path / "out", sharding_array=[1, 2, 2, 2])
    before, after = tensors_in(base), tensors_in(tmp_path / "out")
    assert {name: (x.dtype, x.shape, x.tobytes()) for name, x in after.items()} == {
        name: (x.dtype, x.shape, x.tobytes()) for name, x in before.items()
    }


def test_each_device_holds_its_share_of_every_matrix(tmp_path):
    params = (
        open_model(write_model(tmp_path / "base", "mixtral"), sharding_array=[1, 2, 2, 2])
        .load()
        .params
    )
    for path, array in jax.tree.leaves_with_path(params):
        if path[-1].key != "scale" and path[-2].key != "gate":
            assert array.addressable_shards[0].data.size == array.size / 8, path


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(QUERY), f"missing: {QUERY}"),
        (lambda tensors: tensors.update({"score.weight": tensors[QUERY]}), "extra: score.weight"),
        (lambda tensors: tensors.update({QUERY: tensors[QUERY][:5]}), f"misshapen: {QUERY}"),
        (lambda tensors: tensors.update({QUERY: tensors[QUERY].astype("int8")}), f"{QUERY}.* I8"),
    ],
)
def test_a_checkpoint_that_does_not_match_is_refused_by_name(tmp_path, edit, message):
    with pytest.raises(UserError, match=message):
        open_model(write_model(tmp_path / "base", edit=edit)).load()


def test_a_head_that_the_config_ties_must_equal_the_embeddings(tmp_path):
    def with_head(offset):
        return lambda tensors: tensors.update(
            {"lm_head.weight": tensors["model.embed_tokens.weight"] + offset}
        )

    assert (
        "lm_head"
        not in open_model(write_model(tmp_path / "same", "qwen2", edit=with_head(0))).load().params
    )
    with pytest.raises(UserError, match="tie_word_embeddings"):
        open_model(write_model(tmp_path / "other", "qwen2", edit=with_head(1))).load()


def test_the_original_gpt2_layout_loads(tmp_path):
    def as_released(tensors):
        renamed = {name.removeprefix("transformer."): tensors.pop(name) for name in list(tensors)}
        tensors.update(renamed | {"h.0.attn.bias": np.ones((1, 1, 4, 4), "float32")})

    base = write_model(tmp_path / "base", "gpt2", edit=as_released)
    kernel = open_model(base).load().params["model"]["layers"]["self_attn"]["qkv_proj"]["kernel"]
    np.testing.assert_array_equal(kernel[1], tensors_in(base)["h.1.attn.c_attn.weight"])


def test_broken_folders_are_named(tmp_path):
    base = write_model(tmp_path / "base")
    weights = base / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(UserError, match=r"model\.safetensors is damaged"):
        open_model(base).load()
    weights.unlink()
    (base / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {QUERY: "part-2.safetensors"}})
    )
    with pytest.raises(UserError, match=r"part-2\.safetensors"):
        open_model(base).load()
    with pytest.raises(UserError, match="no folder"):
        open_model(tmp_path / "absent")
