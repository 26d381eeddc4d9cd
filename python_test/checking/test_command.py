import dataclasses
import json
import os
import socket
import subprocess

import jax
import pytest
from etils import epath
from typer.testing import CliRunner

from easydel_core import UserError, make_mesh
from easydel_core.kernels import logits
from easydel_like import Trainer, load_config
from easydel_like.checking import collectives, folder, inputs, report
from easydel_like.checking.outcome import Outcome
from easydel_like.cli.commands import app
from easydel_like.step.host_needs import host_needs
from support import command, environment, job_keys, tensors_in, write_model


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def write_job(path, **keys):
    job = job_keys(path, write_model(path / "base", "gemma2"))
    (path / "job.yaml").write_text(json.dumps(job | {"output_dir": str(path / "a/b")} | keys))
    return path / "job.yaml"


@pytest.mark.slow
def test_a_fault_in_one_of_a_jobs_kernels_exits_with_1(tmp_path, monkeypatch):
    monkeypatch.setattr(logits, "through_cap", lambda gradient, z, cap: gradient)
    done = invoke("check", write_job(tmp_path, sharding_array=[1, 4, 1, 2]), "--json")
    result = json.loads(done.stdout)
    assert (done.exit_code, result["ok"]) == (1, False)
    attention, loss = result["kernels"]
    assert attention["name"].startswith("ring attention (XLA): float32, mesh 1×4×1×2, heads 4/2")
    assert attention["name"].endswith("window 5, soft cap 2.0")
    assert attention["status"] == "ok"
    assert loss["detail"].startswith("gradient of table: off by")
    assert [each["status"] for each in result["hosts"] + result["storage"]] == ["ok"] * 5
    assert [each["status"] for each in result["inputs"]] == ["ok"] * 2
    assert result["versions"]["jax"] == jax.__version__
    assert sorted(os.listdir(tmp_path)) == ["base", "job.yaml", "rows.jsonl"]


def test_with_no_config_every_kernel_is_listed_and_overrides_hold(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "compare", lambda case: Outcome(str(case), "ok"))
    done = invoke("check", "--kernels", "pallas", "--output-dir", tmp_path)
    assert done.exit_code == 0
    for kernel in ("flash attention", "ring attention", "loss", "experts"):
        assert f"ok       {kernel} (Pallas, interpreted)" in done.stdout
    assert f"ok       save and restore in {tmp_path}\n" in done.stdout


def test_inputs_that_cannot_be_read_fail_by_name(tmp_path):
    keys = job_keys(tmp_path, test_datasets=[{"path": str(tmp_path / "absent.jsonl")}])
    os.truncate(tmp_path / "base/model.safetensors", 5000)
    model, data, test_data = inputs.check_inputs(load_config(keys))
    assert model.failed and "damaged or incomplete" in model.detail
    assert data.status == "ok"
    assert test_data.failed and "absent.jsonl" in test_data.detail


def test_a_host_needs_its_share_of_the_download_and_of_each_checkpoint(tmp_path):
    keys = job_keys(tmp_path, save_strategy="epoch", save_total_limit=2)
    fields = json.loads((tmp_path / "base/config.json").read_text())
    (tmp_path / "base/config.json").write_text(json.dumps(fields | {"dtype": "float32"}))
    job = Trainer(keys).job
    size = sum(tensor.nbytes for tensor in tensors_in(tmp_path / "base").values())
    assert host_needs(job, 4).download_bytes == 0
    # Three checkpoints, each with the weights and Adam's two moments, and the export.
    assert host_needs(job, 4).disk_bytes == pytest.approx(3 * 3 * size / 4 + size, rel=0.01)
    far = job.config.replace(base_model="org/model", output_dir="gs://bucket/run")
    needs = host_needs(dataclasses.replace(job, config=far), 4)
    assert (needs.download_bytes, needs.disk_bytes) == (size // 4, 0)


def test_a_collective_that_loses_data_is_named(monkeypatch):
    monkeypatch.setattr(jax.lax, "ppermute", lambda x, axis, pairs: x)
    along_fsdp = collectives.check_collectives(make_mesh())[0]
    assert along_fsdp.failed
    assert along_fsdp.detail == "permute gave wrong values on host 0"


def test_hosts_with_different_versions_fail(monkeypatch):
    monkeypatch.setattr(collectives, "from_all_hosts", lambda own: [own, own | {"jax": "0.1"}])
    outcome = collectives.check_hosts()
    assert outcome.failed
    assert outcome.detail == f"jax is {jax.__version__} on host 0 and 0.1 on host 1"


def test_a_folder_that_cannot_rename_fails_and_is_left_as_it_was(tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError("Renaming folders is not supported")

    (tmp_path / "notes.txt").write_text("mine")
    monkeypatch.setattr(os, "rename", refuse)
    outcome = folder.check_folder(epath.Path(tmp_path), make_mesh())
    assert outcome.failed
    assert "Renaming folders" in outcome.detail
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"notes.txt": "mine"}


def test_an_output_folder_that_is_a_file_fails(tmp_path):
    (tmp_path / "out").write_text("mine")
    assert folder.check_folder(epath.Path(tmp_path / "out"), make_mesh()).failed
    assert (tmp_path / "out").read_text() == "mine"


def test_dump_hlo_replaces_only_an_earlier_dump(tmp_path):
    job = write_job(tmp_path)
    with pytest.raises(UserError, match="not an earlier dump"):
        invoke("plan", job, "--tpu", "v4-8", "--dump-hlo", job)
    (tmp_path / "step.txt").write_text(jax.jit(abs).lower(1.0).compile().as_text())
    with pytest.raises(UserError, match="Unknown TPU slice"):  # which comes later
        invoke("plan", job, "--tpu", "none", "--dump-hlo", tmp_path / "step.txt")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folders", "status"),
    [(["out", "out"], "ok"), pytest.param(["0", "1"], "skipped", marks=pytest.mark.exhaustive)],
)
def test_two_hosts_give_one_report(tmp_path, folders, status):
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    cluster = {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    job = write_job(tmp_path)
    hosts = [
        subprocess.Popen(
            command("check", job, "--json", "--output-dir", tmp_path / name),
            env=environment(JAX_NUM_PROCESSES="2", JAX_PROCESS_ID=str(number), **cluster),
            stdout=subprocess.PIPE,
        )
        for number, name in enumerate(folders)
    ]
    try:
        first, second = (host.communicate(timeout=600)[0] for host in hosts)
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0], first
    assert second == b""
    result = json.loads(first)
    assert result["devices"]["hosts"] == 2
    assert result["storage"][0]["status"] == status
    assert sorted(os.listdir(tmp_path)) == ["base", "job.yaml", "rows.jsonl"]
