"""`plan`: whether a job fits a TPU slice, with no TPU at hand."""

from typing import Any

from easydel_like.config import load_config
from easydel_like.config.loading import ConfigSource
from easydel_like.planning.jobs import SEARCHED_KEYS, job_maker
from easydel_like.planning.plan import Plan, compile_plan
from easydel_like.planning.search import search
from easydel_like.planning.slices import slice_devices


def plan(
    config: ConfigSource | None = None, /, *, tpu: str, auto: bool = False, **keys: Any
) -> Plan:
    """Compiles the step that `train` would run, for a TPU slice. It needs only a config.json.

    Args:
      config: A YAML file's path, or a dict of its keys.
      tpu: The slice, such as "v4-32" or "v5e-8".
      auto: Whether to search for the fastest settings that fit and leave the maths as it is.
      **keys: Keys that add to or replace those of `config`.

    Returns:
      The compiler's figures for memory and time. They are estimates, not timings.

    Example:
      >>> print(easydel_like.plan("job.yaml", tpu="v5e-8", auto=True))
    """
    settings = load_config(config, **keys)
    job_for = job_maker(settings, slice_devices(tpu))
    searched = [
        key for key in (*SEARCHED_KEYS, "use_scan_mlp") if auto or getattr(settings, key) == "auto"
    ]
    return search(job_for, settings, searched) if searched else compile_plan(job_for(settings))
