"""The EasyDeL front end."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.core import FrozenDict

from easydel_like import (
    AutoEasyDelModelForCausalLM,
    CausalLanguageModelTrainer,
    EasyDelGradientCheckPointers,
    EasyDelOptimizers,
    EasyDelSchedulers,
    EasyDeLXRapTureConfig,
    Qwen2Config,
    RunConfig,
    SFTTrainer,
    TrainArguments,
    UserError,
    compute_weighted_cross_entropy_and_accuracy,
    conversations_formatting_function,
)
from easydel_like.data import load_tokenizer, prepare
from easydel_like.step.dials import schedule_for
from support import SMALL, VOCABULARY, figures, tensors_in, token_rows, write_model

CHATS = [
    {"messages": [{"role": "user", "content": "hi" * n}, {"role": "assistant", "content": "yes"}]}
    for n in range(1, 5)
]


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("easydel") / "base")
    model, params = AutoEasyDelModelForCausalLM.from_pretrained(folder, input_shape=(8, 1))
    tokenizer = load_tokenizer(RunConfig(base_model=str(folder)))
    return types.SimpleNamespace(folder=folder, model=model, params=params, tokenizer=tokenizer)


def arguments(config, **fields):
    usual = {
        "configs_to_initialize_model_class": {"config": config},
        "max_sequence_length": 64,
        "use_wandb": False,
    }
    return TrainArguments("run", 1, **usual | fields)


def config_of(loaded, **fields):
    return CausalLanguageModelTrainer(arguments(loaded.model.config, **fields), token_rows()).config


def loss_of(model, params, rows, **options):
    ids = np.array([row + [0] * (64 - len(row)) for row in rows])
    mask = np.array([[1] * len(row) + [0] * (64 - len(row)) for row in rows])
    logits = model(ids, mask, params=params, return_dict=True).logits
    loss, *_ = compute_weighted_cross_entropy_and_accuracy(
        logits[:, :-1],
        ids[:, 1:],
        mask[:, 1:],
        loss_normalizing_factor="NUM_REAL_TARGET_TOKENS",
        **options,
    )
    return float(loss)


def test_weights_load_into_shards(loaded):
    kernel = loaded.params["model"]["layers"]["mlp"]["up_proj"]["kernel"]
    assert {shard.data.size for shard in kernel.addressable_shards} == {
        kernel.size // jax.device_count()
    }
    np.testing.assert_array_equal(
        kernel[1].T, tensors_in(loaded.folder)["model.layers.1.mlp.up_proj.weight"]
    )
    with pytest.raises(UserError, match="holds no weights"):
        loaded.model([[1, 2]])


@pytest.mark.slow
def test_lora_with_ring_attention_trains_the_params_that_were_passed(loaded, tmp_path):
    config, tokenizer = loaded.model.config.replace(), loaded.tokenizer
    config.add_basic_configurations(attn_mechanism="ring", block_b=1, block_q=128, block_k=128)
    edited = FrozenDict(
        {"params": loaded.params | {"lm_head": {"kernel": 2 * loaded.params["lm_head"]["kernel"]}}}
    )
    to_text = conversations_formatting_function(tokenizer, messages_field="messages")
    settings = arguments(
        config,
        model_class=type(loaded.model),
        save_dir=str(tmp_path),
        sharding_array=(1, 1, 2, 4),
        backend="cpu",
        rapture_config=EasyDeLXRapTureConfig(
            edited, lora_dim=4, lora_fine_tune_parameters=["q_proj", "o_proj"]
        ),
        total_batch_size=4,
        max_training_steps=2,
        learning_rate=1e-2,
        label_smoothing_factor=0.1,
        z_loss=1e-3,
        dtype=jnp.float32,
        remove_ckpt_after_load=True,
        training_time=None,
    )
    trainer = SFTTrainer(
        settings, tokenizer, CHATS, CHATS, formatting_func=lambda row: [to_text(row)]
    )
    output = trainer.train()

    rows, smoothing = (
        [tokenizer.encode(to_text(chat)) for chat in CHATS],
        {"label_smoothing": 0.1, "z_loss": 1e-3},
    )
    assert figures(output.history)[0] == pytest.approx(
        loss_of(loaded.model, edited, rows, **smoothing), rel=1e-5
    )
    assert (output.state.step, tuple(output.mesh.shape.values())) == (2, (1, 1, 2, 4))
    assert output.state.trainer.job.model.config.attn_mechanism == "ring"
    keys = output.state.trainer.config
    assert (keys.lora_r, keys.lora_alpha, keys.base_model) == (4, 1, str(loaded.folder))
    assert not (tmp_path / "run/adapter_config.json").exists(), "it would lack the edited head"
    merged, before = tensors_in(output.checkpoint_path), tensors_in(loaded.folder)
    differing = {
        name.split(".")[-2] for name in before if not np.array_equal(merged[name], before[name])
    }
    assert differing == {"q_proj", "o_proj", "lm_head"}
    returned = output.state.params["params"]["model"]["layers"]["self_attn"]["q_proj"]["kernel"]
    np.testing.assert_allclose(
        returned[0].T, merged["model.layers.0.self_attn.q_proj.weight"], atol=1e-6
    )
    [evaluation] = trainer.eval(output.state)
    reloaded = AutoEasyDelModelForCausalLM.from_pretrained(output.checkpoint_path)
    assert evaluation["eval/cross_entropy"] == pytest.approx(loss_of(*reloaded, rows), rel=1e-5)


@pytest.mark.slow
def test_a_model_from_a_config_trains_and_is_exported_when_time_runs_out(tmp_path):
    model, params = AutoEasyDelModelForCausalLM.from_config(
        Qwen2Config(**SMALL, use_scan_mlp=True, scan_mlp_chunk_size=10)
    )
    rows = [row["input_ids"] for row in token_rows(8)]
    padded = [
        {"input_ids": row + [0] * (24 - len(row)), "attention_mask": np.arange(24) < len(row)}
        for row in rows
    ]
    settings = arguments(
        model.config,
        save_dir=str(tmp_path),
        total_batch_size=8,
        max_training_steps=50,
        training_time=1e-3,
        dtype=jnp.float32,
    )
    trainer = CausalLanguageModelTrainer(settings, iter(padded))
    with pytest.raises(UserError, match="no weights"):
        trainer.train()
    output = trainer.train(model_parameters=FrozenDict({"params": params}))
    assert (trainer.config.use_scan_mlp, trainer.config.scan_mlp_chunk_size, output.state.step) == (
        True,
        10,
        1,
    )
    assert figures(output.history) == pytest.approx([loss_of(model, params, rows)], rel=1e-5)
    on_host = jax.tree.map(
        lambda gather, array: gather(array), output.gather_fns, output.state.params
    )["params"]
    np.testing.assert_array_equal(
        tensors_in(tmp_path / "run")["lm_head.weight"], on_host["lm_head"]["kernel"].T
    )
    assert jax.tree.leaves(output.state.opt_state)


def test_defaults_are_easydels_but_for_float32_weights(loaded):
    config = config_of(loaded)
    assert (config.global_batch_size, config.weight_decay, config.max_grad_norm) == (32, 0.01, 0)
    assert (config.bf16, config.export_dtype, config.param_dtype) == (True, "bfloat16", "float32")
    assert (config.gradient_checkpointing, config.excess_length_strategy) == (
        True,
        "truncate_start",
    )
    assert config.output_dir == "EasyDel-Checkpoints/run"


def test_batches_and_steps_count_forward_passes(loaded):
    config = config_of(
        loaded,
        total_batch_size=8,
        gradient_accumulation_steps=4,
        max_training_steps=40,
        save_steps=8,
    )
    assert (config.global_batch_size, config.max_steps, config.save_steps) == (32, 10, 2)


def test_enums_reach_the_run(loaded):
    policy = EasyDelGradientCheckPointers.CHECKPOINT_DOTS_WITH_NO_BATCH_DMIS
    config = config_of(loaded, optimizer=EasyDelOptimizers.LION, gradient_checkpointing=policy)
    assert (config.optimizer, config.gradient_checkpointing) == ("lion", False)


@pytest.mark.parametrize(
    ("scheduler", "rates"),
    [
        (EasyDelSchedulers.NONE, [1, 1, 1]),
        (EasyDelSchedulers.LINEAR, [1, 0.52, 0.2]),
        (EasyDelSchedulers.COSINE, [1, (1 + np.cos(0.6 * np.pi)) / 2, 0]),
        (EasyDelSchedulers.WARM_UP_LINEAR, [0, 0.6, 0.2]),
        (EasyDelSchedulers.WARM_UP_COSINE, [0, 0.6, 0.2]),
    ],
)
def test_schedules(loaded, scheduler, rates):
    config = config_of(
        loaded, scheduler=scheduler, learning_rate=1, learning_rate_end=0.2, warmup_steps=2
    )
    np.testing.assert_allclose(schedule_for(config, 10)(np.array([0, 6, 10])), rates, atol=1e-6)


def test_a_rapture_name_is_any_part_of_a_path(loaded):
    config = config_of(
        loaded, rapture_config=EasyDeLXRapTureConfig(loaded.params, 2, ["norm"], ["mlp", "q_proj"])
    )
    assert config.lora_target_modules == ["mlp.down_proj", "mlp.gate_proj", "mlp.up_proj", "q_proj"]
    assert config.lora_modules_to_save == ["model.norm"]


@pytest.mark.parametrize(
    ("rows", "options", "texts"),
    [
        ([{"body": "abcdef"}], {"dataset_text_field": "body"}, ["abcd"]),
        ([{"body": "ab"}], {"dataset_text_field": "body"}, ["ab"]),
        (
            [{"body": "abcdef"}],
            {"dataset_text_field": "body", "packing": True},
            ["abcd", "ef<eos>"],
        ),
        ([{"prompt": "a", "completion": "b"}], {}, ["<turn>use"]),
    ],
)
def test_sft_reads_text_as_easydel_does(loaded, rows, options, texts):
    trainer = SFTTrainer(
        arguments(loaded.model.config, max_sequence_length=4), loaded.tokenizer, rows, **options
    )
    examples = prepare(trainer.config, loaded.tokenizer, VOCABULARY).train
    assert [loaded.tokenizer.decode(examples[n].input_ids) for n in range(len(examples))] == texts


def test_wandb_is_on_by_default_only_where_it_is_logged_in(loaded, monkeypatch, tmp_path, messages):
    pytest.importorskip("wandb")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.delenv("WANDB_BASE_URL", raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert config_of(loaded, use_wandb=None).wandb_project is None
    assert "not logged in" in messages.text
    (tmp_path / "netrc").write_text("machine api.wandb.ai login user password made-up\n")
    assert config_of(loaded, use_wandb=None).wandb_project == "EasyDeL-run"


def test_settings_without_effect_are_noted(loaded, messages):
    config_of(loaded, remove_ckpt_after_load=True, warmup_steps=3, loss_re_mat="")
    assert "remove_ckpt_after_load, warmup_steps (the none schedule" in messages.text
    assert "loss_re_mat" not in messages.text


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"learnig_rate": 1}, "Did you mean 'learning_rate'"),
        ({"scheduler": "cosin"}, "Did you mean 'cosine'"),
        ({"backend": "tpu"}, "JAX runs on 'cpu'"),
        ({"dtype": jnp.int8}, "dtype is 'int8'"),
        ({"step_start_point": 5}, "auto_resume_from_checkpoints"),
        ({"total_batch_size": 0}, "total_batch_size is 0"),
        ({"do_eval": True}, "no evaluation data"),
        ({"scheduler": "linear", "learning_rate": 1e-6}, "learning_rate_end"),
        ({"configs_to_initialize_model_class": None}, "model_huggingface_repo_id"),
        ({"rapture_config": EasyDeLXRapTureConfig({}, 4)}, "lora_fine_tune_parameters"),
    ],
)
def test_mistakes_are_refused_before_training(loaded, fields, message):
    with pytest.raises(UserError, match=message):
        config_of(loaded, **fields)
