"""Two hosts with a `gs://` folder. Run as a script, this starts them in the test's namespace."""

import json
import os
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
def test_two_hosts_resume_and_save_again_in_a_bucket(tmp_path):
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


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    keys = job_keys(folder, **LORA, max_steps=6)
    remote = keys | {"output_dir": "gs://bucket/run", "auto_resume_from_checkpoints": True}
    remote |= {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 2}
    half_written = {"leave": str(folder / "gcs/bucket/run/checkpoint-5/ocdbt.process_1/d/0")}
    jobs = {
        "whole": [keys, keys],
        "stopped": [remote, remote | {"signal": ["SIGTERM", 2]}],
        "resumed": [remote | half_written, remote],
        "rewound": [remote | {"resume_from_checkpoint": "gs://bucket/run/checkpoint-4"}] * 2,
    }
    (folder / "outcomes.json").write_text(json.dumps(on_two_hosts(folder, jobs)))
