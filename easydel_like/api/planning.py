"""`plan`: whether a job fits a TPU slice, with no TPU at hand."""

import dataclasses
from collections.abc import Sequence
from typing import Any, overload

from easydel_core.errors import UserError
from easydel_like.config import RunConfig, load_config
from easydel_like.config.loading import ConfigSource
from easydel_like.console import log
from easydel_like.planning.estimates import run_estimates
from easydel_like.planning.jobs import SEARCHED_KEYS, job_maker
from easydel_like.planning.plan import compile_plan
from easydel_like.planning.result import Plan, Plans
from easydel_like.planning.run_length import UnknownLength, check_total_tokens, steps_of_run
from easydel_like.planning.search import search
from easydel_like.planning.slices import host_count, slice_devices
from easydel_like.step.host_needs import host_needs


@overload
def plan(
    config: ConfigSource | None = ...,
    /,
    *,
    tpu: str,
    auto: bool = ...,
    total_tokens: float | None = ...,
    **keys: Any,
) -> Plan: ...
@overload
def plan(
    config: ConfigSource | None = ...,
    /,
    *,
    tpu: list[str],
    auto: bool = ...,
    total_tokens: float | None = ...,
    **keys: Any,
) -> Plans: ...
def plan(
    config: ConfigSource | None = None,
    /,
    *,
    tpu: str | Sequence[str],
    auto: bool = False,
    total_tokens: float | None = None,
    **keys: Any,
) -> Plan | Plans:
    """Compiles the step that `train` would run, for a TPU slice. It needs only a config.json.

    Args:
      config: A YAML file's path, or a dict of its keys.
      tpu: The slice, such as "v4-32" or "v5e-8", or a list of slices to compare.
      auto: Whether to search for the fastest settings that fit and leave the maths as it is.
      total_tokens: The tokens of the whole run, for its hours. By default its length comes from
        `max_steps`, or else from the data if that is at hand.
      **keys: Keys that add to or replace those of `config`.

    Returns:
      The compiler's figures for memory and time, for each slice if there is a list. They are
      estimates, not timings.

    Example:
      >>> print(easydel_like.plan("job.yaml", tpu="v5e-8", auto=True))
    """
    settings = load_config(config, **keys)
    check_total_tokens(total_tokens)
    if isinstance(tpu, str):
        return _plan_for(settings, tpu, auto, total_tokens)
    if not tpu:
        raise UserError('tpu is empty. Name a slice, such as "v4-32".')
    for name in tpu:  # a misspelt last slice should not cost the compilations before it
        slice_devices(name)
    plans = Plans()
    for name in dict.fromkeys(tpu):
        log.info("Planning for %s", name)
        plans[name] = _plan_for(settings, name, auto, total_tokens)
    return plans


def _plan_for(config: RunConfig, tpu: str, auto: bool, total_tokens: float | None) -> Plan:
    job_for = job_maker(config, slice_devices(tpu))
    searched = [
        key for key in (*SEARCHED_KEYS, "use_scan_mlp") if auto or getattr(config, key) == "auto"
    ]
    result = search(job_for, config, searched) if searched else compile_plan(job_for(config))
    job = job_for(config.replace(**result.settings, micro_batch_size=None))
    result = dataclasses.replace(result, host=host_needs(job, host_count(tpu))._asdict())
    if not result.estimates:
        return result
    try:
        steps = steps_of_run(job, total_tokens)
    except UnknownLength as reason:
        return dataclasses.replace(result, notes=[*result.notes, str(reason)])
    whole_run = run_estimates(job, result.estimates["step_seconds"], steps)
    return dataclasses.replace(result, estimates=result.estimates | whole_run)
