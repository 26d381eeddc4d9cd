from types import SimpleNamespace

import jax
import numpy as np
import pytest

import easydel_like
from easydel_like import UserError, load_config
from easydel_like.planning import search
from easydel_like.planning.hlo import work_of
from easydel_like.planning.jobs import job_maker
from easydel_like.planning.prediction import Choice, Predictor
from easydel_like.runtime.chips import compiler_options
from easydel_like.step.train_step import TrainStep
from support import job_keys, model_config

MODULE = """
%test (p: (s32[])) -> pred[] {
  %i = s32[] get-tuple-element(%p), index=0
  %n = s32[] constant(6)
  ROOT %less = pred[] compare(%i, %n), direction=LT
}

%body (p: (s32[])) -> (s32[]) {
  %i = s32[] get-tuple-element(%p), index=0
  %two = s32[] constant(2)
  %next = s32[] add(%i, %two)
  %all = bf16[4,8]{1,0} all-gather(%x), channel_id=1, replica_groups={{0,1}}
  %work = f32[8] fusion(%all), calls=%inner, backend_config={"estimated_cycles":"100"}
  %k = f32[8] custom-call(%work), custom_call_target="tpu_custom_call", backend_config={"flops":"7"}
  ROOT %out = (s32[]) tuple(%next)
}

ENTRY %main (x: f32[8]) -> f32[8] {
  %once = f32[8] fusion(%x), calls=%inner, backend_config={"estimated_cycles":"5"}
  ROOT %loop = (s32[]) while(%start), condition=%test, body=%body
}
"""


def test_work_in_a_loop_counts_once_for_each_turn():
    assert vars(work_of(MODULE)) == {
        "cycles": 5 + 3 * 100,
        "kernel_flops": 3 * 7,
        "received_bytes": 3 * 32,
        "unknown_loops": 0,
    }


def test_a_loop_whose_length_is_data_counts_once_and_is_reported():
    work = work_of(MODULE.replace("constant(6)", "get-tuple-element(%p), index=1"))
    assert (work.cycles, work.unknown_loops) == (105, 1)


def test_train_fills_in_auto_and_keeps_the_batch(tmp_path):
    auto = dict.fromkeys(
        ("sharding_array", "gradient_accumulation_steps", "gradient_checkpointing"), "auto"
    )
    job = easydel_like.Trainer(job_keys(tmp_path, global_batch_size=2, **auto)).job
    assert job.rows_per_update == 2
    assert "auto" not in [getattr(job.config, key) for key in auto]


def search_with_compiler(monkeypatch, fits, **keys):
    """Returns what the search compiles for a 7B-like layer, when `fits` gives the verdicts."""
    tried = []

    def compile_plan(job):
        tried.append(job.config)
        return SimpleNamespace(fits=fits(job.config), peak_hbm_bytes=2**40 + 1)

    monkeypatch.setattr(search, "compile_plan", compile_plan)
    monkeypatch.setattr(search, "memory_limit", lambda _: 2**40)
    model = model_config(hidden_size=4096, intermediate_size=14336, num_attention_heads=32)
    config = load_config(base_model="any", **keys)
    searched = [key for key, value in keys.items() if value == "auto"]
    search.search(job_maker(config, model=model), config, searched)
    return tried


def test_with_memory_to_spare_auto_does_no_work_twice(monkeypatch):
    auto = dict.fromkeys(("gradient_accumulation_steps", "gradient_checkpointing"), "auto")
    (chosen,) = search_with_compiler(
        monkeypatch, lambda _: True, global_batch_size=64, sequence_len=2048, **auto
    )
    assert chosen.gradient_checkpointing is False
    assert chosen.gradient_accumulation_steps == 1


def test_auto_splits_a_single_row_so_that_no_device_idles(monkeypatch):
    keys = {"global_batch_size": 1, "sequence_len": 32768, "sharding_array": "auto"}
    (chosen,) = search_with_compiler(monkeypatch, lambda _: True, **keys)
    dp, fsdp, _, _ = chosen.sharding_array
    assert dp * fsdp == 1


def test_what_does_not_fit_is_followed_by_what_keeps_less(monkeypatch):
    keys = {"global_batch_size": 64, "sequence_len": 2048, "gradient_checkpointing": "auto"}
    tried = search_with_compiler(
        monkeypatch, lambda config: config.gradient_checkpointing is True, **keys
    )
    assert [config.gradient_checkpointing for config in tried] == [False, True]


def test_one_long_row_is_expected_to_run_fastest_when_it_is_split():
    model = model_config(hidden_size=4096, intermediate_size=14336, num_attention_heads=32)
    config = load_config(base_model="any", global_batch_size=1, sequence_len=32768)
    predictor = Predictor(job_maker(config, model=model)(config))
    whole, split = (Choice(mesh, 1, True, False) for mesh in ((1, 8, 1, 1), (1, 1, 1, 8)))
    assert predictor.time(split) < predictor.time(whole) / 4
    assert predictor.memory(split) < predictor.memory(whole)
    keeping = Choice((1, 1, 1, 8), 1, False, False)
    assert predictor.time(keeping) < predictor.time(split)
    assert predictor.memory(keeping) > predictor.memory(split)


def test_running_out_of_memory_ends_with_advice(tmp_path, monkeypatch):
    def fail(_):
        raise jax.errors.JaxRuntimeError(
            "RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm."
        )

    monkeypatch.setattr(TrainStep, "compile", fail)
    with pytest.raises(
        UserError, match=r"(?s)Out of memory.*gradient_checkpointing: true.*adapter: lora"
    ):
        easydel_like.train(job_keys(tmp_path))


def test_the_users_own_compiler_flags_win(monkeypatch):
    mesh = SimpleNamespace(devices=np.array([SimpleNamespace(device_kind="TPU v4")]))
    assert "xla_enable_async_all_gather" in compiler_options(mesh)
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--xla_enable_async_all_gather=false")
    assert list(compiler_options(mesh)) == ["xla_enable_async_collective_permute"]


def test_an_unknown_slice_is_refused_with_the_nearest(tmp_path):
    with pytest.raises(UserError, match="Did you mean 'v4-32'"):
        easydel_like.plan(job_keys(tmp_path), tpu="v4_32")
