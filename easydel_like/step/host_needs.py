"""What each host needs beside its chips: a download, memory and a disk. It reads no weights."""

import os
from collections import Counter
from typing import NamedTuple

import jax

from easydel_like.assembly.spec import ModelSpec
from easydel_like.hub.fetching import window_bytes
from easydel_like.hub.shards import shard_bytes
from easydel_like.io.paths import is_remote
from easydel_like.runtime.chips import GIB
from easydel_like.step.job import Job
from easydel_like.step.source import longest_shape
from easydel_like.step.train_step import TrainStep


class HostNeeds(NamedTuple):
    """Estimates for the host that needs most, in bytes. Python and the compiler come on top."""

    hosts: int
    download_bytes: int  # of weights, to start
    memory_bytes: int  # the most of loading, saving a checkpoint, and exporting
    disk_bytes: int  # in `output_dir`, if each host has its own

    def __str__(self) -> str:
        download, memory, disk = (f"{size / GIB:.1f} GiB" for size in self[1:])
        return (
            f"Each of {self.hosts} host(s) needs about: {download} of download, {memory} of memory "
            f"for weights, and {disk} of disk for checkpoints and the export."
        )


def host_needs(job: Job, hosts: int) -> HostNeeds:
    config = job.config
    models = [(config.base_model, job.spec)]
    models += [(model.files.name, model.spec) for model in job.frozen_models.values()]
    remote = [_layer_bytes(x) for name, x in models if not os.path.isdir(os.path.expanduser(name))]
    windows = [max(*layers, min(window_bytes(hosts), sum(layers))) for layers in remote]
    # A window is held, beside this host's share of it and of the next.
    loading = max(windows, default=0) * (1 + 2 / hosts if hosts > 1 else 2)

    arrays = jax.tree.leaves(TrainStep(job, longest_shape(job), 1).abstract_state)
    checkpoint = sum(array.size * array.dtype.itemsize for array in arrays) / hosts
    checkpoints = 0 if config.save_strategy == "no" else (config.save_total_limit or 1) + 1
    layers = _layer_bytes(job.spec)
    adapter = 4 * sum(x.size for x in job.spec.abstract.trained.values()) * bool(config.adapter)
    whole = sum(layers) if config.merge_lora or not config.adapter else 0
    shard = min(shard_bytes(whole), whole) if hosts > 1 else 0
    memory = max(loading + max(shard, *layers), checkpoint, adapter)
    disk = 0 if is_remote(config.output_dir) else checkpoints * checkpoint + adapter + whole
    return HostNeeds(hosts, sum(map(sum, remote)) // hosts, int(memory), int(disk))


def _layer_bytes(spec: ModelSpec) -> list[int]:
    """Returns the stored size of each layer, and of all that lies outside them."""
    config = spec.model.config
    width = 4 if (config.get("dtype") or config.get("torch_dtype")) == "float32" else 2
    sizes: Counter[int | None] = Counter()
    for parameter in spec.parameters.values():
        for layer in parameter.layers:
            sizes[layer] += width * parameter.size // len(parameter.layers)
    return list(sizes.values())
