"""Tiny checkpoints as transformers saves them, kept so that tests without torch can rebuild them.

A case is cases/NAME.json: the keywords of a transformers config, with its `model_type`. After
adding or changing one, run `python -m families.store NAME` in python_test, with torch installed.
That writes NAME.npz, with the names and shapes of the tensors and the logits that they give.
"""

import copy
import json
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

FOLDER = Path(__file__).with_name("cases")
CASES = sorted(path.stem for path in FOLDER.glob("*.json"))
IDS = np.random.default_rng(0).integers(256, size=(1, 72))  # longer than a recurrence's chunk
KEPT_COLUMNS = np.s_[..., ::16]  # of the vocabulary, to keep the files small


def keywords_of(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def stored_logits(name):
    return np.load(FOLDER / f"{name}.npz")["logits"]


def write_case(folder, name):
    """Writes a case's checkpoint. Its config has the keywords alone, and relies on defaults."""
    layout = json.loads(np.load(FOLDER / f"{name}.npz")["layout"].item())
    return _write(Path(folder), keywords_of(name), layout)


def _write(folder, keywords, layout):
    folder.mkdir(parents=True)
    tensors = {name: drawn(name, **entry) for name, entry in layout.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(keywords))
    return folder


def drawn(name, shape, mean, integers=None):
    """Returns random values that follow from the name, so that leaving any tensor out shows."""
    if integers is not None:
        return np.array(integers, np.int64)
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    if name.endswith(".A_log"):  # a recurrence that remembers more than one token
        return rng.uniform(-4, 0, shape).astype(np.float32)
    return rng.normal(mean, 0.15, shape).astype(np.float32)


def _auto_class(config):
    import transformers

    if getattr(config, "vision_config", None):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def transformers_model(folder):
    """Opens a checkpoint as its users do. Each tensor must find its place."""
    import torch
    import transformers

    torch.set_num_threads(1)  # more only wait for each other at this size
    config = transformers.AutoConfig.from_pretrained(folder)
    model, loading = _auto_class(config).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not loading["missing_keys"] and not loading["unexpected_keys"], loading
    return model


def transformers_logits(model):
    import torch

    with torch.no_grad():
        return model(torch.tensor(IDS), use_cache=False).logits.numpy()[KEPT_COLUMNS]


def layout_of(keywords, scratch):
    """Returns the shape of each tensor that transformers saves, and whether it starts at one."""
    import transformers

    config = transformers.AutoConfig.for_model(**copy.deepcopy(keywords))
    _auto_class(config).from_config(config).save_pretrained(scratch)
    tensors = load_file(scratch / "model.safetensors")
    return {
        name: {"shape": tensor.shape, "mean": int((tensor == 1).all())}
        | ({"integers": tensor.tolist()} if tensor.dtype == np.int64 else {})
        for name, tensor in tensors.items()
    }


def store(name):
    keywords = keywords_of(name)
    with tempfile.TemporaryDirectory() as scratch:
        layout = layout_of(keywords, Path(scratch, "initial"))
        model = transformers_model(_write(Path(scratch, "drawn"), keywords, layout))
        logits = transformers_logits(model)
    np.savez_compressed(FOLDER / f"{name}.npz", layout=json.dumps(layout).encode(), logits=logits)


if __name__ == "__main__":
    for case in sys.argv[1:]:
        store(case)
