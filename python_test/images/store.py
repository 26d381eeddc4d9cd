"""Stores each tiny model's tensors' shapes, and transformers' log-probabilities of the answers.

After changing seeing.py, run `python -m images.store` in python_test, with torch installed.
"""

import json
import tempfile
from pathlib import Path

import numpy as np

from families.store import layout_of, transformers_model
from images import seeing


def log_probs_in_transformers(folder):
    model, processor = transformers_model(folder), seeing.transformers_processor(folder)
    pairs = zip(seeing.PROMPTS, seeing.ANSWERS, strict=True)
    return np.concatenate([seeing.torch_log_probs(model, processor, *x).detach() for x in pairs])


def stored_log_probs(name):
    return np.load(seeing.STORED)[f"{name}.log_probs"]


if __name__ == "__main__":
    stored = {}
    for name in seeing.FAMILIES:
        with tempfile.TemporaryDirectory() as scratch:
            layout = layout_of(seeing.config_of(name), Path(scratch, "initial"))
            base = seeing.write_base(Path(scratch, "drawn"), name, layout)
            stored[name] = json.dumps(layout).encode()
            stored[f"{name}.log_probs"] = log_probs_in_transformers(base)
    np.savez_compressed(seeing.STORED, **stored)
