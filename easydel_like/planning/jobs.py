"""Jobs made from a configuration alone, for `plan` and for the search behind `auto`."""

from collections.abc import Callable, Sequence

import jax

from easydel_core.errors import UserError
from easydel_like.assembly.base import open_base
from easydel_like.assembly.resolving import resolve
from easydel_like.assembly.tokenizer import tokenizer_for
from easydel_like.config import RunConfig
from easydel_like.config.program_keys import fixed_settings
from easydel_like.console import log
from easydel_like.data.images.looking import shows_images
from easydel_like.data.tokenizer import Tokenizer
from easydel_like.models.config import PretrainedConfig
from easydel_like.planning.search import search
from easydel_like.runtime.reuse import reused
from easydel_like.step.job import Job, make_job

ROWS_LOOKED_AT = 1000
SEARCHED_KEYS = (
    "sharding_array",
    "micro_batch_size",
    "gradient_accumulation_steps",
    "gradient_checkpointing",
)


def job_maker(
    config: RunConfig,
    devices: Sequence[jax.Device] | None = None,
    model: PretrainedConfig | None = None,
    tokenizer: Tokenizer | None = None,
) -> Callable[[RunConfig], Job]:
    """Returns a function from settings to their job. It reads the model's config once."""
    # With its config in memory, a model's files are not needed.
    keys, _, base = open_base(config.replace(base_model="") if model else config, model)
    has_images = (shows_images(spec, ROWS_LOOKED_AT) for spec in config.datasets)
    if base.image_fields() and not base.loads_tower and any(has_images):
        keys = keys | {"load_vision_tower": True}
        base = base.replace(loads_tower=True)
    config = config.replace(**keys)
    grown_length = None
    if config.special_tokens or config.tokens or tokenizer is not None:
        try:
            grown_length = tokenizer_for(config, base, tokenizer).grown_length
        except UserError:
            log.info(
                "There is no tokenizer, so the plan assumes that special_tokens and tokens add "
                "nothing."
            )

    def job_for(settings: RunConfig) -> Job:
        settings = settings.replace(**keys)
        return make_job(*resolve(settings, base, devices, grown_vocabulary=grown_length))

    return job_for


def with_auto_chosen(
    config: RunConfig,
    model: PretrainedConfig | None,
    tokenizer: Tokenizer | None,
    devices: Sequence[jax.Device] | None = None,
) -> RunConfig:
    """Returns the configuration with each `auto` that needs a search chosen for these devices."""
    keys = [key for key in SEARCHED_KEYS if getattr(config, key) == "auto"]
    if not keys:
        return config
    settings = reused(
        ("auto", fixed_settings(config), config.lora_r, config.beta > 0),
        lambda: search(job_maker(config, devices, model, tokenizer), config, keys).settings,
    )
    log.info("Chosen for `auto`: %s", ", ".join(f"{key}: {x}" for key, x in settings.items()))
    return config.replace(**settings, micro_batch_size=None)
