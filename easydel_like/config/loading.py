"""A YAML file or a dict in, a checked `RunConfig` out."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from easydel_core.errors import did_you_mean
from easydel_like.config import axolotl
from easydel_like.config.dataset import DatasetSpec
from easydel_like.config.refusals import Refusals
from easydel_like.config.schema import RunConfig, TaskSpec
from easydel_like.config.yaml_file import read_yaml

ConfigSource = RunConfig | Mapping[str, Any] | str | os.PathLike[str]
ENTRY_KEYS: dict[str, type[BaseModel]] = {"datasets": DatasetSpec, "test_datasets": DatasetSpec, "eval_tasks": TaskSpec}


def load_config(source: ConfigSource | None = None, /, **overrides: Any) -> RunConfig:
    """Reads axolotl's vocabulary from a YAML file or a dict; keyword arguments replace its keys."""
    return read_config(source, overrides)


def read_config(source: ConfigSource | None, overrides: Mapping[str, Any], *, needs_base: bool = True) -> RunConfig:
    """A model whose weights are given in memory needs no `base_model`."""
    where = ""
    defaults: dict[str, Any] = {} if needs_base else {"base_model": ""}
    if isinstance(source, RunConfig):
        if not overrides:
            return source
        keys = {key: getattr(source, key) for key in source.model_fields_set}
    elif source is None or isinstance(source, Mapping):
        keys = dict(source or {})
    else:
        keys, where = read_yaml(source), f"{os.fspath(source)}: "
    refusals = Refusals()
    translated = axolotl.translate(keys, overrides, refusals)
    try:
        config = RunConfig(**defaults | translated)
    except ValidationError as error:
        refusals.add("\n".join(_explain(error.errors())))
    refusals.raise_all(where)
    return config


def check_each_key(keys: Mapping[str, Any], refusals: Refusals) -> None:
    """Adds the faults of single keys to `refusals`, for a configuration that is refused already.

    Rules between keys are not checked, since some keys are missing.
    """
    try:
        RunConfig.model_validate({"base_model": ""} | axolotl.translate(keys, {}, refusals))
    except ValidationError as error:
        of_one_key = [problem for problem in error.errors() if problem["loc"]]
        refusals.add("\n".join(_explain(of_one_key)))


def _explain(problems: Iterable[Mapping[str, Any]]) -> list[str]:
    """A line per key. A key with several allowed types fails once for each, so those are joined."""
    reasons: dict[str, list[str]] = {}
    for problem in problems:
        location = problem["loc"]
        entry = ENTRY_KEYS.get(str(location[0])) if len(location) > 1 else None
        key = ".".join(map(str, location[: 3 if entry else 1]))
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
        if problem["type"] == "extra_forbidden":
            valid = entry.model_fields if entry else [*RunConfig.model_fields, *axolotl.SPELLINGS]
            hint = did_you_mean(str(location[-1]), valid) or " docs/configuration.md lists the keys."
            reasons[f"Unknown key {key!r}.{hint}"] = []
        elif problem["type"] == "missing" and (len(location) == 1 or entry):
            reasons[f"{key} is missing. Add it."] = []
        elif not location:
            reasons[reason] = []
        else:
            reason = "expected more items" if problem["type"] == "missing" else reason
            reasons.setdefault(f"{key} is {problem['input']!r:.80}: ", []).append(reason)
    return [start + "; or ".join(dict.fromkeys(ends)) for start, ends in reasons.items()]
