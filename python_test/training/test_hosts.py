import json
import shutil
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest

import easydel_like
from easydel_core import mesh
from easydel_like import UserError
from easydel_like.reporting.metrics_file import read_metrics
from easydel_like.runtime import hosts
from support import (
    LORA,
    command,
    figures,
    job_keys,
    tensors_in,
    token_rows,
    write_model,
    write_rows,
)
from training.processes import log_of, on_two_hosts, own_loop, started, wait_for


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A machine with a made-up PCI bus, and a runtime that only records how it is started."""
    for name in (
        *hosts.CLUSTER_VARIABLES,
        "TPU_SKIP_MDS_QUERY",
        "TPU_WORKER_HOSTNAMES",
        "MEGASCALE_NUM_SLICES",
    ):
        monkeypatch.delenv(name, raising=False)
    fake = mock.Mock(
        **{"config.jax_platforms": None, "distributed.is_initialized.return_value": False}
    )
    fake.process_index.return_value = 0
    monkeypatch.setattr(hosts, "jax", fake)
    monkeypatch.setattr(hosts, "PCI_DEVICES", tmp_path)
    monkeypatch.setattr("sys.excepthook", mock.Mock())

    def start(pci=("0x8086", "0x005e"), **variables):
        (tmp_path / "card").mkdir()
        (tmp_path / "card/vendor").write_text(pci[0] + "\n")
        (tmp_path / "card/device").write_text(pci[1] + "\n")
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        hosts.start_runtime()
        return fake.distributed.initialize.called

    return SimpleNamespace(start=start, jax=fake)


V4, GOOGLE_NETWORK_CARD = ("0x1ae0", "0x005e"), ("0x1ae0", "0x0042")


@pytest.mark.parametrize(
    ("setup", "joins"),
    [
        ({}, False),
        ({"pci": GOOGLE_NETWORK_CARD}, False),
        ({"pci": V4}, True),
        ({"pci": V4, "TPU_SKIP_MDS_QUERY": "1"}, False),
        ({"pci": V4, "TPU_WORKER_HOSTNAMES": "localhost"}, False),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, True),
        ({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, True),
    ],
)
def test_only_what_may_be_a_pod_looks_for_a_cluster(machine, setup, joins):
    assert machine.start(**setup) == joins


def test_a_run_on_the_cpu_of_a_pod_stays_alone(machine):
    machine.jax.config.jax_platforms = "cpu"
    assert not machine.start(pci=V4)


def test_half_a_cluster_description_is_refused(machine):
    with pytest.raises(UserError, match="JAX_PROCESS_ID together"):
        machine.start(JAX_COORDINATOR_ADDRESS="127.0.0.1:1", JAX_NUM_PROCESSES="2")


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (ValueError("no address"), "TPU_WORKER_HOSTNAMES=localhost"),
        (RuntimeError("call before"), "start_runtime"),
    ],
)
def test_a_failure_to_join_names_the_remedy(machine, error, remedy):
    machine.jax.distributed.initialize.side_effect, machine.jax.process_count.return_value = (
        error,
        4,
    )
    with pytest.raises(UserError, match=remedy):
        machine.start(pci=V4)


def test_only_dp_crosses_slices(monkeypatch):
    chips = [
        mock.Mock(
            platform="tpu",
            device_kind="TPU v4",
            slice_index=n % 2,
            coords=(n // 2 % 2, n // 4, 0),
            core_on_chip=0,
        )
        for n in range(8)
    ]
    monkeypatch.setattr(mesh, "Mesh", lambda grid, *_, **__: grid)
    slices = np.vectorize(lambda chip: chip.slice_index)(mesh.make_mesh((1, -1, 2, 1), chips))
    assert slices.shape == (2, 2, 2, 1) and (slices[0] == 0).all() and (slices[1] == 1).all()
    with pytest.raises(UserError, match="dp spans the 2 slices"):
        mesh.make_mesh((1, 8, 1, 1), chips)


@pytest.fixture(scope="module")
def pod(tmp_path_factory):
    """Seven rows for three epochs: once in this process, and in every way on one pair of hosts."""
    folder = tmp_path_factory.mktemp("pod")
    full = job_keys(
        folder,
        datasets=[{"path": write_rows(folder / "seven.jsonl", token_rows(7))}],
        global_batch_size=4,
        test_datasets=[{"path": write_rows(folder / "held.jsonl", token_rows(3, seed=1))}],
        max_steps=None,
        num_epochs=3,
        shuffle=True,
        save_strategy=None,
    )
    lora = full | LORA | {"lora_dropout": 0.1, "merge_lora": True}
    grpo = full | {"rl": "grpo", "reward_funcs": ["online.judges.low_ids"], "num_generations": 2}
    grpo |= {"datasets": [{"data": [{"prompt": f"Say {n}:"} for n in range(4)]}], "num_epochs": 1}
    grpo |= {"test_datasets": [], "max_completion_length": 6}
    alone = {}
    for name, keys in {"full": full, "lora": lora, "grpo": grpo}.items():
        trainer = easydel_like.Trainer(keys | {"output_dir": str(folder / f"alone-{name}")})
        alone[name] = vars(trainer.train()) | {
            "answer": trainer.generate("hello", max_new_tokens=6)
        }
    alone["own"] = own_loop(full | LORA | {"output_dir": str(folder / "alone-own")})
    shutil.copytree(folder / "alone-lora/checkpoint-2", folder / "moved/checkpoint-2")

    def pair(keys, name, first=(), second=()):
        return [keys | {"output_dir": str(folder / name)} | dict(own) for own in (first, second)]

    other_rows = [{"path": write_rows(folder / "other.jsonl", token_rows(7, seed=3))}]
    small = lora | {"auto_resume_from_checkpoints": True, "merge_lora": False}
    apart = small | {"constants": {"easydel_like.outputs.part_store.WHOLE_BYTES": 0}}
    disk_b = {"output_dir": str(folder / "disk-b")}
    jobs = {
        "settings": pair(lora, "refused", second={"learning_rate": 1.0}),
        "data": pair(lora, "refused", second={"datasets": other_rows}),
        "weights": pair(
            lora, "refused", second={"base_model": str(write_model(folder / "other", seed=1))}
        ),
        "absent": pair(
            lora, "refused", second={"datasets": [{"path": str(folder / "absent.jsonl")}]}
        ),
        "full": pair(full | {"prompt": "hello"}, "full"),
        "apart": pair(apart | {"max_steps": 4}, "disk-a", second=disk_b),
        "swapped": pair(apart, "disk-a", first=disk_b),
        "a part lost": pair(
            apart, "disk-a", second=disk_b | {"remove": str(folder / "disk-b/checkpoint-6")}
        ),
        "a disk lost": pair(
            apart | {"max_steps": 8}, "disk-a", second={"output_dir": str(folder / "blank")}
        ),
        "small": pair(
            small | {"max_steps": 4}, "disk-c", second={"output_dir": str(folder / "disk-d")}
        ),
        "small, a disk lost": pair(small, "disk-e", second={"output_dir": str(folder / "disk-d")}),
        "lora": pair(lora | {"prompt": "hello"}, "lora"),
        "grpo": pair(grpo, "grpo"),
        "own": pair(full | LORA | {"own": True}, "own"),
        "moved": pair(lora | {"auto_resume_from_checkpoints": True}, "moved"),
        "export": pair(
            lora | {"auto_resume_from_checkpoints": True},
            "lora",
            {"fail": "easydel_like.hub.shards.sync"},
        ),
    }
    return SimpleNamespace(folder=folder, alone=alone, lora=lora, two=on_two_hosts(folder, jobs))


def assert_close_tensors(first, second):
    assert tensors_in(first)
    jax.tree.map(
        lambda x, y: np.testing.assert_allclose(x, y, atol=5e-5),
        tensors_in(first),
        tensors_in(second),
    )


@pytest.mark.slow
def test_two_hosts_share_the_scoring_of_samples_and_match_one(pod):
    alone = pod.alone["grpo"]
    assert figures(alone["history"], "scored_on_host_0") == [4, 4]
    for host in pod.two["grpo"]:
        for name in ("reward", "grad_norm"):
            ours, theirs = (figures(run["history"], name) for run in (host, alone))
            np.testing.assert_allclose(ours, theirs, rtol=1e-4)
        assert [figures(host["history"], f"scored_on_host_{n}") for n in (0, 1)] == [[2, 2]] * 2
    assert_close_tensors(pod.folder / "grpo", alone["output_dir"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["full", "lora"])
def test_two_hosts_match_one(pod, kind):
    alone = pod.alone[kind]
    for host in pod.two[kind]:
        assert (host["step"], host["answer"]) == (6, alone["answer"])
        for name, lines in {"loss": 6, "grad_norm": 6, "eval_loss": 3}.items():
            ours, theirs = (
                [line[name] for line in run["history"] if name in line] for run in (host, alone)
            )
            assert len(ours) == lines
            np.testing.assert_allclose(ours, theirs, rtol=1e-4)
        tokens = sum(len(row["input_ids"]) for row in token_rows(7))
        assert (
            np.reshape(figures(host["history"], "tokens"), (3, 2)).sum(1).tolist() == [tokens] * 3
        )
    assert_close_tensors(pod.folder / kind, alone["output_dir"])
    assert len(read_metrics(pod.folder / kind)) == 9


@pytest.mark.slow
def test_each_host_reads_only_its_own_slices(pod):
    size = sum(tensor.size for tensor in tensors_in(pod.folder / "base").values())
    assert all(0.5 * size <= host["elements_read"] < 0.55 * size for host in pod.two["full"])


@pytest.mark.slow
def test_the_first_host_alone_logs(pod):
    assert [
        log_of(pod.folder, 1),
        *((pod.folder / name).read_text() for name in ("0.out", "1.out")),
    ] == ["", "", ""]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "words"),
    [
        ("settings", "learning_rate is 0.003 on host 0 and 1.0 on host 1"),
        ("data", "the training data is '7 examples"),
        ("weights", "base_model's weights is"),
        ("absent", "On host 1: "),
    ],
)
def test_all_hosts_stop_at_the_start_and_say_why(pod, job, words):
    assert all(
        host["error"].startswith("UserError") and words in host["error"] for host in pod.two[job]
    )


@pytest.mark.slow
def test_a_failed_export_is_an_error_on_every_host_and_keeps_the_earlier_one(pod):
    first, second = (host["error"] for host in pod.two["export"])
    assert first == second and "On host 0: " in first and "Broken disk" in first
    assert_close_tensors(pod.folder / "lora/merged", pod.folder / "alone-lora/merged")


@pytest.mark.slow
def test_a_run_moves_between_one_host_and_two(pod, tmp_path):
    assert len(figures(pod.two["moved"][0]["history"])) == 4
    assert_close_tensors(pod.folder / "moved", pod.folder / "alone-lora")
    easydel_like.train(
        pod.lora,
        output_dir=str(tmp_path),
        resume_from_checkpoint=str(pod.folder / "lora/checkpoint-4"),
    )
    assert_close_tensors(tmp_path, pod.folder / "alone-lora")


@pytest.mark.slow
def test_a_killed_host_ends_the_other_with_an_error(tmp_path):
    (tmp_path / "job.yaml").write_text(json.dumps(job_keys(tmp_path, max_steps=10**4)))
    with started([command("train", tmp_path / "job.yaml")] * 2, tmp_path) as pair:
        wait_for(lambda: read_metrics(tmp_path / "out"), *pair)
        pair[1].kill()
        assert pair[0].wait(2 * hosts.HEARTBEAT_SECONDS) != 0
    assert "Traceback" not in log_of(tmp_path, 0)
    assert not (tmp_path / "out/config.json").exists()


@pytest.mark.slow
def test_the_command_exits_with_2_on_hosts_that_disagree(tmp_path):
    (tmp_path / "job.yaml").write_text(json.dumps(job_keys(tmp_path)))
    with started(
        [command("train", tmp_path / "job.yaml", "--seed", seed) for seed in (1, 2)], tmp_path
    ) as pair:
        assert [host.wait(120) for host in pair] == [2, 2]
    for number in (0, 1):
        assert log_of(tmp_path, number).startswith("error: The hosts disagree: seed is 1 on host 0")


@pytest.mark.slow
def test_a_loop_of_ones_own_on_two_hosts_is_that_on_one(pod):
    for outcome in pod.two["own"]:
        np.testing.assert_allclose(outcome["numbers"], pod.alone["own"]["numbers"], rtol=1e-4)
    assert_close_tensors(pod.folder / "own/export", pod.folder / "alone-own/export")


@pytest.mark.slow
@pytest.mark.parametrize("job", ["swapped", "a part lost", "small, a disk lost"])
def test_hosts_with_disks_of_their_own_resume_exactly(pod, job):
    for host, unbroken in zip(pod.two[job], pod.two["lora"], strict=True):
        assert figures(host["history"]) == figures(unbroken["history"])
        # The first four lines are the first attempt's, down to their timings.
        first = pod.two["small" if "small" in job else "apart"]
        assert figures(host["history"], "step_time")[:4] in [
            figures(each["history"], "step_time") for each in first
        ]


@pytest.mark.slow
def test_only_the_first_host_of_the_last_attempt_has_an_export(pod):
    for disk in ("disk-a", "disk-e"):
        np.testing.assert_equal(tensors_in(pod.folder / disk), tensors_in(pod.folder / "lora"))
    assert not tensors_in(pod.folder / "disk-b")
    assert "checkpoint-6 is damaged or incomplete" in log_of(pod.folder, 0)


@pytest.mark.slow
def test_a_lost_disk_is_named_and_its_parts_can_be_gathered_on_one_machine(pod, tmp_path):
    for host in pod.two["a disk lost"]:
        assert "host(s) 1 have no part" in host["error"]
    for disk in ("disk-a", "disk-b"):
        shutil.copytree(pod.folder / disk / "checkpoint-6", tmp_path / "all", dirs_exist_ok=True)
    easydel_like.export(tmp_path / "all", tmp_path / "adapter")
    np.testing.assert_equal(tensors_in(tmp_path / "adapter"), tensors_in(pod.folder / "lora"))
