import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

import easydel_core as core
from easydel_like.step.offload import streamed_update, tensor_in


def test_a_streamed_update_equals_the_whole_one_even_where_tensors_are_coupled():
    rng = np.random.default_rng(0)
    trained, grads, later = (
        {name: jnp.asarray(rng.normal(size=(4, 3))) for name in "abc"} for _ in range(3)
    )
    optimizer = optax.chain(
        core.record_lion_cosine(), optax.scale_by_adam(), optax.clip_by_global_norm(0.1)
    )
    state = optimizer.update(grads, optimizer.init(trained))[1]
    device = NamedSharding(core.make_mesh(devices=jax.devices()[:1]), PartitionSpec())

    def home(path, x):
        memory = "pinned_host" if tensor_in(path, trained) in ("a", "c") else "device"
        return device.with_memory_kind(memory)

    def update(state):
        updates, state = optimizer.update(later, state)
        return optax.apply_updates(trained, updates), state

    homes = jax.tree.map_with_path(home, state)
    ready = jnp.zeros(())
    got = jax.jit(lambda state: streamed_update(update, state, homes, trained, ready=ready))(state)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-5), got, update(state))
