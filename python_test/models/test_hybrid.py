"""A model with several stacks, from its checkpoint to its export, against an unrolled reference."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import easydel_like
from easydel_like.models.config import FAMILIES
from easydel_like.planning.jobs import job_maker
from easydel_like.planning.prediction import Choice, Predictor
from easydel_like.reporting.metrics_file import read_metrics
from models.hybrid import HybridConfig, as_published, reference_logits
from support import (
    LORA,
    figures,
    greedy_ids,
    job_keys,
    model_config,
    tensors_in,
    write_model,
    write_rows,
)

# It has a loop within a loop, a stack that two places use, and a stack that one scan runs.
PATTERN = "KKECCACCSER"
SHORT = "CACSC"
IDS = np.random.default_rng(0).integers(256, size=(2, 16))


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(FAMILIES, "hybrid", HybridConfig)


def write_hybrid(folder, pattern, **options):
    """Returns the folder, and its tensors as they were before they were fused."""
    plain = {}

    def publish(tensors):
        plain.update(tensors)
        as_published(tensors)

    return write_model(folder, "hybrid", pattern=pattern, edit=publish, **options), plain


def reference(pattern, tensors, rows):
    return jax.jit(jax.vmap(lambda ids: reference_logits(pattern, tensors, ids)))(rows)


def reference_loss(pattern, tensors):
    logits = jax.vmap(lambda ids: reference_logits(pattern, tensors, ids))(IDS)
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], IDS[:, 1:]).mean()


def keys_for(folder, base, **keys):
    """Every update sees both rows of `IDS`."""
    rows = [{"input_ids": ids, "labels": ids} for ids in IDS.tolist()]
    data = [{"path": write_rows(folder / "ids.jsonl", rows)}]
    return job_keys(folder, base, datasets=data, global_batch_size=2, sequence_len=32, **keys)


@pytest.mark.slow
def test_logits_and_cached_generation_equal_the_reference(tmp_path):
    base, tensors = write_hybrid(tmp_path / "base", PATTERN)
    model, params = easydel_like.AutoEasyDelModelForCausalLM.from_pretrained(
        base, sharding_axis_dims=(4, 2, 1, 1)
    )
    packed = model(IDS.reshape(1, 32), [[1] * 16 + [2] * 16], params=params).logits
    np.testing.assert_allclose(
        packed.reshape(2, 16, -1), reference(PATTERN, tensors, IDS), atol=1e-4
    )

    prompts = [IDS[0, :10].tolist(), IDS[1, :1].tolist()]
    answers = greedy_ids(model, params, prompts, 6)
    rows = [
        (prompt + answer + [0] * 9)[:16] for prompt, answer in zip(prompts, answers, strict=True)
    ]
    best = np.asarray(reference(PATTERN, tensors, np.array(rows))).argmax(-1)
    assert answers == [best[0, 9:15].tolist(), best[1, :6].tolist()]


def test_load_then_export_gives_the_fused_tensors_bit_for_bit(tmp_path):
    base, _ = write_hybrid(tmp_path / "base", "CECE", dtype="bfloat16")
    easydel_like.export(base, tmp_path / "out", sharding_array=[1, 2, 2, 2])
    before, after = (
        {name: (x.dtype, x.shape, x.tobytes()) for name, x in tensors_in(folder).items()}
        for folder in (base, tmp_path / "out")
    )
    assert after == before


@pytest.mark.slow
def test_full_training_on_a_ring_has_the_gradients_of_the_reference_and_resumes(tmp_path):
    pattern = "KCECER"
    base, tensors = write_hybrid(tmp_path / "base", pattern)
    keys = keys_for(tmp_path, base, sharding_array=[2, 2, 1, 2], weight_decay=0.1, max_steps=2)
    keys |= {"sample_packing": True, "save_strategy": "steps", "save_steps": 1}
    history = read_metrics(easydel_like.train(keys).output_dir)

    loss, gradients = jax.jit(jax.value_and_grad(lambda x: reference_loss(pattern, x)))(tensors)
    assert history[0]["loss"] == pytest.approx(float(loss), rel=1e-5)
    for name, gradient in gradients.items():
        if name.endswith("offset"):
            assert f"grad_norm/{name}" not in history[0]
        elif ".experts." not in name:
            expected = float(np.linalg.norm(gradient))
            assert history[0][f"grad_norm/{name}"] == pytest.approx(expected, rel=1e-3), name

    trained = tensors_in(tmp_path / "out")
    unchanged = [name for name, x in tensors_in(base).items() if np.array_equal(x, trained[name])]
    assert sorted(unchanged) == ["model.layers.1.mixer.offset", "model.layers.3.mixer.offset"]

    checkpoint = tmp_path / "out/checkpoint-1"
    keys |= {"output_dir": str(tmp_path / "again"), "resume_from_checkpoint": str(checkpoint)}
    assert figures(easydel_like.train(keys).history)[-1] == figures(history)[-1]
    jax.tree.map(np.testing.assert_array_equal, tensors_in(tmp_path / "again"), trained)
    easydel_like.export(tmp_path / "out/checkpoint-2", tmp_path / "exported")
    jax.tree.map(np.testing.assert_array_equal, tensors_in(tmp_path / "exported"), trained)


@pytest.mark.slow
def test_an_adapter_goes_by_layer_number(tmp_path):
    base, tensors = write_hybrid(tmp_path / "base", SHORT)
    keys = keys_for(tmp_path, base, **LORA, max_steps=1, learning_rate=0.05)
    keys |= {"peft_layers_to_transform": [3, 4], "lora_rank_pattern": {"4.mixer.out_proj": 2}}
    first = read_metrics(easydel_like.train(keys).output_dir)[0]

    adapter = tensors_in(tmp_path / "out")
    adapter = {name.removeprefix("base_model.model."): x for name, x in adapter.items()}
    assert {name.split(".")[2] for name in adapter} == {"3", "4"}
    assert {f"grad_norm/{name}" for name in adapter} == {k for k in first if "grad_norm/" in k}
    assert first["grad_norm/model.layers.4.mixer.out_proj.lora_B.weight"] > 0
    assert adapter["model.layers.4.mixer.out_proj.lora_A.weight"].shape == (2, 32)

    for name, a in adapter.items():
        if "lora_A" in name:
            b = adapter[name.replace("lora_A", "lora_B")]
            tensors[name.replace(".lora_A", "")] += LORA["lora_alpha"] / len(a) * b @ a
    expected = float(jax.jit(lambda x: reference_loss(SHORT, x))(tensors))
    assert expected < first["loss"] - 0.01
    evaluated = keys_for(tmp_path, base, adapter="lora", lora_model_dir=str(tmp_path / "out"))
    assert easydel_like.evaluate(evaluated)["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_buffers_stay_float32_in_a_narrow_model():
    model = easydel_like.LanguageModel(HybridConfig(hidden_size=64), param_dtype=jnp.bfloat16)
    mixer = jax.eval_shape(model.init_params)["model"]["layers"]["conv"]
    assert (mixer["offset"].dtype, mixer["A_log"].dtype) == (jnp.float32, jnp.bfloat16)


def test_every_kind_of_layer_adds_to_what_the_search_predicts():
    config = easydel_like.load_config(base_model="any", global_batch_size=8, sequence_len=64)
    choice = Choice((1, 8, 1, 1), 1, "save_gate", use_scan_mlp=False)

    def predicted(pattern):
        job = job_maker(config, model=model_config("hybrid", pattern=pattern))(config)
        predictor = Predictor(job)
        return np.array([predictor.memory(choice), predictor.time(choice)])

    shortest = predicted("CE")
    for letter in "CAE":
        assert (predicted("CE" + letter) > shortest).all()


@pytest.mark.tpu_compiler
def test_a_plan_holds_one_gradient_of_each_stack_and_no_copy(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 4096}
    model = model_config("hybrid", pattern="CCCA" * 12, **sizes)
    (tmp_path / "config.json").write_text(json.dumps(model.as_given()))
    keys = {"base_model": str(tmp_path), "sequence_len": 128, "gradient_checkpointing": True}
    memory = easydel_like.plan(keys, tpu="v5e-4").memory
    # The matrices in bfloat16 and their gradients are each half of the float32 weights.
    assert memory["activations_and_gradients_bytes"] < 1.3 * memory["trained_weights_bytes"]
