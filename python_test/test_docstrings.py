"""Every docstring's example runs, in a folder that has the files which examples name.

An example may use the public names without importing them. It goes on from the earlier examples of
its module. Where it shows a result, it must give that one.
"""

import dataclasses
import doctest
import importlib
import json
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import huggingface_hub
import jax
import pytest
import transformers

import easydel_core
import easydel_like
from easydel_like import trl
from easydel_like.hub import uploads
from easydel_like.models.config import FAMILIES
from support import write_model, write_rows

pytestmark = pytest.mark.slow

JOB = {
    "base_model": "my-model",
    "datasets": [{"path": "chats.jsonl"}],
    "sequence_len": 64,
    "max_steps": 1,
}


def modules_with_examples():
    for package in (easydel_core, easydel_like):
        root = Path(package.__file__).parent
        for path in sorted(root.rglob("*.py")):
            if ">>>" in (source := path.read_text()):
                name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
                needs_libtpu = any(">>>" in x and "tpu=" in x for x in source.splitlines())
                yield pytest.param(name, marks=[pytest.mark.tpu_compiler] * needs_libtpu)


@pytest.fixture(scope="module", autouse=True)
def one_device():
    """As on a reader's laptop. It also compiles sooner."""
    first = jax.devices()[:1]
    counts = dict.fromkeys(("device_count", "local_device_count"), lambda *_: 1)
    lists = dict.fromkeys(("devices", "local_devices"), lambda *_: first)
    with mock.patch.multiple(jax, **counts, **lists):
        yield


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    for name in ("my-model", "small", "large"):
        write_model(folder / name, num_hidden_layers=1)
    scoring = ["LlamaForSequenceClassification"]
    write_model(
        folder / "my-reward-model", num_hidden_layers=1, architectures=scoring, num_labels=1
    )
    shapes = {
        "chats": lambda ask, say: {"messages": [ask, say]},
        "test": lambda ask, say: {"messages": [ask, say, ask, say]},
        "texts": lambda ask, say: {"text": f"{ask['content']}### Answer:{say['content']}"},
        "prompts": lambda ask, say: {"prompt": [ask]},
        "pairs": lambda ask, say: {"prompt": ask["content"], "chosen": "Yes", "rejected": "No"},
        "rated": lambda ask, say: {
            "prompt": [ask],
            "completion": [say],
            "label": say["content"] < "4",
        },
    }
    turns = [
        ({"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": f"{n}"})
        for n in range(32)
    ]
    for name, row in shapes.items():
        write_rows(folder / f"{name}.jsonl", [row(*turn) for turn in turns])
    (folder / "job.yaml").write_text(json.dumps(JOB))
    return folder


@pytest.fixture(scope="module")
def trained(files, tmp_path_factory):
    """The result of `job.yaml`, which examples know as `model-out`."""
    folder = tmp_path_factory.mktemp("trained") / "model-out"
    paths = {"base_model": str(files / "my-model"), "datasets": str(files / "chats.jsonl")}
    easydel_like.train(JOB | paths, output_dir=str(folder), save_strategy="end")
    return folder


@pytest.fixture
def surroundings(files, tmp_path, monkeypatch):
    """The working folder, a command line with no flags, and a hub that only exists here."""
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["script.py"])
    api = mock.create_autospec(huggingface_hub.HfApi)
    api.return_value.whoami.return_value = {"name": "my-name"}
    monkeypatch.setattr(huggingface_hub, "HfApi", api)
    monkeypatch.setattr(uploads, "is_offline", lambda: False)
    monkeypatch.setenv("HF_TOKEN", "token")
    with mock.patch.dict(FAMILIES):
        yield


def public(package):
    return {name: getattr(package, name) for name in package.__all__}


def names_for(module):
    """Returns what a reader of the module's examples is taken to have already."""
    names = {"easydel_like": easydel_like, "transformers": transformers, "json": json}
    names |= {"dataclasses": dataclasses, "jax": jax, "jnp": jax.numpy}
    names |= public(easydel_core if module.startswith("easydel_core") else easydel_like)
    if ".compat.trl." in module:
        names |= public(trl)
    return names


class ShownResults(doctest.OutputChecker):
    def check_output(self, want, got, optionflags):
        return not want or super().check_output(want, got, optionflags)


def run(test, names):
    test.globs = names
    report = []
    doctest.DocTestRunner(ShownResults(), verbose=False).run(
        test, out=report.append, clear_globs=False
    )
    assert not report, "".join(report)


def run_inside_a_loss(test, names):
    """Runs an example that is a part of `TrainingObjective.loss`, while that is traced."""

    class Done(Exception):
        pass

    class Host(easydel_like.TrainingObjective):
        def examples(self, row):
            return easydel_like.Group([row, row], {})

        def loss(self, models, batch):
            run(test, names | {"models": models, "batch": batch, "token_losses": batch.mask})
            raise Done

    with pytest.raises(Done):
        easydel_like.train(JOB, objective=Host())


@pytest.mark.parametrize("name", modules_with_examples())
def test_the_examples_run(name, surroundings, request):
    module = importlib.import_module(name)
    tests = [test for test in doctest.DocTestFinder().find(module) if test.examples]
    assert tests
    names = names_for(name) | vars(module)
    for test in sorted(tests, key=lambda test: test.lineno or 0):
        code = "".join(example.source for example in test.examples)
        shutil.rmtree("model-out", ignore_errors=True)
        if "model-out" in code:
            shutil.copytree(request.getfixturevalue("trained"), "model-out")
        if re.search(r"\bbatch[.)]", code) and "def loss" not in code:
            run_inside_a_loss(test, names)
        else:
            run(test, names)
