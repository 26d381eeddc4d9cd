"""An update that is smaller than a weight's last bit is still in the export."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath

from easydel_core.rounding import round_stochastically
from easydel_like import load_config
from easydel_like.assembly.assembly import assemble
from easydel_like.outputs import exporting
from support import LORA, tensors_in, write_model


@pytest.mark.parametrize(("dtype", "spacing"), [("bfloat16", 2**-7), ("float16", 2**-10)])
@pytest.mark.parametrize("sign", [1, -1])
def test_rounding_picks_a_neighbour_in_proportion(dtype, spacing, sign):
    values = jnp.full((200, 200), sign * (1 + spacing / 10))
    rounded = np.asarray(round_stochastically(values, dtype, 0), np.float64)
    assert set(np.unique(sign * rounded)) == {1, 1 + spacing}
    assert (sign * rounded > 1).mean() == pytest.approx(0.1, abs=0.01)
    held = np.array([0.0, -0.0, 1.5, np.inf, np.nan], np.float32)
    assert (
        np.asarray(round_stochastically(held, dtype, 0)).tobytes() == held.astype(dtype).tobytes()
    )


def exported(folder, base, step=1, **keys):
    """Exports the model with a tiny change to each trained value that is not a weight's zero."""
    assembly = assemble(load_config(base_model=str(base), **keys))
    weights = assembly.load()
    nudge = (lambda x: x + 2e-4) if "adapter" in keys else (lambda x: x * (1 + 2e-4))
    weights = dataclasses.replace(weights, trained=jax.tree.map(nudge, weights.trained))
    exporting.export(assembly, weights, epath.Path(folder), merge=True, step=step)
    return tensors_in(folder)


def flat(tensors):
    return np.concatenate([tensors[name].astype(np.float64).ravel() for name in sorted(tensors)])


@pytest.mark.parametrize("keys", [{}, LORA], ids=["full", "merged"])
def test_a_bfloat16_export_holds_a_small_update_on_any_mesh(tmp_path, keys):
    def prune(tensors):
        tensors["lm_head.weight"][:, ::2] = 0

    base = write_model(tmp_path / "base", dtype="bfloat16", num_hidden_layers=1, edit=prune)
    start = flat(tensors_in(base))
    update = flat(exported(tmp_path / "exact", base, export_dtype="float32", **keys)) - start
    rounded = exported(tmp_path / "rounded", base, **keys)
    assert {str(tensor.dtype) for tensor in rounded.values()} == {"bfloat16"}
    moved = flat(rounded) - start
    assert moved @ update / (update @ update) == pytest.approx(1, abs=0.15)
    assert not moved[update == 0].any()
    other_mesh = exported(tmp_path / "again", base, sharding_array=[2, 2, 2, 1], **keys)
    np.testing.assert_array_equal(flat(other_mesh), flat(rounded))
