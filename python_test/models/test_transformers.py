"""Every field that changes the maths, against transformers itself."""

import json

import numpy as np
import pytest

import easydel_like
from models.stored_logits import CASES
from opened import load_model
from support import write_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.reference

IDS = np.random.default_rng(0).integers(256, size=(2, 40))


def their_logits(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        return model(torch.tensor(IDS)).logits.numpy()


def our_logits(folder):
    tuned = load_model(folder, sharding_array=[1, 2, 2, 2])
    return tuned.model(IDS, params=tuned.params).logits


@pytest.mark.parametrize(("family", "changes"), CASES.values(), ids=CASES)
def test_logits_match_before_and_after_export(tmp_path, family, changes):
    base = write_model(tmp_path / "base", family, **changes)
    expected = their_logits(base)
    np.testing.assert_allclose(our_logits(base), expected, atol=2e-4)
    easydel_like.export(base, tmp_path / "out")
    np.testing.assert_array_equal(their_logits(tmp_path / "out"), expected)
    # transformers 4 knows nothing of rope_parameters.
    fields = json.loads((tmp_path / "out/config.json").read_text())
    fields.pop("rope_parameters", None)
    (tmp_path / "out/config.json").write_text(json.dumps(fields))
    np.testing.assert_array_equal(their_logits(tmp_path / "out"), expected)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_fused_experts_as_transformers_5_can_save_them(tmp_path, family):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        write_model(tmp_path / "base", family)
    )
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    np.testing.assert_allclose(
        our_logits(tmp_path / "fused"), their_logits(tmp_path / "base"), atol=2e-4
    )
