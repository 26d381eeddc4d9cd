"""Bounds on the FLOPs, saved activations and gathered bytes of full-size steps, with no libtpu.

Each bound is a formula, and a planted fault shows that it can fail.
"""

import pytest

from easydel_like.models import execution
from easydel_like.models.config import config_from_dict
from easydel_like.planning.hlo import work_of
from easydel_like.planning.plan import step_of
from planning.for_tpu import V4, job_of, traced_step
from planning.traced_work import work_in

pytestmark = pytest.mark.slow

# Llama 8B, with a row on each of 8 devices.
LAYERS, WIDTH, KEYS, MLP, VOCABULARY = 32, 4096, 1024, 14336, 128256
RANK, LENGTH, DEVICES = 16, 2048, 8
TOKENS = DEVICES * LENGTH
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": LAYERS,
    "hidden_size": WIDTH,
    "intermediate_size": MLP,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": VOCABULARY,
}
MATRICES = [(WIDTH, WIDTH), (WIDTH, KEYS)] * 2 + [(WIDTH, MLP)] * 3
BODY = LAYERS * sum(inputs * outputs for inputs, outputs in MATRICES)
RECOMPUTED = BODY - LAYERS * WIDTH * MLP  # nothing needs a layer's last product again
ADAPTER = LAYERS * RANK * sum(map(sum, MATRICES))
HEAD = WIDTH * VOCABULARY

LORA = {"adapter": "lora", "lora_r": RANK, "lora_alpha": RANK, "lora_target_linear": True}
FROZEN_PASSES = 2 * BODY + RECOMPUTED + 4 * ADAPTER
# Each job's keys, and how many weights a token is multiplied by, over all passes.
JOBS = {
    "full": ({}, 3 * BODY + RECOMPUTED + 3 * HEAD),
    "lora": (LORA, FROZEN_PASSES + 2 * HEAD),
    "qlora": (LORA | {"adapter": "qlora"}, FROZEN_PASSES + 2 * HEAD),
    "lora, all kept": (LORA | {"gradient_checkpointing": False}, 2 * BODY + 3 * ADAPTER + 2 * HEAD),
    "dpo": (LORA | {"rl": "dpo"}, FROZEN_PASSES + 2 * HEAD + (BODY + HEAD)),
}


def job_named(name, **more):
    keys = {"gradient_checkpointing": True, "sample_packing": True, "global_batch_size": DEVICES}
    return job_of(config_from_dict(LLAMA), sequence_len=LENGTH, **keys | JOBS[name][0] | more)


def shares_of_budget(name):
    """Returns the step's FLOPs and its saved bytes, each over what it needs."""
    work = work_in(traced_step(V4, job_named(name)).jaxpr, LAYERS)
    kept = WIDTH  # a layer's input
    if name == "lora, all kept":  # and q, k, v, attention's two outputs, the gate and the up
        kept += 3 * WIDTH + 2 * KEYS + 2 * MLP
    return work.flops / (2 * TOKENS * JOBS[name][1]), work.saved_bytes / (
        2 * TOKENS * LAYERS * kept
    )


@pytest.mark.parametrize("name", JOBS)
def test_a_step_computes_and_saves_only_what_it_needs(name):
    assert shares_of_budget(name) == pytest.approx((1, 1), abs=0.01)


def test_needless_recomputation_is_caught(monkeypatch):
    monkeypatch.setitem(execution.KEPT, False, execution.KEPT["save_gate"])
    flops, _ = shares_of_budget("lora, all kept")
    assert flops > 1.1


def test_needless_saving_is_caught(monkeypatch):
    monkeypatch.setitem(execution.KEPT, True, execution.KEPT["save_attention"])
    _, saved = shares_of_budget("lora")
    assert saved > 1.1


def share_of_traffic(name, bytes_of_a_weight, **more):
    """Returns what a device receives, over two gathers of the layers and one sum of gradients.

    A CPU widens 4 bits to 8 before it gathers, and bfloat16 to float32, so the step is in that.
    It also sums by an all-reduce, which moves twice what a scatter does.
    """
    job = job_named(name, bf16=False, **more)
    needed = 2 * BODY * bytes_of_a_weight + 4 * (4 * ADAPTER if job.config.adapter else 2 * BODY)
    received = work_of(step_of(job).compile().as_text()).received_bytes
    return received / (needed * (DEVICES - 1) / DEVICES)


@pytest.mark.parametrize(("name", "bytes_of_a_weight"), [("full", 4), ("lora", 4), ("qlora", 1)])
def test_weights_are_gathered_once_in_each_pass_and_as_they_are_stored(name, bytes_of_a_weight):
    assert share_of_traffic(name, bytes_of_a_weight) == pytest.approx(1, abs=0.07)


def test_needless_gathering_is_caught():
    assert share_of_traffic("lora", 4, use_scan_mlp=True) > 1.1
