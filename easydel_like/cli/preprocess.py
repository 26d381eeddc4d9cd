"""`preprocess`: what a run will learn, before any device time is spent."""

import json
import sys

from easydel_like.assembly.base import open_base
from easydel_like.assembly.tokenizer import tokenizer_for
from easydel_like.batching.batches import Batches
from easydel_like.config import RunConfig
from easydel_like.data import PreparedData, prepare, preview
from easydel_like.data.printed import as_printed, titled
from easydel_like.methods import method_of, reader_of
from easydel_like.models.architecture import allows_shared_prompts


def show_data(config: RunConfig, show: int, as_json: bool) -> None:
    """Prepares the data, and prints its counts.

    Args:
      config: The run's configuration.
      show: How many examples to print, with their supervised tokens marked.
      as_json: Whether to print every training example as JSON, and the rest on standard error.
    """
    keys, _, model = open_base(config)
    config = config.replace(**keys)
    tokenizer, grown_vocab_size = tokenizer_for(config, model)
    vocab_size = max(model.vocab_size, grown_vocab_size or 0)
    data = prepare(
        config,
        tokenizer,
        vocab_size,
        reader=reader_of(method_of(config, vocab_size)),
        rows_needed=_rows_needed(config),
        is_multimodal=model.is_multimodal,
    )

    if as_json:
        for index in range(len(data.train)):
            print(json.dumps(as_printed(data.train.group(index), data.train.has_weights)))
    stream = sys.stderr if as_json else sys.stdout
    for index in range(min(show, len(data.train))):
        for title, sequence in titled(data.train.group(index)):
            print(f"--- example {index + 1}{title} ---", file=stream)
            print(preview(sequence, tokenizer, stream.isatty()), file=stream)
    part = " (the first block of a stream)" if data.stream else ""
    print(f"Training data{part}: {data.counts.summary()}", file=stream)
    if data.eval_counts:
        print(f"Evaluation data: {data.eval_counts.summary()}", file=stream)
    if config.is_online:  # its rows are packed once the answers are written
        return
    shares = allows_shared_prompts(model.architecture(), config.sequence_len)
    print(_packing_summary(config, data, share_prompts=shares), file=stream)


def _rows_needed(config: RunConfig) -> int | None:
    if config.max_steps is None:
        return None
    if config.global_batch_size:
        return config.max_steps * config.global_batch_size
    # The mesh is not known here, so a per-device batch counts one device.
    rows = int(config.micro_batch_size or 1) * int(config.gradient_accumulation_steps)
    return config.max_steps * rows


def _packing_summary(config: RunConfig, data: PreparedData, *, share_prompts: bool) -> str:
    packed = Batches(
        data.train,
        sequence_len=config.sequence_len,
        rows_per_update=1,
        packing=True,
        pad_to_sequence_len=True,
        shuffle=False,
        seed=0,
        share_prompts=share_prompts,
    )
    condition = "" if config.sample_packing else ", with sample_packing: true"
    _, length = packed.shape(total_steps=1)
    size = f"{packed.steps_per_epoch:,} rows of {length}"
    return f"Packing efficiency{condition}: {packed.efficiency:.1%} in {size}"
