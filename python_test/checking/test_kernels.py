"""Plants faults in the kernels. A CPU stands in for the TPU, with Pallas interpreted."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import easydel_like
from easydel_core import UserError, make_mesh
from easydel_core.kernels import blockwise, delta_rule, flash, fused_loss, grouped_matmul
from easydel_like.checking import kernels
from easydel_like.checking.cases import Workload, cases_of
from easydel_like.checking.comparison import BFLOAT16_TOLERANCE, compare
from easydel_like.checking.kernels import require_sound_kernels
from easydel_like.checking.outcome import Outcome
from easydel_like.models.config import config_from_dict
from easydel_like.models.execution import Execution
from support import job_keys, model_config

FLASH = Execution(kernels="pallas", attn_mechanism="flash", block_q=128, block_k=128)
XLA = Execution(kernels="xla")


def workload(family="llama", execution=FLASH, dtype="bfloat16", sizes=(1, 1, 1, 1), **changes):
    mesh = make_mesh(sizes, jax.devices()[: max(sizes)])
    architecture = model_config(family, **changes).architecture()
    return Workload(architecture, execution, jnp.dtype(dtype), mesh)


@pytest.fixture
def as_on_tpu(monkeypatch, tmp_path):
    monkeypatch.setattr(kernels, "CHECKED_PLATFORMS", ("cpu",))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture
def compared(monkeypatch):
    """The names of the kernels compared so far. Each passes without running."""
    names = []

    def passing(case):
        names.append(case.name)
        return Outcome(str(case), "ok")

    monkeypatch.setattr(kernels, "compare", passing)
    return names


def spoil(monkeypatch, module, name, position, fault):
    """Applies `fault` to one of a function's results."""
    sound = getattr(module, name)

    def faulty(*arguments):
        results = list(sound(*arguments))
        results[position] = fault(results[position])
        return tuple(results)

    monkeypatch.setattr(module, name, faulty)


@pytest.mark.slow
def test_train_stops_on_a_faulty_kernel_before_it_touches_its_folder(
    as_on_tpu, monkeypatch, tmp_path
):
    spoil(monkeypatch, flash, "forward", 0, lambda out: 1.5 * out)
    keys = job_keys(tmp_path, kernels="pallas", attn_mechanism="flash")
    with pytest.raises(UserError, match="`kernels: xla`"):
        easydel_like.train(keys)
    assert list((tmp_path / "out").iterdir()) == []


def test_a_fault_in_one_row_of_the_forward_pass_stops_the_run(as_on_tpu, monkeypatch, tmp_path):
    spoil(monkeypatch, flash, "forward", 0, lambda out: out.at[1, 2, 200].set(0))
    with pytest.raises(UserError, match=r"(?s)flash attention.*output: a row.*`kernels: xla`"):
        require_sound_kernels(*workload())
    assert not list(tmp_path.iterdir())


def test_a_small_fault_in_the_backward_pass_alone_stops_the_run(as_on_tpu, monkeypatch):
    spoil(monkeypatch, flash, "backward", 1, lambda d_k: 1.05 * d_k)
    with pytest.raises(UserError, match=r"\n  gradient of k: off by [^;]*`kernels: xla`"):
        require_sound_kernels(*workload())


def test_a_kernel_that_cannot_compile_stops_the_run(as_on_tpu, monkeypatch):
    def refuse(*arguments):
        raise NotImplementedError("Mosaic has no such layout")

    monkeypatch.setattr(flash, "forward", refuse)
    with pytest.raises(UserError, match=r"no such layout\nSet `kernels: xla`"):
        require_sound_kernels(*workload())


def test_a_loss_gradient_that_is_not_finite_is_caught(monkeypatch):
    spoil(monkeypatch, fused_loss, "backpropagate", 1, lambda d_w: d_w.at[3, 3].set(jnp.nan))
    outcome = compare(cases_of(workload())[1])
    assert outcome.detail == "gradient of table: not finite"
    assert outcome.errors["gradient of table"]["overall"] is None


@pytest.mark.slow
def test_a_row_sent_to_the_wrong_expert_is_caught(monkeypatch):
    sound = grouped_matmul.pallas
    shift = jnp.array([-1, 1, 0, 0])
    monkeypatch.setattr(grouped_matmul, "pallas", lambda x, w, sizes: sound(x, w, sizes + shift))
    assert "output: " in compare(cases_of(workload("mixtral"))[2]).detail


@pytest.mark.slow
def test_a_delta_rule_that_drops_its_state_between_chunks_is_caught(monkeypatch):
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    architecture = config_from_dict({"model_type": "qwen3_5_text"} | heads).architecture()
    case = cases_of(workload()._replace(architecture=architecture))[-1]
    outcome = compare(case)
    assert outcome.status == "ok", outcome
    for error in outcome.errors.values():
        assert error["overall"] < BFLOAT16_TOLERANCE.overall / 3
        assert error["worst"] < BFLOAT16_TOLERANCE.worst / 3

    sound = delta_rule._run
    monkeypatch.setattr(delta_rule, "_run", lambda x: sound(x._replace(across=0 * x.across)))
    assert "output: " in compare(case).detail


@pytest.mark.slow
def test_a_backward_pass_that_forgets_the_soft_cap_is_caught(monkeypatch):
    monkeypatch.setattr(blockwise, "through_cap", lambda gradient, scores, cap: gradient)
    gemma = workload("gemma2", XLA, attn_logit_softcapping=50.0, sliding_window=300)
    assert compare(cases_of(gemma)[0]).detail.startswith("gradient of k: off by")


@pytest.mark.slow
def test_float32_matmuls_that_round_to_bfloat16_are_caught(monkeypatch):
    sound = blockwise._dot

    def rounding(pattern, *operands):
        return sound(pattern, *(jax.lax.reduce_precision(x, 8, 7) for x in operands))

    monkeypatch.setattr(blockwise, "_dot", rounding)
    assert "output: off by" in compare(cases_of(workload("llama", XLA, "float32"))[0]).detail


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "mechanism", "sizes", "changes"),
    [
        pytest.param(
            "gemma2",
            "splash",
            (1, 2, 1, 1),
            {"attn_logit_softcapping": 50.0, "head_dim": 256},
            marks=pytest.mark.exhaustive,
        ),
        ("mixtral", "ring", (1, 1, 1, 4), {"attention_dropout": 0.1}),
        ("gpt2", "vanilla", (1, 1, 2, 1), {}),
    ],
)
def test_sound_bfloat16_kernels_pass_with_room_to_spare(family, mechanism, sizes, changes):
    execution = dataclasses.replace(FLASH, attn_mechanism=mechanism)
    for case in cases_of(workload(family, execution, sizes=sizes, **changes)):
        outcome = compare(case)
        assert outcome.status == "ok", outcome
        for error in outcome.errors.values():
            assert error["overall"] < BFLOAT16_TOLERANCE.overall / 3
            assert error["worst"] < BFLOAT16_TOLERANCE.worst / 3


def attention_cases(*arguments, **changes):
    return [case for case in cases_of(workload(*arguments, **changes)) if "attention" in case.name]


def test_each_distinct_attention_of_a_model_has_one_case():
    shared_keys = attention_cases(
        "gemma4_text",
        num_hidden_layers=4,
        layer_types=["sliding_attention", "full_attention"] * 2,
        num_kv_shared_layers=2,
        head_dim=256,
    )
    assert [case.operands["k"].shape[-1] for case in shared_keys] == [256, 512]
    (latent,) = attention_cases("deepseek_v3", num_key_value_heads=4)
    assert [latent.operands[name].shape[-1] for name in "qkv"] == [192, 192, 128]
    assert "value width 128" in str(latent)


@pytest.mark.slow
def test_sinks_are_checked_with_their_gradient():
    splash = dataclasses.replace(FLASH, attn_mechanism="splash")
    (case,) = attention_cases("gpt_oss", splash)
    outcome = compare(case)
    assert outcome.status == "ok", outcome
    assert outcome.errors["gradient of sinks"]["overall"] < BFLOAT16_TOLERANCE.overall / 2

    def forgetful(rows, q, k, v, sinks):
        return case.kernel(rows, q, k, v)

    assert "output: off by" in compare(dataclasses.replace(case, kernel=forgetful)).detail


def test_a_pass_is_remembered_for_its_settings_and_versions(as_on_tpu, compared, monkeypatch):
    for _ in range(2):
        require_sound_kernels(*workload())
    assert compared == ["flash attention", "loss"]
    require_sound_kernels(*workload(head_dim=32))
    assert compared[2:] == ["flash attention"]
    upgraded = kernels.versions() | {"libtpu": "99"}
    monkeypatch.setattr(kernels, "versions", lambda: upgraded)
    require_sound_kernels(*workload())
    assert compared[3:] == ["flash attention", "loss"]


def test_if_one_host_has_no_record_all_hosts_check(as_on_tpu, compared, monkeypatch):
    require_sound_kernels(*workload())
    monkeypatch.setattr(kernels, "from_all_hosts", lambda own: [own, False])
    require_sound_kernels(*workload())
    assert compared == ["flash attention", "loss"] * 2


def test_a_cache_that_cannot_be_written_only_warns(as_on_tpu, compared, tmp_path, messages):
    (tmp_path / "easydel-like").write_text("a file in the folder's place")
    require_sound_kernels(*workload())
    assert "will check it again" in messages.text


def test_nothing_is_checked_with_xla_kernels(as_on_tpu, compared):
    require_sound_kernels(*workload(execution=XLA))
    assert compared == []


def test_nothing_is_checked_without_a_tpu(compared):
    require_sound_kernels(*workload())
    assert compared == []
