"""How many updates a planned run makes."""

import math

from easydel_core.errors import UserError
from easydel_like.assembly.tokenizer import tokenizer_for
from easydel_like.data import prepare
from easydel_like.step.job import Job
from easydel_like.step.length import batches_of, total_steps
from easydel_like.step.source import longest_shape

REMEDY = "For the whole run's hours, give max_steps or --total-tokens."


class UnknownLength(Exception):
    """Says why the run's length is not known, and how to give it."""


def check_total_tokens(total_tokens: float | None) -> None:
    if total_tokens is not None and not 0 < total_tokens < math.inf:
        raise UserError(f"total_tokens is {total_tokens}. Give a positive number, such as 2e9.")


def steps_of_run(job: Job, total_tokens: float | None) -> int:
    """Counts the updates: from a number of tokens, from `max_steps`, or else from the data."""
    config = job.config
    if total_tokens is not None:
        length = config.sequence_len if config.is_online else longest_shape(job).length
        return math.ceil(total_tokens / (job.rows_per_update * length))
    if config.max_steps:
        return config.max_steps
    if not config.datasets:
        raise UnknownLength(f"There are no datasets. {REMEDY}")
    try:
        tokenizer = tokenizer_for(config, job.model.config).tokenizer
        examples = prepare(config, tokenizer, job.arch.vocab_size, reader=job.reader).train
    except (UserError, OSError) as error:  # a plan is often made away from its data
        raise UnknownLength(f"The data was not counted: {error} {REMEDY}") from None
    return total_steps(config, batches_of(job, examples).steps_per_epoch)
