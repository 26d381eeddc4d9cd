"""When trials share a step, what that saves, and a sweep on two hosts."""

import json

import jax
import pytest
import yaml

import easydel_like
from easydel_like import RunConfig, load_config
from easydel_like.planning import lanes
from easydel_like.planning.hlo import work_of
from easydel_like.planning.jobs import job_maker
from easydel_like.planning.plan import step_of
from easydel_like.step.shared_step import SharedStep
from easydel_like.sweeps.planning import plan_on
from support import LORA, command, model_config
from sweeps.trials import assert_same_run, sweep_keys
from training.processes import started

WIDE = {"hidden_size": 256, "intermediate_size": 1024}


def step_for(devices=None, **keys):
    config = RunConfig(base_model="unread", **LORA | {"sequence_len": 32} | keys)
    return step_of(job_maker(config, devices, model=model_config("llama", **WIDE))(config))


def test_trials_share_a_step_only_where_its_time_goes_to_gathering_weights():
    assert lanes.useful_lanes(step_for(), 8, has_one_batch=True) > 1
    assert lanes.useful_lanes(step_for(micro_batch_size=256), 8, has_one_batch=True) == 1
    assert lanes.useful_lanes(step_for(jax.devices()[:1]), 8, has_one_batch=True) == 1


@pytest.mark.slow
def test_four_lanes_gather_the_base_once():
    step = step_for()
    alone = work_of(step.compile().as_text()).received_bytes
    shared = work_of(SharedStep(step, 4, True).compile().as_text()).received_bytes
    assert alone < shared < 1.6 * alone


@pytest.mark.slow
def test_lanes_that_do_not_fit_are_halved(monkeypatch):
    step = step_for()
    two = lanes.memory_of(SharedStep(step, 2, True).compile()).peak
    monkeypatch.setattr(lanes, "memory_limit", lambda job: 1.01 * two / lanes.HEADROOM)
    assert lanes.shared_step_for(step, 4, True, asked=4)[0].lanes == 2


@pytest.mark.slow
def test_a_plan_has_a_group_for_each_compiled_step(tmp_path):
    settings = [{"lora_r": 2}, {"lora_r": 4}, {"adapter": "qlora"}]
    configs = [load_config(sweep_keys(tmp_path, **each)) for each in settings]
    plan = plan_on(jax.devices(), configs, 1, 2, None)
    assert [(x.trials, x.trials_per_step) for x in plan.groups] == [([1, 2], 2), ([3], 1)]
    assert plan.fits and json.loads(json.dumps(plan.to_dict()))["peak_hbm_bytes"] > 0
    assert str(plan).splitlines()[1].startswith("1,2")


@pytest.mark.tpu_compiler
def test_a_plan_for_a_slice_has_hours(tmp_path):
    grid = {"learning_rate": [1e-4, 1e-3]}
    plan = easydel_like.plan_sweep(sweep_keys(tmp_path), grid, tpu="v5e-4", trials_per_step=2)
    assert plan.hours == pytest.approx(3 * plan.groups[0].step_seconds / 3600)


@pytest.mark.slow
def test_two_hosts_with_their_own_disks_sweep_as_one_does(tmp_path):
    keys = sweep_keys(tmp_path, val_set_size=4, max_steps=4)
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(keys))
    (tmp_path / "grid.yaml").write_text("learning_rate: [1e-5, 1e-2]\nlora_r: [2, 4]\n")
    arguments = ["train", tmp_path / "job.yaml", "--sweep", tmp_path / "grid.yaml", "--halving", 2]
    commands = [command(*arguments, "--output-dir", tmp_path / f"disk-{n}") for n in (0, 1)]
    with started(commands, tmp_path) as hosts:
        assert [host.wait(600) for host in hosts] == [0, 0], (tmp_path / "0.err").read_text()
    records = [json.loads((tmp_path / f"disk-{n}/sweep.json").read_text()) for n in (0, 1)]
    best = next(x for x in records[0]["trials"] if x["folder"] == records[1]["best"])
    easydel_like.train(keys | best["settings"])
    assert_same_run(tmp_path / "disk-0" / best["folder"], tmp_path / "out")
    assert (tmp_path / "0.out").read_text().count("stopped") == 2
