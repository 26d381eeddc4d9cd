"""Lowers whole steps for a TPU, which needs no libtpu.

Pallas refuses here what interpret mode lets pass, such as a block of a wrong shape or a primitive
that Mosaic lacks. Layouts and fast memory are left to the compiler, in test_tpu_compiler.py.
"""

import dataclasses
import re

import jax
import pytest

from easydel_core.lora import merge
from easydel_like.models.config import config_from_dict
from easydel_like.planning.plan import step_of
from easydel_like.sampling.choosing import Sampling
from easydel_like.sampling.programs import Until, empty_rows
from easydel_like.sampling.sampler import Sampler, SamplerSize
from families.store import keywords_of
from planning.for_tpu import V4, V5E, job_of, mesh_of, traced, traced_step
from support import LORA, model_config

pytestmark = pytest.mark.slow

FLASH = {"flash_attention_forward", "flash_attention_backward"}
FROZEN_HEAD = {"cross_entropy_forward", "cross_entropy_dx"}
DELTA_RULE = {"delta_rule_forward", "delta_rule_backward"}
GROUPED_MATMUL = {"kernel"}  # megablox gives its own no name


def kernels_in(program, device, job):
    """Lowers a traced program, and names its kernels."""
    with jax.sharding.use_abstract_mesh(mesh_of(device, job)):
        lowered = program.lower(lowering_platforms=("tpu",))
    return set(re.findall(r'kernel_name = "(\w+)"', lowered.as_text()))


def kernels_of_step(device, job):
    return kernels_in(traced_step(device, job), device, job)


def test_a_ring_lowers():
    job = job_of(model_config("llama"), sharding_array=[1, 2, 2, 2])
    assert kernels_of_step(V4, job) == FLASH


def test_pairs_lower_with_8_bit_matmuls():
    job = job_of(model_config("llama"), **LORA, rl="dpo", int8_matmul=True)
    assert kernels_of_step(V5E, job) == FLASH | FROZEN_HEAD


def test_pairs_that_share_a_prefix_lower():
    job = job_of(model_config("llama"), **LORA, rl="dpo")
    step = step_of(job)
    step = dataclasses.replace(step, shape=dataclasses.replace(step.shape, shares_prefix=True))
    program = traced(V4, job, step.train_step, step.abstract_inputs)
    assert kernels_in(program, V4, job) == FLASH


def test_recurrences_and_travelling_tokens_lower():
    model = config_from_dict(keywords_of("qwen3_next"))
    job = job_of(model, **LORA, expert_parallel=True, sharding_array=[4, 2, 1, 1])
    assert kernels_of_step(V5E, job) == FLASH | FROZEN_HEAD | DELTA_RULE | GROUPED_MATMUL


NGRAMS = {"ple_layer_ids": [2], "eos_token_id": 248044}


@pytest.mark.parametrize(
    ("model_type", "fields", "kernels"),
    [
        ("qwen4", {"text_config": {}}, DELTA_RULE),
        ("qwen4_moe", {"text_config": NGRAMS}, DELTA_RULE | GROUPED_MATMUL),
        ("qwen4_exp_text", NGRAMS | {"indexer_budget": 4096}, FLASH | DELTA_RULE | GROUPED_MATMUL),
        ("lfm3", {}, FLASH),
        ("lfm2_moe", {"full_attn_idxs": [2, 6, 10, 14, 18, 21]}, FLASH | GROUPED_MATMUL),
        ("olmo_hybrid", {}, FLASH | DELTA_RULE),
        ("minimax_m2", {}, FLASH | GROUPED_MATMUL),
        ("mistral4", {}, FLASH | GROUPED_MATMUL),
        ("glm_moe_dsa", {"index_topk_freq": 4}, GROUPED_MATMUL),
        ("deepseek_v32", {"index_topk": 4096}, FLASH | GROUPED_MATMUL),
        ("qwen2_moe", {}, FLASH | GROUPED_MATMUL),
        ("glm4", {}, FLASH),
        ("seed_oss", {}, FLASH),
        ("cohere2", {}, FLASH),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_released_size_lowers(model_type, fields, kernels):
    """A family's defaults are a release's sizes. An indexer's budget is 2,048 unless it is set."""
    model = config_from_dict({"model_type": model_type} | fields)
    job = job_of(model, **LORA, sequence_len=4096)
    assert kernels_of_step(V5E, job) - FROZEN_HEAD == kernels


def test_decoding_lowers():
    job = job_of(model_config("llama"), **LORA)
    programs = Sampler.of(job.model, job.mesh, Sampling(), SamplerSize(8, 128, 2, None)).programs
    with jax.set_mesh(job.mesh):
        placed = (merge(*job.spec.abstract), programs.abstract_cache)
    on_host = (empty_rows(programs.rows, programs.capacity), Until(1, 1))
    kernels = kernels_in(traced(V5E, job, programs._decode, placed, *on_host), V5E, job)
    assert kernels == {"cache_write", "decode_attention"}
