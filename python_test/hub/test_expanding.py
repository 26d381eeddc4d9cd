"""Quantised releases, against their formulas applied to one entry at a time."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import easydel_like
from easydel_core.errors import UserError
from easydel_like.hub.expanding import expanded
from easydel_like.hub.tensors import list_tensors
from easydel_like.models.released import release_format
from support import tensors_in, write_model

FP8 = ml_dtypes.float8_e4m3fn
BLOCKS = {"quant_method": "fp8", "weight_block_size": [4, 3]}
PER_TENSOR = {"quant_method": "fp8", "weight_block_size": None}
MXFP4 = {"quant_method": "mxfp4"}
CODES = np.random.default_rng(0).normal(0, 50, (2, 10, 8)).astype(FP8)


def opened(folder, tensors, description):
    save_file(tensors, folder / "model.safetensors")
    return expanded(list_tensors([folder / "model.safetensors"]), release_format(description))


def test_any_slice_of_mxfp4_has_the_values_of_its_codes(tmp_path):
    rng = np.random.default_rng(0)
    blocks = rng.integers(256, size=(2, 5, 3, 16), dtype=np.uint8)
    scales = rng.integers(120, 131, size=(2, 5, 3), dtype=np.uint8)
    expected = np.empty((2, 96, 5))
    for expert, row, column in np.ndindex(expected.shape):
        byte = int(blocks[expert, column, row // 32, row % 32 // 2])
        code = byte // 16 if row % 2 else byte % 16
        sign, exponent, mantissa = code // 8, code // 2 % 4, code % 2
        size = (1 + mantissa / 2) * 2.0 ** (exponent - 1) if exponent else mantissa / 2
        scale = 2.0 ** (int(scales[expert, column, row // 32]) - 127)
        expected[expert, row, column] = (-1) ** sign * size * scale

    stored = {"w_blocks": blocks, "w_scales": scales, "table": np.ones(4, ml_dtypes.bfloat16)}
    tensors = opened(tmp_path, stored, MXFP4)
    assert tensors.keys() == {"w", "table"}
    assert (tensors["w"].shape, tensors["w"].dtype) == (expected.shape, ml_dtypes.bfloat16)
    for index in [(), np.s_[1:, 24:72, 1:4], np.s_[:1, 33:34], np.s_[:, 64:, :]]:
        np.testing.assert_array_equal(tensors["w"].read(index).astype(float), expected[index])


def test_any_slice_of_fp8_is_scaled_by_its_block_even_a_short_one(tmp_path):
    scales = np.random.default_rng(1).uniform(1, 2, (2, 3, 3)).astype(np.float32)
    expected = CODES.astype(np.float32)
    for expert, row, column in np.ndindex(expected.shape):
        expected[expert, row, column] *= scales[expert, row // 4, column // 3]
    stored = {"all": CODES, "all_scale_inv": scales, "one": CODES[1], "one_scale_inv": scales[1]}
    tensors = opened(tmp_path, stored, BLOCKS)
    for index in [(), np.s_[3:9, 2:7], np.s_[8:, :]]:
        np.testing.assert_array_equal(tensors["one"].read(index), expected[1][index])
    np.testing.assert_array_equal(tensors["all"].read(np.s_[1:, 5:]), expected[1:, 5:])


@pytest.mark.parametrize("scale", [np.array(0.25, ml_dtypes.bfloat16), np.array([125], np.uint8)])
def test_fp8_may_have_one_scale_for_a_tensor(tmp_path, scale):
    stored = {"a.weight": CODES[0], "a.weight_scale_inv": scale, "a.activation_scale": scale}
    tensors = opened(tmp_path, stored, PER_TENSOR)
    assert tensors.keys() == {"a.weight"}
    expected = CODES[0, 2:5].astype(np.float32) / 4
    np.testing.assert_array_equal(tensors["a.weight"].read(np.s_[2:5,]), expected)


@pytest.mark.parametrize(
    ("stored", "description", "message"),
    [
        ({}, {"quant_method": "gptq"}, "'gptq'.*unquantised checkpoint"),
        ({}, BLOCKS | {"fmt": "e5m2"}, "e5m2"),
        ({}, BLOCKS | {"weight_block_size": [0, 4]}, "two positive numbers"),
        ({"w": CODES[0]}, BLOCKS, "has no w_scale_inv"),
        ({"w": CODES[0], "w_scale_inv": np.ones((2, 3), np.float32)}, BLOCKS, "does not fit"),
        ({"w_blocks": np.zeros((2, 3, 16), np.uint8)}, MXFP4, "is not MXFP4"),
    ],
)
def test_other_forms_are_refused(tmp_path, stored, description, message):
    with pytest.raises(UserError, match=message):
        opened(tmp_path, stored, description)


def test_a_release_is_exported_expanded_in_the_dtype_of_its_other_tensors(tmp_path):
    expected = {}

    def quantise(tensors):
        for name, tensor in list(tensors.items()):
            expected[name] = tensor
            if name.endswith("_proj.weight"):
                tensors[name] = (tensor * 64).astype(FP8)
                tensors[f"{name}_scale_inv"] = np.array(1 / 64, np.float32)
                expected[name] = (tensors[name].astype(np.float32) / 64).astype(tensor.dtype)

    base = write_model(
        tmp_path / "base", dtype="bfloat16", edit=quantise, quantization_config=PER_TENSOR
    )
    easydel_like.export(base, tmp_path / "out")
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())
    exported = tensors_in(tmp_path / "out")
    assert {name: x.tobytes() for name, x in exported.items()} == {
        name: x.tobytes() for name, x in expected.items()
    }
