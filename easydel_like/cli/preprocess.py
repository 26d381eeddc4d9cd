"""`preprocess`: what a run will learn, before any device time is spent."""

import itertools
import json
import sys

import numpy as np

from easydel_like.assembly.tokenizer import tokenizer_for
from easydel_like.config import RunConfig
from easydel_like.data import IGNORED, Batches, prepare, preview
from easydel_like.hub.files import ModelFiles


def show_data(config: RunConfig, show: int, as_json: bool) -> None:
    model = ModelFiles(config.base_model, config.revision_of_model).model_config(config.overrides_of_model_config)
    tokenizer, grown = tokenizer_for(config, model)
    # The mesh is not known here, so a per-device batch counts one device.
    passes = config.gradient_accumulation_steps
    rows = config.global_batch_size or int(config.micro_batch_size or 1) * int(passes)
    data = prepare(
        config, tokenizer, max(model.vocab_size, grown or 0), rows_needed=config.max_steps and config.max_steps * rows
    )
    for example in data.train if as_json else ():
        labels = np.where(example.supervised, example.input_ids, IGNORED)
        print(json.dumps({"input_ids": example.input_ids.tolist(), "labels": labels.tolist()}))
    stream = sys.stderr if as_json else sys.stdout
    for number, example in enumerate(itertools.islice(data.train, show), start=1):
        print(f"--- example {number} ---\n{preview(example, tokenizer, stream.isatty())}", file=stream)
    print(f"Training data: {data.counts.summary()}", file=stream)
    if data.eval_counts:
        print(f"Evaluation data: {data.eval_counts.summary()}", file=stream)
    packed = Batches(
        data.train, sequence_len=config.sequence_len, rows_per_update=1, packing=True, pad_to_sequence_len=True,
        shuffle=False, seed=0,
    )  # fmt: skip
    when = "" if config.sample_packing else ", with sample_packing: true"
    size = f"{packed.steps_per_epoch:,} rows of {config.sequence_len}"
    print(f"Packing efficiency{when}: {packed.efficiency:.1%} in {size}", file=stream)
