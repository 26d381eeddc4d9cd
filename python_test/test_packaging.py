import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import LORA, environment, job_keys

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
def test_a_wheel_trains_and_reports_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT,
        source,
        ignore=lambda folder, names: [
            *shutil.ignore_patterns(".*", "*.egg-info", "__pycache__")(folder, names),
            *(["build", "outputs", "site"] if Path(folder) == ROOT else []),
        ],
    )
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source],
        check=True,
    )
    assert {"easydel_core", "easydel_like"} <= set(os.listdir(site))
    assert "lib" not in os.listdir(site)
    program = f"""
import easydel_core, easydel_like
assert all(package.__file__.startswith({str(site)!r}) for package in (easydel_core, easydel_like))
easydel_like.report(easydel_like.train("job.yaml").output_dir)
"""
    (tmp_path / "job.yaml").write_text(json.dumps(job_keys(tmp_path, **LORA, max_steps=1)))
    subprocess.run(
        [sys.executable, "-c", program],
        cwd=tmp_path,
        env=environment(PYTHONPATH=str(site)),
        check=True,
    )
    assert {"adapter_model.safetensors", "report.html"} <= set(os.listdir(tmp_path / "out"))
