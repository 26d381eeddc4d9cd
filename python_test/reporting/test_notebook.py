"""The example notebook, in a real kernel, with a tiny model."""

import json
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from easydel_like import load_config
from support import environment, write_model, write_rows

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALLER = """
MODEL, DATA, PROMPT = "my-model", "chats.jsonl", "Hi"
RUN |= {"sequence_len": 64, "max_steps": 4, "val_set_size": 2, "eval_steps": 2, "logging_steps": 1}
OUTPUT |= {"sample_prompts": [PROMPT]}

import gc, os, signal, jax
gc.disable()  # memory that waits for a collection is missing when the cell is run again
jax.config.update("jax_compilation_cache_dir", "compiled")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
"""
LIVE_BYTES = "print(sum(array.nbytes for array in jax.live_arrays()))"
# Each wraps a function for one call, at a moment when the weights are in use.
TROUBLE = """
from easydel_like.{module} import {owner} as owner
original = owner.{name}
def once(*arguments, **options):
    owner.{name} = original
    value = original(*arguments, **options)
    {action}
    return value
owner.{name} = once
"""
CTRL_C = "signal.raise_signal(signal.SIGINT)"
TROUBLES = {
    "error": ("evaluation.evaluator", "Evaluator", "_measure", "raise RuntimeError('broken')"),
    "loading": ("assembly", "weights", "load_weights", CTRL_C),
    "training": ("step.records", "Recorder", "__call__", CTRL_C),
    "answering": ("sampling.sampler", "Sampler", "__call__", CTRL_C),
}


@pytest.fixture(
    scope="module",
    params=[pytest.param(1, marks=pytest.mark.exhaustive), pytest.param(8, marks=pytest.mark.slow)],
    ids="{} devices".format,
)
def session(request, tmp_path_factory):
    """The outputs of each cell by its id, and the folder."""
    folder, notebook = (
        tmp_path_factory.mktemp("notebook"),
        nbformat.read(EXAMPLES / "quickstart.ipynb", 4),
    )
    write_model(folder / "my-model", num_hidden_layers=1)
    turns = [
        [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": f"{n}!"}]
        for n in range(16)
    ]
    write_rows(folder / "chats.jsonl", [{"messages": messages} for messages in turns])
    cells = {cell.id: cell for cell in notebook.cells}
    cells["parameters"].source += SMALLER
    more = {"bytes-first": LIVE_BYTES}
    for trouble, (module, owner, name, action) in TROUBLES.items():
        # Samples and checkpoints on the way are left out from here on, to save time.
        setup = "OUTPUT |= {'sample_prompts': [], 'save_strategy': 'no'}"
        more[f"before-{trouble}"] = setup + TROUBLE.format(
            module=module, owner=owner, name=name, action=action
        )
        more |= {trouble: cells["train"].source, f"bytes-{trouble}": LIVE_BYTES}
        more[f"result-{trouble}"] = "print(result.stopped_by, result.checkpoint)"
    notebook.cells += [nbformat.v4.new_code_cell(source, id=name) for name, source in more.items()]
    client = NotebookClient(
        notebook, timeout=300, allow_errors=True, resources={"metadata": {"path": folder}}
    )
    client.execute(env=environment(request.param, IPYTHONDIR=str(folder / "ipython")))
    return {cell.id: cell.get("outputs", []) for cell in notebook.cells}, folder


def printed(outputs):
    return "".join(output.get("text", "") for output in outputs)


def errors(outputs):
    return [output.ename for output in outputs if output.output_type == "error"]


def test_it_trains_saves_answers_and_plots_with_no_warning(session):
    outputs, folder = session
    for cell in ("parameters", "train", "plots", "report"):
        assert [
            out
            for out in outputs[cell]
            if out.output_type == "error" or out.get("name") == "stderr"
        ] == []
    text, _, answer = printed(outputs["train"]).partition("outputs/quickstart.\n")
    assert "Saved the adapter" in text
    assert answer.rpartition("tensors/s]\n")[2].strip()
    assert "Training: 100%" in text
    assert "\x1b" not in text
    assert json.loads((folder / "outputs/quickstart/adapter_config.json").read_text())["r"] == 16
    plots = outputs["plots"][0].data["text/html"]
    page = (folder / printed(outputs["report"]).strip()).read_text()
    for picture in ("Loss", "Learning rate", "Gradient norm by layer and step"):
        assert f'aria-label="{picture}"' in plots
        assert f'aria-label="{picture}"' in page
    assert "Not recorded" not in page
    assert '<p dir="auto">Hi</p>' in page


def test_a_finished_cell_holds_no_device_memory(session):
    assert printed(session[0]["bytes-first"]) == "0\n"


@pytest.mark.parametrize(
    ("trouble", "raised"),
    [
        ("error", ["RuntimeError"]),
        ("loading", ["KeyboardInterrupt"]),
        ("training", []),
        ("answering", ["KeyboardInterrupt"]),
    ],
)
def test_nor_does_one_run_again_that_fails_or_is_interrupted(session, trouble, raised):
    outputs, _ = session
    assert errors(outputs[trouble]) == raised
    assert printed(outputs[f"bytes-{trouble}"]) == "0\n"


def test_an_interrupt_saves(session):
    outputs, folder = session
    reason, checkpoint = printed(outputs["result-training"]).strip().split(" ", 1)
    assert (reason, folder / checkpoint) == ("sigint", folder / "outputs/quickstart/checkpoint-2")


def test_the_demos_prompts_are_not_in_its_data():
    config = load_config(EXAMPLES / "demo.yaml")
    lines = (EXAMPLES.parent / config.datasets[0].path).read_text().splitlines()
    questions = {json.loads(line)["messages"][0]["content"] for line in lines}
    assert len(questions) == len(lines)
    assert config.sample_prompts
    assert questions.isdisjoint(config.sample_prompts)
