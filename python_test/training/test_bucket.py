"""Two hosts with a `gs://` folder. Run as a script, this starts them in the test's namespace."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from easydel_like.reporting.metrics_file import read_metrics
from support import LORA, figures, job_keys, tensors_in
from training.fake_gcs import ROOT_VARIABLE
from training.processes import on_two_hosts

WITHOUT_NETWORK = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
]


@pytest.mark.slow
def test_two_hosts_read_save_resume_and_export_in_a_bucket(tmp_path):
    pytest.importorskip("gcsfs")
    if sys.platform != "linux" or subprocess.run([*WITHOUT_NETWORK, "true"]).returncode:
        pytest.skip("A namespace with no network cannot be made here.")
    variables = {ROOT_VARIABLE: str(tmp_path / "gcs"), "PYTHONPATH": os.pathsep.join(sys.path)}
    (tmp_path / "gcs").mkdir()
    command = [*WITHOUT_NETWORK, sys.executable, __file__, tmp_path]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]

    outcomes = json.loads((tmp_path / "outcomes.json").read_text())
    for name, step in {"whole": 6, "stopped": 3, "resumed": 6, "rewound": 6}.items():
        assert [host.get("error") or host["step"] for host in outcomes[name]] == [step, step]
    run = tmp_path / "gcs/bucket/run"
    folders = {
        path.relative_to(run).parts[0] for path in run.glob("*checkpoint-*/**/*") if path.is_file()
    }
    assert sorted(name[:22] for name in folders) == [
        "checkpoint-4",
        "checkpoint-6",
        "set-aside-checkpoint-6",
    ]
    assert figures(read_metrics(run)) == figures(outcomes["whole"][0]["history"])
    assert tensors_in(run)
    np.testing.assert_equal(tensors_in(run), tensors_in(tmp_path / "out"))

    far = tmp_path / "gcs/bucket/far"
    assert figures(read_metrics(far)) == figures(outcomes["whole"][0]["history"])
    np.testing.assert_equal(tensors_in(far / "merged"), tensors_in(tmp_path / "out/merged"))
    size = sum(tensor.nbytes for tensor in tensors_in(tmp_path / "base").values())
    for host in outcomes["far"]:
        assert host["bytes_fetched"] == pytest.approx(size, rel=0.05)  # half to load, half to merge
        assert host["rows_tokenised"] == 2 + 1 + 7  # the first two, the first again, half the rest
        assert host["files_written"] >= 2


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    keys = job_keys(folder, **LORA, max_steps=6)
    remote = keys | {"output_dir": "gs://bucket/run", "auto_resume_from_checkpoints": True}
    remote |= {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 2}
    half_written = {"leave": str(folder / "gcs/bucket/run/checkpoint-5/ocdbt.process_1/d/0")}
    shutil.copytree(folder / "base", folder / "gcs/bucket/base")
    shutil.copy(folder / "rows.jsonl", folder / "gcs/bucket")
    far = keys | {"base_model": "gs://bucket/base", "datasets": [{"path": "gs://bucket/*.jsonl"}]}
    far |= {"output_dir": "gs://bucket/far", "merge_lora": True}
    far["constants"] = {
        "easydel_like.hub.fetching.SHARE_BYTES": 1,
        "easydel_like.hub.shards.SHARD_BYTES": 30_000,
        "easydel_like.runtime.hosts.GATHERED_BYTES": 2**14,
        "easydel_like.data.tokenizing.ROWS_BEFORE_SPREADING": 2,
        "easydel_like.data.spreading.CHUNK_ROWS": 1,
        "easydel_like.data.spreading.MOST_WORKERS": 1,
    }
    jobs = {
        "whole": [keys | {"merge_lora": True}] * 2,
        "far": [far, far],
        "stopped": [remote, remote | {"signal": ["SIGTERM", 2]}],
        "resumed": [remote | half_written, remote],
        "rewound": [remote | {"resume_from_checkpoint": "gs://bucket/run/checkpoint-4"}] * 2,
    }
    (folder / "outcomes.json").write_text(json.dumps(on_two_hosts(folder, jobs)))
