import json
import subprocess
import sys

import pytest

from easydel_like import UserError
from easydel_like.cli.overrides import parse_overrides
from support import LORA, environment, job_keys, run_command, token_rows


def test_flags_become_keys():
    flags = [
        "--learning-rate",
        "1e-4",
        "--merge-lora",
        "--output_dir=007",
        "--sharding-array",
        "[1, -1, 2, 1]",
    ]
    expected = {
        "learning_rate": 1e-4,
        "merge_lora": True,
        "output_dir": "007",
        "sharding_array": [1, -1, 2, 1],
    }
    assert parse_overrides(flags) == expected
    with pytest.raises(UserError, match="stray"):
        parse_overrides(["stray"])


def test_help_loads_nothing_heavy_and_importing_starts_no_device():
    program = """
import sys, easydel_like, easydel_like.cli
assert not {"jax", "transformers", "pydantic", "numpy"} & set(sys.modules)
import easydel_core, easydel_like.trl, jax
[getattr(package, name) for package in (easydel_like, easydel_core) for name in package.__all__]
jax.config.update("jax_num_cpu_devices", 3)  # refused once a backend has started
assert "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", program], env=environment()).returncode == 0


@pytest.mark.slow
def test_a_user_goes_from_a_file_to_an_answer(tmp_path):
    config = tmp_path / "job.yaml"
    config.write_text(json.dumps(job_keys(tmp_path, **LORA)))
    shown = run_command("preprocess", config, "--json")
    assert [json.loads(line) for line in shown.stdout.splitlines()] == token_rows()
    trained = run_command("train", config, "--max-steps", "2", "--json")
    assert json.loads(trained.stdout)["step"] == 2
    known = (
        "Devices",
        "Model",
        "Parameters",
        "Objective",
        "Batch",
        "Kernels",
        "Data",
        "Tokenising",
        "Compiling",
        "Loading",
        "Training",
        "Saved",
    )
    assert [line for line in trained.stderr.splitlines() if not line.startswith(known)] == []
    answered = run_command(
        "generate",
        tmp_path / "out",
        "--prompt",
        "a",
        "--prompt",
        "b",
        "--max-new-tokens",
        3,
        "--json",
    )
    assert [json.loads(line)["prompt"] for line in answered.stdout.splitlines()] == ["a", "b"]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--learnig-rate", "1"], "learning_rate"),
        (["--sharding-array", "1,3,1,1"], "sharding_array"),
    ],
)
def test_a_mistake_exits_with_2_and_no_traceback(tmp_path, flags, named):
    (tmp_path / "job.yaml").write_text(json.dumps(job_keys(tmp_path)))
    done = run_command("train", tmp_path / "job.yaml", *flags)
    assert (done.returncode, done.stdout) == (2, "")
    assert named in done.stderr
    assert "Traceback" not in done.stderr
