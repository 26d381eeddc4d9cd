"""`preprocess`: what a run will learn, before any device time is spent."""

import itertools
import json
import sys

import numpy as np

from easydel_like.assembly.tokenizer import tokenizer_for
from easydel_like.config import RunConfig
from easydel_like.data import IGNORED, Batches, PreparedData, prepare, preview
from easydel_like.hub.files import ModelFiles


def show_data(config: RunConfig, show: int, as_json: bool) -> None:
    """Prepares the data, and prints its counts.

    Args:
      config: The run's configuration.
      show: How many examples to print, with their supervised tokens marked.
      as_json: Whether to print every training example as JSON, and the rest on standard error.
    """
    files = ModelFiles(config.base_model, config.revision_of_model)
    model = files.model_config(config.overrides_of_model_config)
    tokenizer, grown_vocab_size = tokenizer_for(config, model)
    vocab_size = max(model.vocab_size, grown_vocab_size or 0)
    data = prepare(
        config,
        tokenizer,
        vocab_size,
        rows_needed=_rows_needed(config),
        is_multimodal=model.is_multimodal,
    )

    if as_json:
        for example in data.train:
            labels = np.where(example.supervised, example.input_ids, IGNORED)
            print(json.dumps({"input_ids": example.input_ids.tolist(), "labels": labels.tolist()}))
    stream = sys.stderr if as_json else sys.stdout
    for number, example in enumerate(itertools.islice(data.train, show), start=1):
        print(f"--- example {number} ---", file=stream)
        print(preview(example, tokenizer, stream.isatty()), file=stream)
    print(f"Training data: {data.counts.summary()}", file=stream)
    if data.eval_counts:
        print(f"Evaluation data: {data.eval_counts.summary()}", file=stream)
    print(_packing_summary(config, data), file=stream)


def _rows_needed(config: RunConfig) -> int | None:
    if config.max_steps is None:
        return None
    if config.global_batch_size:
        return config.max_steps * config.global_batch_size
    # The mesh is not known here, so a per-device batch counts one device.
    rows = int(config.micro_batch_size or 1) * int(config.gradient_accumulation_steps)
    return config.max_steps * rows


def _packing_summary(config: RunConfig, data: PreparedData) -> str:
    packed = Batches(
        data.train,
        sequence_len=config.sequence_len,
        rows_per_update=1,
        packing=True,
        pad_to_sequence_len=True,
        shuffle=False,
        seed=0,
    )
    condition = "" if config.sample_packing else ", with sample_packing: true"
    size = f"{packed.steps_per_epoch:,} rows of {config.sequence_len}"
    return f"Packing efficiency{condition}: {packed.efficiency:.1%} in {size}"
