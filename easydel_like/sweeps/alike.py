"""Which trials can share a loaded base, a compiled step and a batch."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from easydel_like.assembly.spec import AdapterRoom, ModelSpec
from easydel_like.config import RunConfig
from easydel_like.config.program_keys import fixed_settings
from easydel_like.config.schema import ModelKeys
from easydel_like.step.job import Job

Item = TypeVar("Item")
LOADING_KEYS = {
    *ModelKeys.model_fields,
    *("adapter", "sharding_array", "ref_model", "teacher_model", "reward_funcs"),
    *("teacher_load_in_4bit", "teacher_load_in_8bit"),
}
# These treat each element alone, so they keep an unused rank at 0 and are not changed by it.
ELEMENTWISE_OPTIMIZERS = ("adamw", "lion", "sgd")


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Returns the items that have one key together, in the order of their first."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def base_key(config: RunConfig) -> Hashable:
    """Trials that are equal in this hold the same frozen models."""
    return config.model_dump_json(include=LOADING_KEYS)


def padded_specs(jobs: Sequence[Job]) -> list[ModelSpec]:
    """Returns each job's model, with its adapter in the shape of the widest that is like it."""
    specs = [job.spec for job in jobs]
    for numbers in grouped(range(len(jobs)), lambda number: fixed_settings(jobs[number].config)):
        room = _room_for([jobs[number] for number in numbers])
        for number in numbers:
            specs[number] = dataclasses.replace(specs[number], room=room)
    return specs


def _room_for(jobs: Sequence[Job]) -> AdapterRoom:
    config = jobs[0].config
    has_dropout = any(job.config.lora_dropout for job in jobs)
    if config.optimizer not in ELEMENTWISE_OPTIMIZERS or config.optax_transform is not None:
        return AdapterRoom({}, has_dropout)
    ranks: dict[str, int] = {}
    for adaptation in filter(None, (job.spec.adaptation for job in jobs)):
        for path, by_layer in adaptation.ranks.items():
            ranks[path] = max(ranks.get(path, 0), int(by_layer.max()))
    return AdapterRoom(ranks, has_dropout)


def have_one_batch(configs: Sequence[RunConfig]) -> bool:
    """Whether runs that share a step take the same rows at each update."""

    def choice_of_rows(config: RunConfig) -> list[object]:
        entries = [*config.datasets, *config.test_datasets]
        in_memory = [(id(entry.data), id(entry.formatting_func)) for entry in entries]
        keys = {"datasets", "test_datasets", "val_set_size", "shuffle", "seed"}
        return [config.model_dump(include=keys), in_memory]

    first = configs[0]
    is_made_by_code = first.is_online or any(entry.transform for entry in first.datasets)
    return not is_made_by_code and all(choice_of_rows(x) == choice_of_rows(first) for x in configs)
