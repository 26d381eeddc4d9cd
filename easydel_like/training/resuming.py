"""Sets a run up as the checkpoint that it goes on from was: on its date, and by its rules."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable
from datetime import date, timedelta
from typing import Any

from etils import epath

from easydel_core.errors import UserError
from easydel_like.assembly.stored_keys import restored
from easydel_like.config import RunConfig
from easydel_like.config.schema import FULL_RATE, given_keys
from easydel_like.data.chat.dates import writes_date
from easydel_like.io.durable import json_object
from easydel_like.outputs import resume
from easydel_like.outputs.checkpoints import read_manifest
from easydel_like.runtime import hosts
from easydel_like.training.setup import Setup

# A run may have started some days before its checkpoint, or in another time zone.
DAYS_SEARCHED = (0, -1, 1, -2, -3, -4, -5, -6, -7)


def with_checkpoint(
    config: RunConfig, checkpoint: str | os.PathLike[str] | bool | None
) -> RunConfig:
    """Returns the configuration with `train`'s argument `resume_from_checkpoint` among its keys."""
    if checkpoint is True:
        return config.replace(resume_from_checkpoint=None, auto_resume_from_checkpoints=True)
    if checkpoint:
        return config.replace(resume_from_checkpoint=os.fspath(checkpoint))
    return config


def set_up_to_resume(
    config: RunConfig, set_up: Callable[[RunConfig], Setup], ready: Setup | None = None
) -> Setup:
    """Returns the setup that can go on from the run's checkpoint, or a new run's if it has none.

    Every host must call this together.

    Args:
      config: The keys as the user gave them.
      set_up: Makes a setup from keys.
      ready: One that has been made already, and is returned if it will do.
    """
    fingerprint, attempts = _checkpoints_choices(config)
    first = None
    for choices in attempts:
        wanted = config.replace(**choices)
        setup = ready if ready and _is_made_with(ready, wanted, choices) else set_up(wanted)
        first = first or setup
        if setup.data.fingerprint == fingerprint or not _is_dated(setup):
            return setup
    assert first is not None
    return first  # resuming refuses it, and says why


def _is_dated(setup: Setup) -> bool:
    return writes_date(setup.assembly.assets.tokenizer)


def _is_made_with(setup: Setup, config: RunConfig, keys: Iterable[str]) -> bool:
    """A date that changes no token does not count, since a generator can be read only once."""
    keys = [key for key in keys if key != "chat_template_date" or _is_dated(setup)]
    return all(getattr(setup.job.config, key) == getattr(config, key) for key in keys)


def _checkpoints_choices(config: RunConfig) -> tuple[str | None, list[dict[str, Any]]]:
    """Returns the fingerprint of a checkpoint's data, and the keys that may give it."""
    paths = []
    with contextlib.suppress(UserError, OSError):  # `train` reports them, when it resumes
        paths = resume.candidates(config)
    for path in paths:
        with contextlib.suppress(UserError):
            manifest = read_manifest(path)
            return manifest["data_fingerprint"], _choices(config, manifest["config"], path)
    return None, [{}]


def _choices(config: RunConfig, stored: dict[str, Any], path: epath.Path) -> list[dict[str, Any]]:
    choices = {"data_version": stored["data_version"]}
    choices |= restored(stored, ["revision_of_model"], given_keys(config))
    if "learning_rate" not in config.model_fields_set and choices["data_version"] == 1:
        choices["learning_rate"] = FULL_RATE  # the default for every job before release 0.3.0
    if config.chat_template_date:
        return [choices]
    days = [stored["chat_template_date"]] if stored.get("chat_template_date") else _days_near(path)
    return [choices | {"chat_template_date": day} for day in days]


def _days_near(checkpoint: epath.Path) -> list[str]:
    """Returns the days on which a run that did not record its date may have started."""
    metadata = json_object(checkpoint / "_CHECKPOINT_METADATA")  # Orbax's own
    seconds = metadata.get("init_timestamp_nsecs", time.time_ns()) / 1e9
    written = date.fromordinal(hosts.from_all_hosts(date.fromtimestamp(seconds).toordinal())[0])
    return [(written + timedelta(days)).isoformat() for days in DAYS_SEARCHED]
