"""Decides whether a run loads its base's vision tower, by reading its data first."""

import jax

from easydel_like.assembly.base import Base, open_base
from easydel_like.assembly.tokenizer import tokenizer_for
from easydel_like.config import RunConfig
from easydel_like.console import silenced
from easydel_like.data import PreparedData, Tokenizer, prepare
from easydel_like.data.images.looking import shows_images
from easydel_like.data.reading.sources import EVALUATION_SPLITS
from easydel_like.evaluation.tasks import source_of
from easydel_like.methods import method_of, reader_of
from easydel_like.models.config import PretrainedConfig
from easydel_like.objectives.protocol import TrainingObjective
from easydel_like.runtime.hosts import together


def with_tower_for_images(
    config: RunConfig,
    model: PretrainedConfig | None,
    tokenizer: Tokenizer | None,
    objective: TrainingObjective | None,
) -> tuple[RunConfig, PreparedData | None]:
    """Returns the keys, with the tower if the data has images, and any data that it had to read.

    Every host must call this together.
    """
    is_open = config.base_model and config.data_version > 1 and not config.load_vision_tower
    if not is_open or not (config.datasets or config.test_datasets or config.eval_tasks):
        return config, None
    with silenced():
        base = together(open_base, config, model)
    if base.model.image_fields() is None:
        return config, None
    if any(shows_images(source_of(task), splits=EVALUATION_SPLITS) for task in config.eval_tasks):
        return config.replace(load_vision_tower=True), None
    if not config.datasets and not config.test_datasets:
        return config, None
    data = together(_prepared, config.replace(**base.keys), base, tokenizer, objective)
    has_images = any(examples and examples.has_images for examples in (data.train, data.eval))
    return config.replace(load_vision_tower=True) if has_images else config, data


def _prepared(
    config: RunConfig, base: Base, given: Tokenizer | None, objective: TrainingObjective | None
) -> PreparedData:
    with silenced():
        tokenizer, grown_length = tokenizer_for(config, base.model, given)
    if config.lora_model_dir and tokenizer is not None:  # its run may have added tokens
        grown_length = len(tokenizer)
    vocab_size = max(base.model.vocab_size, grown_length or 0)
    method = method_of(config, vocab_size)
    per_device = int(config.micro_batch_size or 1) * int(config.gradient_accumulation_steps)
    rows = config.global_batch_size or jax.device_count() * per_device
    return prepare(
        config,
        tokenizer,
        vocab_size,
        rows_needed=config.max_steps and config.max_steps * rows,
        reader=reader_of(objective or method, method),
        is_multimodal=True,
        is_on_all_hosts=jax.process_count() > 1,
    )
