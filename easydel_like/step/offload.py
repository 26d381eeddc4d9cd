"""An optimiser update whose state lives on the host, and visits the device one tensor at a time."""

from collections.abc import Callable

import jax

from easydel_core.lora import Tensors, Tree
from easydel_core.optimizers import GuardState

Update = Callable[[GuardState], tuple[Tensors, GuardState]]
Leaves = dict[int, jax.Array]  # of the optimiser's state, by their place in its flattened tree


def tensor_in(path: jax.tree_util.KeyPath, tensors: Tensors) -> str | None:
    """Returns the name of the trained tensor that a leaf of the optimiser's state belongs to."""
    keys = (part.key for part in path if isinstance(part, jax.tree_util.DictKey))
    return next((str(key) for key in keys if key in tensors), None)


def streamed_update(
    update: Update, opt_state: GuardState, homes: Tree, trained: Tensors, *, ready: jax.Array
) -> tuple[Tensors, GuardState]:
    """Runs `update` so that only one tensor's state is on the device at a time.

    Left alone, XLA fetches the whole state early, which saves nothing. So `update` is traced once
    for each tensor. That tensor's state is fetched only after the last one's has gone back, and
    only that tensor's results are kept.

    Args:
      update: Turns a state on the device into new tensors and a new state.
      opt_state: The state, some of it on the host.
      homes: The sharding that each leaf of the state has between updates.
      trained: The tensors that the state belongs to.
      ready: Nothing is fetched before this array is computed.
    """
    with_paths, structure = jax.tree.flatten_with_path(opt_state)
    old: Leaves = {i: leaf for i, (_, leaf) in enumerate(with_paths)}
    home_of = jax.tree.leaves(homes)
    tensor_of_offloaded = {
        i: tensor_in(path, trained)
        for i, (path, _) in enumerate(with_paths)
        if home_of[i].memory_kind == "pinned_host"
    }

    def run(state: Leaves) -> tuple[Tensors, Leaves]:
        fetched = {
            i: jax.device_put(state[i], home_of[i].with_memory_kind("device"))
            for i in tensor_of_offloaded
        }
        tensors, new_state = update(jax.tree.unflatten(structure, (state | fetched).values()))
        return tensors, dict(enumerate(jax.tree.leaves(new_state)))

    tensors, new = run(old)
    sent_back: Leaves = {}
    for name in dict.fromkeys(tensor_of_offloaded.values()):
        assert name is not None
        own = {i: old[i] for i, tensor in tensor_of_offloaded.items() if tensor == name}
        ready, sent_back, own = jax.lax.optimization_barrier((ready, sent_back, own))
        new |= sent_back
        own_tensors, own_state = run(old | own)
        tensors[name] = own_tensors[name]
        sent_back = {i: jax.device_put(own_state[i], home_of[i]) for i in own}
    return tensors, jax.tree.unflatten(structure, (new | sent_back).values())
