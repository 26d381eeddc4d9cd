"""Turning a YAML file or a dict into a checked `RunConfig`."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from easydel_core.errors import did_you_mean
from easydel_like.config import axolotl
from easydel_like.config.dataset import DatasetSpec
from easydel_like.config.refusals import Refusals
from easydel_like.config.schema import RunConfig, given_keys
from easydel_like.config.task import TaskSpec
from easydel_like.config.yaml_file import read_yaml

ConfigSource = RunConfig | Mapping[str, Any] | str | os.PathLike[str]
# The keys that hold a list of entries, with the class of an entry.
ENTRY_KEYS: dict[str, type[BaseModel]] = {
    "datasets": DatasetSpec,
    "test_datasets": DatasetSpec,
    "eval_tasks": TaskSpec,
}


def load_config(source: ConfigSource | None = None, /, **overrides: Any) -> RunConfig:
    """Reads and checks a run's configuration, without loading a model or data.

    Args:
      source: A YAML file's path, a dict of its keys, or a `RunConfig`. The keys are those of
        docs/reference/configuration.md, or axolotl's spellings of them.
      **overrides: Keys that replace those of `source`.

    Returns:
      The frozen configuration.

    Raises:
      UserError: Some keys are unknown, unsupported or wrong. It names them all.

    Example:
      >>> config = easydel_like.load_config("job.yaml", learning_rate=1e-4)
    """
    return read_config(source, overrides)


def read_config(
    source: ConfigSource | None, overrides: Mapping[str, Any], *, needs_base: bool = True
) -> RunConfig:
    """Does the work of `load_config`. A model that is given in memory needs no `base_model`."""
    error_prefix = ""
    if isinstance(source, RunConfig):
        if not overrides:
            return source
        keys = given_keys(source)
    elif source is None or isinstance(source, Mapping):
        keys = dict(source or {})
    else:
        keys = read_yaml(source)
        error_prefix = f"{os.fspath(source)}: "
    refusals = Refusals()
    translated = axolotl.translate(keys, overrides, refusals)
    if not needs_base:
        translated.setdefault("base_model", "")
    try:
        config = RunConfig(**translated)
    except ValidationError as error:
        refusals.add(_explain(error.errors()))
    refusals.raise_all(error_prefix)
    return config


def check_each_key(keys: Mapping[str, Any], refusals: Refusals) -> None:
    """Adds the faults of single keys to `refusals`, for a configuration that is refused already.

    Rules between keys are not checked, since some keys are missing.
    """
    try:
        RunConfig.model_validate({"base_model": ""} | axolotl.translate(keys, {}, refusals))
    except ValidationError as error:
        refusals.add(_explain(problem for problem in error.errors() if problem["loc"]))


def _explain(problems: Iterable[ErrorDetails]) -> str:
    """Returns a line for each wrong key.

    A key with several allowed types fails once for each, so its reasons are joined.
    """
    reasons: dict[str, list[str]] = {}  # by the start of the line
    for problem in problems:
        start, reason = _describe(problem)
        known = reasons.setdefault(start, [])
        if reason and reason not in known:
            known.append(reason)
    return "\n".join(start + "; or ".join(ends) for start, ends in reasons.items())


def _describe(problem: ErrorDetails) -> tuple[str, str | None]:
    """Returns the start of a problem's line, and the reason that ends it if it needs one."""
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    location = [str(part) for part in problem["loc"]]
    if not location:  # rules between keys
        return reason, None
    key, *inner = location
    entry = ENTRY_KEYS.get(key) if inner else None
    if entry:
        key = ".".join(location[:3])  # such as datasets.0.path
    if problem["type"] == "extra_forbidden":
        valid = entry.model_fields if entry else [*RunConfig.model_fields, *axolotl.SPELLINGS]
        hint = (
            did_you_mean(location[-1], valid) or " docs/reference/configuration.md lists the keys."
        )
        return f"Unknown key {key!r}.{hint}", None
    if problem["type"] == "missing":
        if entry or not inner:
            return f"{key} is missing. Add it.", None
        reason = "expected more items"
    return f"{key} is {problem['input']!r:.80}: ", reason
