"""One script, under TRL and under our front end."""

import dataclasses

import jax
import numpy as np
import pytest

import easydel_like.trl as ours
from support import figures, write_model

pytestmark = pytest.mark.reference
ROWS = [
    {"prompt": f"What is {n} x {n}? " * (1 + n % 3), "completion": f"It is {n * n}."}
    for n in range(37)
]


def script(library, model, folder, batch, **options):
    from datasets import Dataset

    args = library.SFTConfig(
        str(folder),
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=2,
        num_train_epochs=2.5,
        learning_rate=1e-2,
        warmup_steps=2,
        weight_decay=0.1,
        max_length=64,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        bf16=False,
        use_cpu=True,
        disable_tqdm=True,
    )
    data = Dataset.from_list(ROWS)
    trainer = library.SFTTrainer(
        model, args=args, train_dataset=data, eval_dataset=data.select(range(8)), **options
    )
    trainer.train()
    return list(trainer.state.log_history), trainer.evaluate()


def test_every_step_agrees_with_trl(tmp_path):
    import peft
    import torch
    import transformers
    import trl

    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(write_model(tmp_path / "base"))
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    )
    model.save_pretrained(tmp_path / "adapter")
    expected, expected_evaluation = script(trl, model, tmp_path / "trl", jax.device_count())
    history, evaluation = script(ours, str(tmp_path / "adapter"), tmp_path / "ours", 1)

    print(figures(expected), figures(history), sep="\n")
    assert [line.keys() for line in history] == [line.keys() for line in expected]
    for name in ("loss", "grad_norm", "learning_rate", "step", "num_tokens"):
        np.testing.assert_allclose(
            figures(history, name), figures(expected, name), rtol=1e-4, err_msg=name
        )
    assert history[-1]["train_loss"] == pytest.approx(expected[-1]["train_loss"], abs=1e-3)
    assert evaluation.keys() >= expected_evaluation.keys()
    assert evaluation["eval_loss"] == pytest.approx(expected_evaluation["eval_loss"], abs=1e-3)


def test_every_field_of_the_real_classes_is_known():
    import trl

    assert {field.name for field in dataclasses.fields(trl.SFTConfig) if field.init} <= set(
        ours.SFTConfig().to_dict()
    )


def test_the_real_classes_and_callbacks_work(tmp_path):
    import peft
    import transformers

    args = transformers.TrainingArguments(
        str(tmp_path / "out"),
        per_device_train_batch_size=1,
        max_steps=9,
        learning_rate=0,
        eval_strategy="steps",
        eval_steps=1,
        metric_for_best_model="loss",
        save_strategy="no",
        use_cpu=True,
    )
    trainer = ours.SFTTrainer(
        str(write_model(tmp_path / "base")),
        args,
        None,
        ROWS,
        ROWS[:2],
        peft_config=peft.LoraConfig(
            target_modules=["v_proj", "k_proj"], task_type=peft.TaskType.CAUSAL_LM
        ),
        callbacks=[transformers.EarlyStoppingCallback(2)],
    )
    assert trainer.train().global_step == 3


def test_only_tokens_that_the_user_adds_make_the_embeddings_train(tmp_path):
    import transformers

    folder = str(write_model(tmp_path / "base", "qwen2"))
    tokenizer = transformers.Qwen2Tokenizer.from_pretrained(
        folder
    )  # it brings an <|endoftext|> of its own

    def saved_whole():
        trainer = ours.SFTTrainer(
            folder, None, None, ROWS, None, tokenizer, peft_config=ours.LoraConfig()
        )
        return trainer._trainer.config.lora_modules_to_save

    assert saved_whole() == []
    tokenizer.add_tokens(["<new>"])
    assert saved_whole() == ["embed_tokens", "lm_head"]
