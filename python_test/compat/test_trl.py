"""The TRL front end."""

import dataclasses
import json
import shutil
import types

import jax
import numpy as np
import pytest

from easydel_like import UserError
from easydel_like.reporting.metrics_file import read_metrics
from easydel_like.trl import (
    DataCollatorForCompletionOnlyLM,
    LoraConfig,
    SFTConfig,
    SFTTrainer,
    TrainerCallback,
)
from support import figures, tensors_in, write_model

TEXTS = [{"text": f"Q: {n} x {n}? A: {n * n}"} for n in range(16)]
CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes"}]
RECIPE = """
a_stage:
  pruning_modifiers:
    ConstantPruningModifier: {start: 0, targets: ['re:.*q_proj.weight']}
"""


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return str(write_model(tmp_path_factory.mktemp("trl") / "base"))


class Watcher(TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_step_end(self, args, state, control, **keywords):
        control.should_save = state.global_step == 2

    def on_epoch_end(self, args, state, control, **keywords):
        self.seen.append(("epoch", state.epoch))

    def on_log(self, args, state, control, logs=None, **keywords):
        if "loss" in logs:
            self.seen.append(("loss", state.global_step))

    def on_evaluate(self, args, state, control, metrics, **keywords):
        self.seen.append(("evaluate", state.global_step))

    def on_save(self, args, state, control, **keywords):
        self.seen.append(("save", state.global_step))


def lora_trainer(base, folder, *callbacks, **fields):
    usual = {
        "per_device_train_batch_size": 1,
        "per_device_eval_batch_size": 1,
        "num_train_epochs": 2,
    }
    args = SFTConfig(str(folder), learning_rate=1e-2, **usual | fields)
    return SFTTrainer(
        base, args, None, TEXTS, TEXTS[:3], peft_config=LoraConfig(r=2), callbacks=callbacks
    )


@pytest.fixture(scope="module")
def run(base, tmp_path_factory):
    folder, watcher = tmp_path_factory.mktemp("run"), Watcher()
    trainer = lora_trainer(base, folder, watcher, logging_steps=2, eval_strategy="epoch")
    output = trainer.train()
    history = list(trainer.state.log_history)
    return types.SimpleNamespace(
        folder=folder, seen=list(watcher.seen), trainer=trainer, output=output, history=history
    )


def test_log_history_has_trls_keys(run):
    first, evaluation, *_, last = run.history
    keys = {
        "loss",
        "grad_norm",
        "learning_rate",
        "entropy",
        "mean_token_accuracy",
        "num_tokens",
        "epoch",
        "step",
    }
    assert first.keys() == keys
    assert (first["step"], first["num_tokens"]) == (2, sum(len(row["text"]) + 1 for row in TEXTS))
    assert {"eval_loss", "eval_mean_token_accuracy", "eval_entropy"} <= evaluation.keys()
    assert (
        last["train_loss"]
        == run.output.training_loss
        == pytest.approx(np.mean(figures(run.history)))
    )
    assert run.output.global_step == run.trainer.state.global_step == 2 * 16 // jax.device_count()


def test_callbacks_see_the_run_and_steer_it(run):
    assert run.seen == [
        (event, step / 2 if event == "epoch" else step)
        for step in (2, 4)
        for event in ("epoch", "loss", "evaluate", "save")
    ]


def test_evaluate_and_save_use_the_trained_weights(run, tmp_path):
    [*_, during] = (line["eval_loss"] for line in run.history if "eval_loss" in line)
    assert run.trainer.evaluate()["eval_loss"] == pytest.approx(during)
    assert run.trainer.evaluate(TEXTS[:3], metric_key_prefix="test")["test_loss"] == pytest.approx(
        during
    )
    run.trainer.save_model(tmp_path / "adapter")
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["target_modules"] == [
        "q_proj",
        "v_proj",
    ]
    run.trainer.model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert "lm_head.weight" in tensors_in(tmp_path / "merged")
    again = SFTTrainer(
        tmp_path / "adapter", SFTConfig(per_device_eval_batch_size=1), eval_dataset=TEXTS[:3]
    )
    assert again.evaluate()["eval_loss"] == pytest.approx(during, rel=1e-5)


def test_a_resumed_run_keeps_its_history_and_a_failing_callback_loses_nothing(base, run, tmp_path):
    class Failing(TrainerCallback):
        def on_step_end(self, args, state, control, **keywords):
            raise ZeroDivisionError

    folder = shutil.copytree(run.folder, tmp_path / "copy")
    shutil.rmtree(folder / "checkpoint-4")
    with pytest.raises(ZeroDivisionError):
        lora_trainer(base, folder, Failing, logging_steps=1).train(resume_from_checkpoint=True)
    trainer = lora_trainer(base, folder, logging_steps=1)
    trainer.train(resume_from_checkpoint=folder / "checkpoint-3")
    history = trainer.state.log_history
    assert figures(history, "step") == [2, 3, 4]
    assert figures(history, "num_tokens")[-1] == figures(run.history, "num_tokens")[-1]
    # The first run logged the mean of two updates.
    assert np.mean(figures(history)[1:]) == pytest.approx(figures(run.history)[1])
    assert figures(read_metrics(folder))[-1] == pytest.approx(figures(read_metrics(run.folder))[-1])


def test_our_own_files_are_replaced_with_or_without_a_ledger(base, run, tmp_path):
    # Release 0.1.0 kept no ledger, and wrote each file with json.dumps(content, indent=2).
    folder = shutil.copytree(run.folder, tmp_path / "copy")
    (folder / ".easydel-like-files.json").unlink()
    written = {
        "trainer_state.json": dataclasses.asdict(run.trainer.state),
        "train_results.json": run.output.metrics | {"train_samples": 16},
        "eval_results.json": run.trainer.evaluate(),
    }
    for name, content in written.items():
        (folder / name).write_text(json.dumps(content, indent=2))
    trainer = lora_trainer(base, folder)
    for score in (1, 2):
        trainer.save_state()
        trainer.save_metrics("train", {"score": score})
        trainer.save_metrics("eval", {"score": score})
    assert json.loads((folder / "trainer_state.json").read_text())["global_step"] == 0
    for name in ("train_results.json", "eval_results.json"):
        assert json.loads((folder / name).read_text()) == {"score": 2}


def test_a_users_state_and_results_are_never_replaced(base, run, tmp_path):
    theirs = {
        "trainer_state.json": json.dumps({"epoch": 1, "global_step": 7}, indent=2),
        "train_results.json": json.dumps(run.output.metrics, indent=2),  # with no run beside it
        "eval_results.json": json.dumps({"eval_loss": 1.5}, indent=2),
    }
    for name, text in theirs.items():
        (tmp_path / name).write_text(text)
    trainer = lora_trainer(base, tmp_path)
    for attempt in (trainer.train, trainer.save_state):
        with pytest.raises(UserError, match=r"did not write.*trainer_state\.json"):
            attempt()
    for split in ("train", "eval"):
        with pytest.raises(UserError, match=f"did not write.*{split}_results"):
            trainer.save_metrics(split, {"score": 1})
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == theirs


def supervised(trainer):
    ids, mask, *_ = trainer._trainer.data.train[0]
    return trainer.processing_class.decode(ids[mask])


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"text": "abc", "instruction": "x", "output": "y"}, {}, "bc<eos>"),
        ({"body": "abc", "messages": CHAT}, {"dataset_text_field": "body"}, "bc<eos>"),
        ({"text": "abcdef"}, {"max_seq_length": 3}, "bc"),
        ({"prompt": "ab", "completion": "c"}, {}, "c<eos>"),
        ({"prompt": "ab", "completion": "c"}, {"completion_only_loss": False}, "bc<eos>"),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, {}, "yes<done>"),
        ({"messages": CHAT}, {}, "user: hi<done><turn>assistant: yes<done>"),
        ({"messages": CHAT}, {"assistant_only_loss": True}, "yes<done>"),
        (
            {"text": "Q: a A: b"},
            {"data_collator": DataCollatorForCompletionOnlyLM("A:")},
            " b<eos>",
        ),
        (
            {"messages": CHAT},
            {"data_collator": DataCollatorForCompletionOnlyLM("assistant:")},
            " yes<done>",
        ),
        ({"q": "ab"}, {"formatting_func": lambda row: f"Q{row['q']}"}, "ab<eos>"),
        ({"q": "ab"}, {"formatting_func": lambda row: [f"Q{row['q']}"]}, "ab<eos>"),
        ({"q": "ab"}, {"formatting_func": lambda batch: [f"Q{q}" for q in batch["q"]]}, "ab<eos>"),
        ({"text": "ab"}, {"eos_token": "<done>"}, "b<done>"),
    ],
)
def test_the_supervised_tokens_are_trls(base, row, options, expected):
    assert supervised(SFTTrainer(base, train_dataset=[row], **options)) == expected


@dataclasses.dataclass
class Subclass(SFTConfig):
    teacher: str = "none"

    def __post_init__(self):
        """It forgets its parent's."""


@dataclasses.dataclass
class Unrelated:
    output_dir: str
    max_seq_length: int = 384
    learning_rate: float = 5e-5
    teacher: str = "none"


@pytest.mark.parametrize("kind", [Subclass, Unrelated])
def test_args_may_be_of_another_class(base, kind, messages):
    args = kind("out", max_seq_length=48, learning_rate=0.5, teacher="large")
    config = SFTTrainer(
        base, args, train_dataset=TEXTS, recipe=RECIPE, packing=True
    )._trainer.config
    assert (config.sequence_len, config.learning_rate, config.sample_packing, config.recipe) == (
        48,
        0.5,
        True,
        RECIPE,
    )
    assert "No effect here: teacher." in messages.text


def test_defaults_are_trls(base, messages):
    job = SFTTrainer(base, train_dataset=TEXTS)._trainer.job
    expected = {
        "learning_rate": 2e-5,
        "lr_scheduler": "linear",
        "warmup_ratio": 0,
        "weight_decay": 0,
        "max_grad_norm": 1,
        "num_epochs": 3,
        "sequence_len": 1024,
        "save_steps": 500,
        "save_total_limit": 0,
        "eval_strategy": "no",
    }
    assert job.config.model_dump(include=set(expected)) == expected
    assert job.rows_per_update == 8 * jax.device_count()
    assert "No effect" not in messages.text


def test_a_qlora_scripts_settings_reach_the_run(base):
    args = SFTConfig(
        optim="paged_adamw_8bit",
        evaluation_strategy="steps",
        logging_steps=5,
        warmup_steps=0.1,
        max_length=None,
        model_init_kwargs={
            "dtype": "bfloat16",
            "attn_implementation": "sdpa",
            "attention_dropout": 0.1,
        },
        report_to=["tensorboard"],
        load_best_model_at_end=True,
        metric_for_best_model="mean_token_accuracy",
    )
    bits = types.SimpleNamespace(_load_in_4bit=True, bnb_4bit_quant_type="nf4")
    trainer = SFTTrainer(
        base, args, None, TEXTS, TEXTS[:1], peft_config=LoraConfig(), quantization_config=bits
    )
    config = trainer._trainer.config
    assert (config.quantization_bits, config.bf16, config.eval_steps, config.warmup_ratio) == (
        4,
        True,
        5,
        0.1,
    )
    assert (config.sequence_len, config.use_tensorboard, config.metric_for_best_model) == (
        512,
        True,
        "accuracy",
    )
    assert trainer.model.config.attention_dropout == 0.1


@pytest.mark.parametrize("half", [{"fp16": True}, {"model_init_kwargs": {"dtype": "float16"}}])
def test_fp16_dft_and_neftune_reach_the_run(base, half, messages):
    args = SFTConfig(bf16=False, loss_type="dft", neftune_noise_alpha=5, **half)
    config = SFTTrainer(base, args, train_dataset=TEXTS)._trainer.config
    assert (config.bf16, config.loss_type, config.neftune_noise_alpha) == (True, "dft", 5)
    assert "fp16 runs as bf16" in messages.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learnig_rate": 1}, "Did you mean 'learning_rate'"),
        ({"max_seq_length": 2048, "max_length": 1024}, "mean the same"),
        ({"loss_type": "focal"}, "loss_type is 'focal'"),
        ({"report_to": "mlflow"}, "report_to is 'mlflow'"),
        ({"eval_strategy": "epoch"}, "no eval_dataset"),
        ({"assistant_only_loss": True}, "needs chats"),
        ({"compute_metrics": len}, "compute_metrics is not supported"),
        ({"data_collator": lambda rows: rows}, "data_collator is a function"),
        ({"peft_config": LoraConfig(bias="all")}, "bias"),
        ({"model_init_kwargs": {"hiden_size": 3}}, "Did you mean 'hidden_size'"),
        ({"model": types.SimpleNamespace(name_or_path="org/name")}, "such as 'org/name'"),
        ({"eval_dataset": TEXTS}, "cannot also be a test"),
        ({"train_dataset": {"train": iter(TEXTS), "test": iter(TEXTS)}}, "several: train, test"),
    ],
)
def test_mistakes_are_refused_before_training(base, options, message):
    with pytest.raises(UserError, match=message):
        SFTTrainer(**{"model": base, "train_dataset": TEXTS} | options)


def test_train_refuses_a_missing_checkpoint_and_args_that_changed(base, tmp_path):
    trainer = lora_trainer(base, tmp_path)
    with pytest.raises(UserError, match="has no checkpoint"):
        trainer.train(resume_from_checkpoint=True)
    trainer.args.max_steps = 1
    with pytest.raises(UserError, match="max_steps changed"):
        trainer.train()


@pytest.mark.parametrize(
    "indices", [None, [], [258, 259], {"embed_tokens": [258], "lm_head": [259]}]
)
def test_trainable_token_indices_reach_the_run(base, indices):
    trainer = SFTTrainer(
        base, train_dataset=TEXTS, peft_config=LoraConfig(trainable_token_indices=indices)
    )
    assert trainer._trainer.config.peft_trainable_token_indices == indices
