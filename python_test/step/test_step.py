"""The update depends on its examples alone, not on the mesh, micro-batches, packing or kernels."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import easydel_like
from easydel_like import Trainer, TrainingDiverged, UserError
from easydel_like.planning.plan import step_of
from opened import load_model
from support import EOS, LORA, figures, job_keys, tensors_in, token_rows, write_model, write_rows

SETTINGS = {
    "z_loss": 0.01,
    "label_smoothing_factor": 0.1,
    "max_grad_norm": 0.5,
    "weight_decay": 0.1,
    "adam_epsilon": 1e-5,
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Three updates written out: whole logits, a mask made by hand, and optax's own AdamW."""
    base = write_model(tmp_path_factory.mktemp("plain") / "base")
    tuned, rows = load_model(base), token_rows()
    params = jax.device_get(tuned.params)
    ids, labels = (
        np.array([row[key] + [fill] * (24 - len(row[key])) for row in rows])
        for key, fill in (("input_ids", EOS), ("labels", -100))
    )

    def loss(params, ids, labels):
        logits, counted = tuned.model(ids, params=params).logits[:, :-1], labels[:, 1:] >= 0
        smoothed = optax.smooth_labels(jax.nn.one_hot(labels[:, 1:], logits.shape[-1]), 0.1)
        z_term = 0.01 * jax.nn.logsumexp(logits, -1) ** 2
        total = optax.softmax_cross_entropy(logits, smoothed) + z_term
        return (total * counted).sum() / counted.sum(), (z_term * counted).sum() / counted.sum()

    matrices = jax.tree.map_with_path(lambda path, _: path[-1].key != "scale", params)
    optimizer = optax.chain(
        optax.clip_by_global_norm(0.5), optax.adamw(3e-3, eps=1e-5, weight_decay=0.1, mask=matrices)
    )
    state, history, gradient = (
        optimizer.init(params),
        [],
        jax.jit(jax.value_and_grad(loss, has_aux=True)),
    )
    for start in (0, 8, 0):
        (value, z_term), grads = gradient(params, ids[start : start + 8], labels[start : start + 8])
        history.append({"loss": value, "z_loss": z_term, "grad_norm": optax.tree.norm(grads)})
        updates, state = jax.jit(optimizer.update)(grads, state, params)
        params = optax.apply_updates(params, updates)
    return base, history, params


@pytest.mark.parametrize(
    "keys",
    [
        {
            "sharding_array": [1, 1, 8, 1],
            "gradient_accumulation_steps": 8,
            "pad_to_sequence_len": True,
        },
        {
            "sharding_array": [2, 2, 2, 1],
            "gradient_accumulation_steps": 2,
            "pad_to_sequence_len": True,
            "gradient_checkpointing": True,
        },
        {
            "sharding_array": [1, 1, 2, 4],
            "use_scan_mlp": True,
            "scan_mlp_chunk_size": 3,
            "gradient_checkpointing": "save_attention",
        },
        {
            "sharding_array": [1, 4, 1, 2],
            "kernels": "pallas",
            "attn_mechanism": "splash",
            "gradient_checkpointing": "save_gate",
        },
    ],
)
def test_every_layout_makes_the_plain_updates(tmp_path, plain, keys):
    """Rows differ much in supervised tokens and end in the pad token, so a mask shifted the wrong
    way, a mean of means,
    a z-loss divided by the passes and an EOS masked as padding would each show."""
    base, expected, params = plain
    history = easydel_like.train(job_keys(tmp_path, base, **SETTINGS, **keys)).history
    for name in ("loss", "z_loss", "grad_norm"):
        np.testing.assert_allclose(figures(history, name), figures(expected, name), rtol=1e-4)
    exported = tensors_in(tmp_path / "out")["model.layers.1.mlp.up_proj.weight"]
    np.testing.assert_allclose(
        exported.T, params["model"]["layers"]["mlp"]["up_proj"]["kernel"][1], atol=2e-4
    )


@pytest.mark.slow
def test_int8_matmuls_stay_near_the_exact_run_and_export_a_plain_adapter(tmp_path):
    keys = job_keys(tmp_path, **LORA, max_steps=2, merge_lora=True, sharding_array=[1, 4, 2, 1])
    exact, rounded = (
        easydel_like.train(keys, int8_matmul=on, output_dir=str(tmp_path / str(on))).history
        for on in (False, True)
    )
    for name in ("loss", "grad_norm"):
        assert figures(rounded, name) != figures(exact, name)
        np.testing.assert_allclose(figures(rounded, name), figures(exact, name), rtol=0.03)
    assert tensors_in(tmp_path / "True").keys() == tensors_in(tmp_path / "False").keys()


@pytest.mark.slow
def test_dropout_is_the_same_on_every_layout(tmp_path):
    base = write_model(tmp_path / "base", "gpt2")
    layouts = [{}, {"sharding_array": [2, 1, 2, 2], "gradient_accumulation_steps": 2}]
    keys = job_keys(
        tmp_path,
        base,
        **LORA,
        lora_dropout=0.2,
        overwrite_output_dir=True,
        pad_to_sequence_len=True,
    )
    np.testing.assert_allclose(
        *(figures(easydel_like.train(keys | layout).history, "grad_norm") for layout in layouts),
        rtol=1e-4,
    )


@pytest.mark.slow
def test_the_step_compiles_once_with_a_short_last_batch_and_once_more_on_resuming(tmp_path):
    compiled = []

    def listener(event, _, **details):
        if event.endswith("backend_compile_duration") and "train_step" in str(
            details.get("fun_name")
        ):
            compiled.append(event)

    keys = job_keys(
        tmp_path, **LORA, global_batch_size=12, max_steps=4, save_strategy="steps", save_steps=1
    )
    keys |= {"bf16": True, "record_update_metrics": True}
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        easydel_like.train(keys)
        assert len(compiled) == 1
        resumed = {
            "resume_from_checkpoint": str(tmp_path / "out/checkpoint-1"),
            "output_dir": str(tmp_path / "again"),
        }
        assert easydel_like.train(keys | resumed).metrics["step"] == 4
        assert len(compiled) == 2
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "expected"), [({}, 1 + 200 * 1e-4), ({"param_dtype": "bfloat16"}, 1)]
)
def test_updates_too_small_for_bfloat16_add_up_unless_it_is_asked_for(tmp_path, keys, expected):
    def set_to_one(tensors):
        tensors["model.norm.weight"][:] = 1

    base = write_model(tmp_path / "base", dtype=jnp.bfloat16, edit=set_to_one)
    nudge = optax.stateless(lambda grads, _: optax.tree.full_like(grads, 1e-4))
    keys = keys | {"optimizer": nudge, "max_steps": 200, "bf16": True, "export_dtype": "float32"}
    easydel_like.train(job_keys(tmp_path, base, **keys))
    np.testing.assert_allclose(
        tensors_in(tmp_path / "out")["model.norm.weight"], expected, atol=1e-5
    )


def test_lora_keeps_no_state_for_frozen_weights_and_logs_plain_floats(tmp_path):
    trainer = Trainer(
        job_keys(
            tmp_path,
            **LORA,
            global_batch_size=12,
            max_steps=4,
            bf16=True,
            record_update_metrics=True,
        )
    )
    trainer.train()
    adapter = tensors_in(tmp_path / "out")
    moments = [x for x in jax.tree.leaves(trainer.state.opt_state) if x.ndim > 1]
    assert sum(x.size for x in moments) == 2 * sum(x.size for x in adapter.values())
    assert {x.dtype for x in (*moments, *trainer.state.trained.values())} == {jnp.dtype("float32")}
    assert all(not x.sharding.is_fully_replicated for x in moments)
    line = json.loads((tmp_path / "out/metrics.jsonl").read_text().splitlines()[-1])
    norms = [line["grad_norm/" + name.removeprefix("base_model.model.")] for name in adapter]
    assert all(type(norm) is float for norm in norms)
    assert np.linalg.norm(norms) == pytest.approx(line["grad_norm"], rel=1e-5)
    assert 0 < line["optim/step/model.layers.0.mlp.up_proj.lora_B.weight.max"] < 0.01


@pytest.mark.slow
def test_accumulation_holds_one_pass_at_a_time_and_replicas_exchange_gradients_once(tmp_path):
    def compiled(passes):
        keys = job_keys(
            tmp_path,
            sequence_len=512,
            sharding_array=[8, 1, 1, 1],
            global_batch_size=8 * passes,
            gradient_accumulation_steps=passes,
        )
        return step_of(Trainer(keys).job).compile()

    two, sixteen = compiled(2), compiled(16)
    assert (
        sixteen.memory_analysis().temp_size_in_bytes
        < 1.2 * two.memory_analysis().temp_size_in_bytes
    )
    reduced = [line.partition(" all-reduce(") for line in two.as_text().splitlines()]
    of_mlp_weights = [rest for shapes, found, rest in reduced if found and "32,48]" in shapes]
    assert ["/while/" in rest for rest in of_mlp_weights] == [False]


def test_a_run_of_non_finite_steps_stops_and_names_a_tensor(tmp_path):
    def poison(tensors):
        tensors["model.norm.weight"][0] = np.inf

    keys = job_keys(
        tmp_path, write_model(tmp_path / "base", edit=poison), max_steps=9, max_skipped_steps=2
    )
    trainer = Trainer(keys)
    with pytest.raises(TrainingDiverged, match=r"2 steps in a row .* first in \S+\.weight"):
        trainer.train()
    with pytest.raises(UserError, match="let go"):  # rather than export the untrained model
        trainer.save()
    lines = [json.loads(line) for line in (tmp_path / "out/metrics.jsonl").read_text().splitlines()]
    assert [(line["skipped_steps"], line["grad_norm"]) for line in lines] == [(1, None), (2, None)]
    assert not (tmp_path / "out/config.json").exists()


def test_any_optax_transform_trains_and_flops_count_the_routed_work(tmp_path):
    base = write_model(
        tmp_path / "base", "mixtral", output_router_logits=True, router_aux_loss_coef=0.5
    )
    result = easydel_like.train(
        job_keys(tmp_path, base, optimizer=optax.sgd, max_steps=1, max_grad_norm=0)
    )
    before, after, line = tensors_in(base), tensors_in(tmp_path / "out"), result.metrics
    moved = np.sqrt(sum(np.square(after[name] - before[name]).sum() for name in before))
    assert moved == pytest.approx(3e-3 * line["grad_norm"], rel=1e-3)
    assert line["loss"] == pytest.approx(line["cross_entropy"] + 0.5 * line["aux_loss"], rel=1e-5)
    lengths = np.array([len(row["input_ids"]) for row in token_rows()[:8]])
    per_layer = (
        2 * 32 * 32 + 2 * 32 * 16 + 32 * 4 + 2 * 3 * 32 * 48
    )  # q and o, k and v, the router, two of four experts
    attention = 12 * 32 * 2 * (lengths * (lengths + 1) / 2).sum()
    assert (
        line["flops"]
        == 6 * 2 * per_layer * lengths.sum() + 6 * 32 * 264 * line["supervised_tokens"] + attention
    )


@pytest.mark.slow
@pytest.mark.parametrize("packing", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_a_model_trained_on_padded_or_packed_rows_writes_the_answers_and_stops(tmp_path, packing):
    """A good loss is not enough: a mask shifted the wrong way gives one too, and then garbage."""
    pairs = {"cat?": "meow", "a big dog?": "woof woof", "cow?": "moo", "the fish?": "."}
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in pairs.items()] * 4
    data = [{"path": write_rows(tmp_path / "pairs.jsonl", rows)}]
    keys = job_keys(
        tmp_path,
        datasets=data,
        sample_packing=packing,
        pad_to_sequence_len=True,
        max_steps=80,
        learning_rate=0.01,
    )
    assert easydel_like.train(keys).generate(list(pairs), max_new_tokens=16) == list(pairs.values())
