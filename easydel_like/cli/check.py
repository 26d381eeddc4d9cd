"""Turns a run configuration into what `check` tests."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from easydel_like.assembly.base import open_base
from easydel_like.assembly.resolving import resolve
from easydel_like.checking.cases import Workload
from easydel_like.checking.report import Report, run_checks
from easydel_like.config import RunConfig
from easydel_like.config.loading import read_config
from easydel_like.console import log
from easydel_like.models.config import PretrainedConfig, config_from_dict
from easydel_like.planning.jobs import job_maker
from easydel_like.runtime import hosts
from easydel_like.step.host_needs import host_needs

# With no base_model, these stand for the common case and for the kernels' other paths.
SIZES = {"hidden_size": 1024, "num_attention_heads": 4, "num_key_value_heads": 2}
PLAIN_MODEL = SIZES | {"model_type": "llama", "head_dim": 64}
EXPERT_MODEL = SIZES | {"model_type": "mixtral", "head_dim": 128, "sliding_window": None}
WINDOWED_MODEL = SIZES | {"model_type": "gemma2", "head_dim": 256, "sliding_window": 512}


def check_machine(path: str | None, keys: Mapping[str, Any]) -> Report:
    """Checks what the job in a YAML file would use, or the common kernels if there is no file."""
    config = read_config(path, keys, needs_base=path is not None)
    hosts.start_runtime()
    if config.sharding_array == "auto":
        log.info("sharding_array is auto, so the default mesh is checked.")
        config = config.replace(sharding_array=(1, -1, 1, 1))
    # These change no kernel, and `auto` would need a search.
    unsearched = {
        "gradient_checkpointing": True,
        "micro_batch_size": None,
        "gradient_accumulation_steps": 1,
    }
    config = config.replace(
        **{key: x for key, x in unsearched.items() if getattr(config, key) == "auto"}
    )
    workloads = hosts.together(_workloads, config, keys)
    report = run_checks(workloads, config)
    if not config.base_model:
        return report
    job = hosts.together(lambda: job_maker(config)(config))
    return dataclasses.replace(report, host_needs=host_needs(job, jax.process_count())._asdict())


def _workloads(config: RunConfig, keys: Mapping[str, Any]) -> list[Workload]:
    if config.base_model:
        return [_workload(config, open_base(config).model)]
    models = [config_from_dict(fields) for fields in (EXPERT_MODEL, WINDOWED_MODEL)]
    workloads = [_workload(config, model) for model in models]
    if not keys.keys() & {"attn_mechanism", "sharding_array"}:
        ring_size = 1 if jax.device_count() % 2 else 2
        ring = config.replace(attn_mechanism="ring", sharding_array=(1, -1, 1, ring_size))
        workloads.append(_workload(ring, config_from_dict(PLAIN_MODEL)))
    return workloads


def _workload(config: RunConfig, model: PretrainedConfig) -> Workload:
    spec = resolve(config, model).spec
    return Workload(
        spec.arch, spec.model.config.execution, spec.model.dtype, spec.mesh, config.decodes
    )
