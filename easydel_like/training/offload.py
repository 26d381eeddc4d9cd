"""An optimiser update whose state lives in the host's memory, and visits the device one tensor at a time."""

from collections.abc import Callable
from typing import Any

import jax

from easydel_core.lora import Tensors

Update = Callable[[Any], tuple[Tensors, Any]]


def tensor_in(path: tuple[Any, ...], tensors: Tensors) -> str | None:
    """The trained tensor that a leaf of the optimiser's state belongs to."""
    return next((part.key for part in path if getattr(part, "key", None) in tensors), None)


def streamed(update: Update, opt_state: Any, abstract: Any, trained: Tensors, ready: jax.Array) -> tuple[Tensors, Any]:
    """`update` turns a state on the device into new tensors and a new state. Nothing is fetched before `ready`.

    Left alone, XLA fetches the whole state early, which saves nothing. So `update` is traced once for each tensor, with
    that tensor's state fetched only after the last one's has gone back, and only that tensor's results are kept.
    """
    leaves, structure = jax.tree.flatten_with_path(opt_state)
    old, homes = [leaf for _, leaf in leaves], [like.sharding for like in jax.tree.leaves(abstract)]
    away = {i: tensor_in(path, trained) for i, (path, _) in enumerate(leaves) if homes[i].memory_kind == "pinned_host"}

    def run(state: list[jax.Array]) -> tuple[Tensors, list[jax.Array]]:
        here = [jax.device_put(x, homes[i].with_memory_kind("device")) if i in away else x for i, x in enumerate(state)]
        tensors, new_state = update(jax.tree.unflatten(structure, here))
        return tensors, jax.tree.leaves(new_state)

    tensors, new = run(old)
    previous: dict[int, jax.Array] = {}
    for name in dict.fromkeys(away.values()):
        own = {i: old[i] for i, tensor in away.items() if tensor == name}
        ready, previous, own = jax.lax.optimization_barrier((ready, previous, own))
        new = [previous.get(i, x) for i, x in enumerate(new)]
        own_tensors, own_state = run([own.get(i, x) for i, x in enumerate(old)])
        tensors[str(name)] = own_tensors[str(name)]
        previous = {i: jax.device_put(own_state[i], homes[i]) for i in own}
    return tensors, jax.tree.unflatten(structure, [previous.get(i, x) for i, x in enumerate(new)])
