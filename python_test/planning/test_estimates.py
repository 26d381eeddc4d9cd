"""The arithmetic of a plan. Nothing here compiles."""

import jax
import pytest

import easydel_like
from easydel_like import Plan, Plans, load_config
from easydel_like.planning.hlo import work_of
from easydel_like.planning.jobs import job_maker
from easydel_like.planning.network import links_of_a_corner
from easydel_like.planning.run_length import UnknownLength, steps_of_run
from support import LORA, job_keys, model_config


def received(line):
    return work_of(f"ENTRY %main (x: f32[8]) -> f32[8] {{\n  %y = {line}\n}}\n").received_bytes


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("bf16[4,8]{1,0} all-gather(%x), replica_groups={{0,1,2,3},{4,5,6,7}}", 48),
        ("(bf16[1,8], bf16[4,8]) all-gather-start(%x), replica_groups=[2,4]<=[8]", 48),
        ("bf16[4,8] all-gather-done(%x)", 0),
        ("f32[8] all-reduce(%x), replica_groups=mesh['a'=2,'b'=4] {'a','b':(1)2}", 48),
        ("f32[2] reduce-scatter(%x), replica_groups=[1,4]<=[4]", 24),
        ("s4[4,8] all-to-all(%x), replica_groups=[1,4]<=[4]", 12),
        ("(f32[8], f32[8], u32[], u32[]) collective-permute-start(%x)", 32),
    ],
)
def test_a_chip_receives_what_the_others_hold(line, expected):
    assert received(line) == expected


@pytest.mark.parametrize(
    ("sides", "is_cubic", "links"),
    [((2, 2, 4), True, 3), ((4, 4, 8), True, 6), ((2, 4, 1), False, 2), ((8, 16, 1), False, 3)],
)
def test_only_large_slices_wrap_around(sides, is_cubic, links):
    assert links_of_a_corner(sides, is_cubic=is_cubic) == links


def test_a_runs_length_comes_from_tokens_or_steps_or_data(tmp_path):
    def steps(total_tokens=None, **keys):
        config = load_config(job_keys(tmp_path, **keys))
        return steps_of_run(job_maker(config)(config), total_tokens)

    assert steps(total_tokens=10 * 8 * 32 + 1) == 11
    assert steps(max_steps=7) == 7
    assert steps(max_steps=None, num_epochs=2.5) == 5  # 16 examples, 8 to an update
    with pytest.raises(UnknownLength, match=r"absent\.jsonl.*--total-tokens"):
        steps(max_steps=None, datasets=[{"path": str(tmp_path / "absent.jsonl")}])


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"sequence_len": 2048}, True),  # 420 MB of tokens a layer, against 2,400 MB of experts
        ({"sequence_len": 32768}, False),
        ({"sequence_len": 32768, "expert_parallel": True}, True),
        ({"sequence_len": 2048, "sharding_array": [8, 1, 1, 1], "expert_parallel": True}, False),
    ],
)
def test_tokens_go_to_the_experts_where_that_moves_fewer_bytes(keys, expected):
    sizes = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    model = model_config("qwen3_moe", hidden_size=2048, **sizes)
    config = load_config(base_model="any", bf16=True, **LORA, **keys)
    job = job_maker(config, model=model)(config)
    assert job.model.config.execution.expert_parallel is expected


def test_several_plans_print_as_a_table():
    settings = {"global_batch_size": 8, "sharding_array": [1, 8, 1, 1]}
    figures = {"step_seconds": 1.5, "hours": 2.0, "chip_hours": 16.0}
    fitting = Plan(True, 2**30, 2**34, settings, "", {}, figures, [], limited_by="network")
    too_large = Plan(False, 2**35, 2**34, settings, "", {}, {}, ["advice"])
    _, first, second, *_ = str(Plans({"v4-32": fitting, "v5e-8": too_large})).splitlines()
    assert first.split()[-4:] == ["1.50", "network", "2.00", "16.00"]
    assert second.split()[:3] == ["v5e-8", "no", "32.00"]


@pytest.mark.parametrize(("tpu", "hosts"), [("v4-8", 1), ("v4-32", 4), ("v5e-8", 1), ("v6e-16", 4)])
def test_a_plan_says_what_each_host_of_its_slice_needs(tmp_path, monkeypatch, tpu, hosts):
    compiled = Plan(True, 2**30, 2**34, {"global_batch_size": 8}, "", {}, {}, [])
    monkeypatch.setattr("easydel_like.api.planning.slice_devices", lambda _: jax.devices())
    monkeypatch.setattr("easydel_like.api.planning.compile_plan", lambda _: compiled)
    plan = easydel_like.plan(job_keys(tmp_path), tpu=tpu)
    assert plan.to_dict()["host"]["hosts"] == hosts
    assert f"Each of {hosts} host(s) needs about: 0.0 GiB of download" in str(plan)
