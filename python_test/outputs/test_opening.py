"""A result opens later as the model that was trained, however it was made."""

import json
import os
import signal
from types import SimpleNamespace

import pytest

import easydel_like
from easydel_like import UserError
from easydel_like.outputs.opening import open_model
from easydel_like.step.source import StoredSource
from support import LORA, job_keys, model_config, tensors_in, write_rows

DONE = 259  # the template's end of turn


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Plain text from memory on a quantised base, with the template's end of turn as its EOS."""
    folder = tmp_path_factory.mktemp("opening")
    rows = [{"text": f"line {number}"} for number in range(12)]
    keys = job_keys(
        folder, **LORA, datasets=rows[:8], test_datasets=rows[8:], max_steps=1, save_strategy="end"
    )
    result = easydel_like.train(keys, load_in_8bit=True, special_tokens={"eos_token": "<done>"})
    return SimpleNamespace(keys=keys, result=result, out=folder / "out")


def test_plain_text_is_not_taken_for_chat_because_of_its_eos(run):
    assert open_model(run.out).assembly.assets.is_chat is False


@pytest.mark.parametrize("source", [".", "checkpoint-1"])
def test_a_later_merge_keeps_the_new_eos(run, tmp_path, source):
    easydel_like.export(run.out / source, tmp_path / "merged", merge_lora=True)
    assert json.loads((tmp_path / "merged/config.json").read_text())["eos_token_id"] == DONE


def test_evaluate_takes_the_tokenizer_and_the_quantisation_from_the_adapter(run):
    record = easydel_like.evaluate(run.keys, lora_model_dir=str(run.out))
    assert record["eval_loss"] == pytest.approx(run.result.metrics["eval_loss"], rel=1e-6)


def test_options_that_would_do_nothing_are_refused(run, tmp_path):
    with pytest.raises(UserError, match="num_beams is no option"):
        easydel_like.generate(run.out, "a", num_beams=2, sequence_len=8)
    with pytest.raises(UserError, match="--merge"):
        easydel_like.export(run.out, tmp_path / "adapter", export_dtype="bfloat16")
    quiz = {
        "path": write_rows(
            tmp_path / "quiz.jsonl", [{"context": "a", "choices": ["b", "c"], "answer": 0}]
        )
    }
    with pytest.raises(UserError, match="label"):
        easydel_like.evaluate(run.keys, eval_tasks=[quiz, quiz])


def test_a_signal_cuts_an_evaluation_short_and_its_checkpoint_wins_over_an_older_export(
    tmp_path, monkeypatch, messages
):
    keys = job_keys(
        tmp_path,
        **LORA,
        val_set_size=10,
        eval_steps=1,
        save_strategy="end",
        auto_resume_from_checkpoints=True,
    )
    easydel_like.train(keys, max_steps=1)
    trainer = easydel_like.Trainer(keys | {"max_steps": 3})
    batch, calls = StoredSource.update, []

    def interrupted(feed, step, policy):
        if feed.batches.examples is trainer.data.eval:
            calls.append(os.kill(os.getpid(), signal.SIGTERM))
        return batch(feed, step, policy)

    monkeypatch.setattr(StoredSource, "update", interrupted)
    with pytest.raises(easydel_like.TrainingInterrupted) as interruption:
        trainer.train()
    result = interruption.value.result
    assert (result.stopped_by, result.step, len(calls)) == ("sigterm", 2, 1)
    open_model(tmp_path / "out")
    assert "checkpoint-2, which is the newest" in messages.text


@pytest.mark.slow
def test_weights_in_memory_need_no_base_model_and_a_config_alone_does(tmp_path):
    model = easydel_like.LanguageModel(model_config())
    keys = job_keys(tmp_path, max_steps=1, learning_rate=0, gradient_checkpointing="auto")
    del keys["base_model"]
    with pytest.raises(UserError, match="base_model is missing"):
        easydel_like.Trainer(keys, model=model)
    params = model.init_params()
    easydel_like.Trainer(keys, model=model, params=params).train()
    exported = tensors_in(tmp_path / "out")["lm_head.weight"]
    assert (params["lm_head"]["kernel"] == exported.T).all()
