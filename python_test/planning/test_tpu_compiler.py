"""Compiles for TPUs that are not there. Nothing here is a timing."""

import json
import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import easydel_like
from easydel_core import QuantizedWeight, linear, make_mesh
from easydel_core.linear_loss import linear_cross_entropy
from easydel_like.models.config import config_from_dict
from easydel_like.models.parameters import parameters_of
from easydel_like.planning.hlo import work_of
from easydel_like.planning.slices import slice_devices
from families.store import CASES, keywords_of
from support import FAMILIES, LORA, model_config, run_command

pytestmark = pytest.mark.tpu_compiler

MIB = 2**20
WIDE = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 8,
    "num_hidden_layers": 8,
    "vocab_size": 32000,
}


def keys_for(folder, family="llama", model=WIDE, **keys):
    (folder / "config.json").write_text(json.dumps(model_config(family, **model).as_given()))
    return {"base_model": str(folder), "sequence_len": 1024, "gradient_checkpointing": True} | keys


def kernels_in(plan):
    return {
        line.split("=")[0].strip(" %").split(".")[0]
        for line in plan.hlo.splitlines()
        if "tpu_custom_call" in line
    }


OLDER_CASES = ("gemma3", "qwen3")  # which are among FAMILIES too
WRAPPERS = ("gemma4_unified", "mistral3", "qwen3_5", "qwen3_5_moe")  # of another case's decoder
NEWER = [name for name in CASES if name not in OLDER_CASES + WRAPPERS]
WAYS = {"v4-8": {}, "v5e-4": LORA | {"adapter": "qlora"}}


@pytest.mark.parametrize("tpu", WAYS)
@pytest.mark.parametrize("family", [*FAMILIES, *(f"case {name}" for name in NEWER)])
@pytest.mark.exhaustive
def test_every_family_compiles_with_its_kernels(tmp_path, family, tpu):
    if family in FAMILIES:
        model = model_config(family)
    else:
        model = config_from_dict(keywords_of(family.removeprefix("case ")))
    (tmp_path / "config.json").write_text(json.dumps(model.as_given()))
    keys = {"base_model": str(tmp_path), "sequence_len": 128, "gradient_checkpointing": True}
    plan = easydel_like.plan(keys | WAYS[tpu], tpu=tpu)
    kernels = " ".join(kernels_in(plan))
    assert plan.fits
    assert "flash_attention_backward" in kernels
    assert ("gmm" in kernels) == any(x.experts for x in parameters_of(model).values())


def test_tokens_reach_their_experts_and_a_frozen_base_is_multiplied_in_eight_bits(tmp_path):
    keys = keys_for(tmp_path, "mixtral", {}, sequence_len=128, max_steps=3600, **LORA)
    plan = easydel_like.plan(keys, tpu="v5e-4", expert_parallel=True, int8_matmul=True)
    assert {"gmm", "flash_attention_backward"} <= kernels_in(plan)
    assert re.search(r"s32\[[\d,]+\]\S* convolution\(", plan.hlo)
    assert "one round if routing is even" in str(plan)
    figures = plan.estimates
    assert figures["network_seconds"] == pytest.approx(figures["collective_bytes"] / (2 * 45e9))
    assert figures["step_seconds"] == max(figures["network_seconds"], figures["compute_seconds"])
    assert figures["chip_hours"] == pytest.approx(4 * figures["step_seconds"])


def test_a_small_workload_keeps_its_memory_and_offloading_moves_it_to_the_host(tmp_path):
    keys = keys_for(tmp_path, sequence_len=256)
    plan, offloaded = (
        easydel_like.plan(keys, tpu="v4-8", fsdp_offload_params=on, activation_offloading=on)
        for on in (False, True)
    )
    parameters = 8 * (2.5 * 1024**2 + 3 * 1024 * 4096) + 2 * 32000 * 1024
    moments = 2 * 4 * parameters / 4
    layer_inputs = 8 * 256 * 1024 * 2
    assert plan.memory["optimizer_bytes"] == pytest.approx(moments, rel=0.01)
    assert plan.peak_hbm_bytes < 2 * moments + 64 * MIB  # with the weights and their gradients
    assert offloaded.memory["optimizer_on_host_bytes"] == pytest.approx(moments, rel=0.01)
    assert offloaded.memory["activations_on_host_bytes"] == pytest.approx(layer_inputs, rel=0.05)
    assert offloaded.estimates["host_bytes"] == pytest.approx(
        2 * (moments + layer_inputs), rel=0.01
    )
    assert offloaded.peak_hbm_bytes < plan.peak_hbm_bytes - 0.25 * moments


def test_a_ring_overlaps_its_transfers_and_a_quantised_base_crosses_the_network_in_four_bits(
    tmp_path,
):
    plan = easydel_like.plan(
        keys_for(tmp_path, **LORA, load_in_4bit=True, sharding_array=[1, 1, 1, 4]), tpu="v4-8"
    )
    gathered = [
        line.partition(" all-gather")[0] for line in plan.hlo.splitlines() if " all-gather" in line
    ]
    of_mlp = [result for result in gathered if "1024,4096]" in result]
    assert of_mlp
    assert all("s4[" in result for result in of_mlp)
    assert "collective-permute-start" in plan.hlo
    assert "flash_attention_forward" in kernels_in(plan)


@pytest.mark.parametrize("keys", [{}, {"load_in_4bit": True}])
@pytest.mark.exhaustive
def test_the_stack_of_experts_is_never_copied(tmp_path, keys):
    model = WIDE | {"num_hidden_layers": 32, "num_local_experts": 16, "intermediate_size": 2048}
    attention = {"lora_target_linear": False, "lora_target_modules": ["q_proj"]}
    plan = easydel_like.plan(
        keys_for(tmp_path, "mixtral", model, **LORA | attention, **keys), tpu="v5e-4"
    )
    assert (
        plan.memory["activations_and_gradients_bytes"] < 0.7 * plan.memory["frozen_weights_bytes"]
    )


def test_a_quantised_matrix_is_never_held_in_float32():
    place = NamedSharding(make_mesh((1, 1, 1, 1), slice_devices("v5e-4")[:1]), PartitionSpec())
    shapes = [((2048, 8192), jnp.bfloat16), ((8192, 16384), jnp.int4), ((128, 16384), jnp.float32)]
    x, *parts = (jax.ShapeDtypeStruct(*shape, sharding=place) for shape in shapes)
    compiled = jax.jit(linear).lower(x, QuantizedWeight(*parts)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * 8192 * 16384


@pytest.mark.parametrize(
    ("tpu", "dtype"),
    [
        ("v4-8", "bfloat16"),
        pytest.param("v5e-4", "float32", marks=pytest.mark.exhaustive),
        pytest.param("v5p-8", "bfloat16", marks=pytest.mark.exhaustive),
        ("v6e-4", "bfloat16"),
    ],
)
def test_the_fused_loss_compiles_and_declares_its_three_matmuls(tpu, dtype):
    mesh = make_mesh((1, 2, 2, 1), slice_devices(tpu))
    shapes = [
        ((2, 512, 4096), dtype),
        ((8192, 4096), dtype),
        ((2, 512), jnp.int32),
        ((2, 512), jnp.float32),
    ]
    inputs = [
        jax.ShapeDtypeStruct(*shape, sharding=NamedSharding(mesh, PartitionSpec()))
        for shape in shapes
    ]
    loss = jax.grad(partial(linear_cross_entropy, soft_cap=30.0, pallas=True), (0, 1), has_aux=True)
    with (
        jax.set_mesh(mesh),
        jax.default_matmul_precision("highest" if dtype == "float32" else None),
    ):
        text = jax.jit(loss).lower(*inputs).compile().as_text()
    assert work_of(text).kernel_flops == 3 * 2 * 1024 * 8192 * 4096 / 4


def test_a_job_that_does_not_fit_is_a_result_with_advice_and_auto_makes_it_fit(tmp_path):
    keys = keys_for(tmp_path, **LORA, global_batch_size=512, gradient_checkpointing=False)
    (tmp_path / "job.yaml").write_text(json.dumps(keys))
    done = run_command("plan", tmp_path / "job.yaml", "--tpu", "v5e-4", "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["fits"]) == (1, False)
    assert result["peak_hbm_bytes"] > result["hbm_limit_bytes"]
    assert "gradient_checkpointing: true" in result["advice"][0]
    found = easydel_like.plan(keys, tpu="v5e-4", auto=True)
    assert found.fits
    assert found.settings["global_batch_size"] == 512
    assert 0 < found.estimates["mfu"] < 1


def test_a_tpu7x_has_a_device_for_each_core_and_compiles_the_step(tmp_path):
    assert [device.device_kind for device in slice_devices("v7x-8")] == ["TPU7x"] * 8
    plan = easydel_like.plan(keys_for(tmp_path, model={}, sequence_len=128, **LORA), tpu="tpu7x-8")
    assert plan.fits
    assert 0 < plan.estimates["mfu"] < 1


def test_an_online_job_decodes_in_place_with_its_weights_where_they_are(tmp_path):
    keys = keys_for(tmp_path, model=WIDE | {"num_hidden_layers": 4}, sequence_len=512, **LORA)
    keys |= {"rl": "grpo", "reward_funcs": ["never.imported"], "max_completion_length": 384}
    plan = easydel_like.plan(keys, tpu="v5e-4", global_batch_size=16)
    assert plan.estimates["step_seconds"] > plan.estimates["sampling_seconds"] > 0
    assert plan.memory["while_sampling_bytes"] >= 4 * 4 * 512 * 2 * 2 * 128 * 2  # a chip's cache
    assert "decode_attention" in plan.decode_hlo
    assert not re.search(r"\[4,4,2,512,256\]\S* copy\(", plan.decode_hlo)
    assert work_of(plan.decode_hlo).received_bytes < plan.memory["frozen_weights_bytes"] / 4
